"""A call spelled in what a torch operator can take: text, integers and tensors.

The text says everything, since torch stores it in caches and exported programs that outlive the
process. It is a tree in prefix order, a word for each node, as in ``tuple:2 tensor float:0.5``.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cuquant.core import __version__
from cuquant.core.arrays import Array
from cuquant.core.compiling import is_compiling
from cuquant.core.op import OPS, Op
from cuquant.interop.torch_arrays import TENSORS

_CONSTANTS = {"None": None, "True": True, "False": False}
_SCALARS = {"int": int, "float": float, "str": str, "dtype": np.dtype}
_INT64_END = 2**63


def encode(op: Op, options: Any, operands: Sequence[Array]) -> tuple[str, list[int], list[Array]]:
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # too slow for eager users

    # The version keeps torch from reusing a backward graph that it cached under another.
    words = [__version__, op.key]
    integers: list[int] = []
    tensors: list[Array] = []

    def write(value: Any, may_vary: bool) -> None:
        """Lengths and seeds may vary from run to run of a graph. A record's settings may not."""
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            words.append(f"{type(value).__module__}:{type(value).__name__}")
            for item in value:
                write(item, may_vary=False)
        elif isinstance(value, tuple | list | range):
            words.append(f"tuple:{len(value)}")
            for item in value:
                write(item, may_vary=True)
        elif value is None or isinstance(value, bool):
            words.append(str(value))
        elif isinstance(value, int | torch.SymInt) and may_vary and value < _INT64_END:
            words.append("integer")
            integers.append(value)
        elif isinstance(value, int | torch.SymInt):
            words.append(f"int:{guard_scalar(value)}")
        elif isinstance(value, float):
            words.append(f"float:{guard_scalar(value)}")
        elif isinstance(value, str):
            words.append(f"str:{value}")
        elif isinstance(value, np.dtype):
            words.append(f"dtype:{value.name}")
        else:
            words.append("tensor")
            tensors.append(_as_tensor(op, value))

    write((options, tuple(operands)), may_vary=False)
    return " ".join(words), integers, tensors


def _as_tensor(op: Op, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return torch.as_tensor(value) if is_compiling() else TENSORS.copy_of(np.asarray(value))
    if is_compiling() or not hasattr(value, "__dlpack__"):
        raise TypeError(
            f"{op.name}: a traced call takes tensors, not {type(value).__name__}; "
            "torch.from_dlpack converts other arrays"
        )
    return TENSORS.adopt(value)


def decode(
    text: str, integers: Sequence[int], tensors: Sequence[Array]
) -> tuple[Op, Any, tuple[Array, ...]]:
    _, key, *words = text.split(" ")
    passed = {"integer": iter(integers), "tensor": iter(tensors)}
    options, operands = _read(iter(words), passed)
    return OPS[key], options, operands


def _read(words: Iterator[str], passed: dict[str, Iterator[Any]]) -> Any:
    tag, _, rest = next(words).partition(":")
    if tag in passed:
        return next(passed[tag])
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in _SCALARS:
        return _SCALARS[tag](rest)
    if tag == "tuple":
        return tuple([_read(words, passed) for _ in range(int(rest))])
    record = getattr(sys.modules[tag], rest)
    return record._make([_read(words, passed) for _ in record._fields])
