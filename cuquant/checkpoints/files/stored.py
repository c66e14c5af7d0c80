"""Tensors as they lie in files, and the entries that they make up."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np

from cuquant.core.arrays import DType, Shape, Spec
from cuquant.quantized.array import QuantizedArray

Tensor: TypeAlias = QuantizedArray | np.ndarray


class File:
    """A file that is read long after its header was.

    If it `is_mapped`, a tensor costs nothing until its values are used, and must not be kept.
    """

    def __init__(self, path: Path, is_mapped: bool = False) -> None:
        self.path, self._is_mapped = path.absolute(), is_mapped
        self._identity = self._identify()

    def _identify(self) -> tuple[int, ...]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._identify() != self._identity:
            raise ValueError(f"{self.path} has changed since it was opened; load it again")

    def read(self, offset: int, spec: Spec) -> np.ndarray:
        self.check_unchanged()
        if self._is_mapped and spec.nbytes:
            raw = np.asarray(np.memmap(self.path, np.uint8, "c", offset, spec.nbytes))
        else:
            raw = np.fromfile(self.path, np.uint8, spec.nbytes, offset=offset)
        return raw.view(spec.dtype).reshape(spec.shape)


class Stored(NamedTuple):
    """One tensor of one file."""

    file: File
    shape: Shape
    dtype: DType | str  # the file's own name for a type that NumPy lacks
    nbytes: int
    read: Callable[[], np.ndarray]

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


Parts: TypeAlias = Mapping[str, Stored]


class Entry(NamedTuple):
    """One item of a checkpoint: a stored tensor, or the parts of a packed weight."""

    name: str
    parts: Parts  # the one that holds the values or codes comes first
    read: Callable[[], Tensor]
    layout: str | None = None  # None for a tensor that passes through
    value_shape: Shape | None = None  # of a packed weight, where the header tells it
    # Where rows are packed alike and `read` is costly: one row, which shows the weight's layout.
    sample_row: Callable[[], QuantizedArray] | None = None

    @property
    def shape(self) -> Shape:
        """That of the values if it is known without reading them, or else of the codes."""
        return self.first.shape if self.value_shape is None else self.value_shape

    def load(self) -> Tensor:
        """`read`, with the entry's name and file in any complaint."""
        with self.blamed():
            return self.read()

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            path = self.first.file.path
            raise ValueError(f"cannot load {self.name} from {path}: {error}") from None

    @property
    def first(self) -> Stored:
        return next(iter(self.parts.values()))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


def refusal(reason: str) -> Callable[[], NoReturn]:
    """Stands in for the reader of something that cannot be decoded."""

    def refuse() -> NoReturn:
        raise ValueError(reason)

    return refuse


def present(stored: Parts, *names: str) -> dict[str, Stored]:
    return {name: stored[name] for name in names if name in stored}
