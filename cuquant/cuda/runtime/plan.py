"""A plan: the launches and scratch memory of one call. Making one needs no GPU."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from cuquant.core.arrays import FLOAT16, UINT8, DType, Shape, Spec, ceil_div, round_up
from cuquant.cuda.runtime.params import (
    Buffer,
    Derived,
    Field,
    Struct,
    TemplateArgument,
    instance,
    struct,
)

WARP = 32
TURING = 75  # the oldest architecture
NO_BFLOAT16 = "its tensor cores have no bfloat16 or FP8"
MAX_CTAS = 2**31 - 1  # along a grid's x
PORTABLE_CLUSTER = 8  # blocks; a kernel must ask for more
SCRATCH_ALIGNMENT = 256
UPLOAD_BYTES = 2048  # kUploadBytes in copy.cu
UPLOAD_THREADS = 256


class Device(NamedTuple):
    """The limits that planners respect."""

    architecture: int  # 80 for sm_80, and so on
    sms: int
    shared_bytes: int  # the most that one block may have
    largest_cluster: int = 1  # in blocks; a slice of a GPU may allow few, and before sm_90 it is 1

    @property
    def has_clusters(self) -> bool:
        return self.architecture >= 90

    def check_mma(self, dtype: DType | None, name: str) -> None:
        """Raise if the tensor cores cannot take an operand of `dtype`; None is a quantized one."""
        if self.architecture <= TURING and dtype != FLOAT16:
            raise TypeError(
                f"on an sm_{self.architecture} GPU {name} must be float16, not "
                f"{dtype or 'quantized'}; {NO_BFLOAT16}"
            )


class Kernel(NamedTuple):
    files: tuple[str, ...]  # under kernels_cu
    name: str  # with its template arguments
    options: tuple[str, ...] = ()  # for the compiler, beyond the usual ones

    @property
    def code(self) -> str:
        return "".join(f"#include <{file}>\n" for file in self.files)


def kernel(file: str, template: str, *arguments: TemplateArgument) -> Kernel:
    return Kernel((file,), instance(template, *arguments))


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: Shape
    block: Shape
    parameters: tuple[Field, ...]
    shared_bytes: int  # dynamic
    cluster: int  # blocks along x


class KernelFamily(NamedTuple):
    """The kernels that the same call would take at other sizes."""

    key: Hashable  # equal for all those calls
    kernels: Callable[[], set[Kernel]]


class Plan:
    def __init__(self, device: Device, argument_slots: int) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self.scratch_spans: list[range] = []  # the bytes of each buffer
        self.scratch_bytes = 0
        self.family: KernelFamily | None = None
        self._argument_slots = argument_slots

    def launch(
        self,
        kernel: Kernel,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *parameters: Field,
        shared_bytes: int = 0,
        cluster: int = 1,
    ) -> None:
        """Add a launch, unless its grid is empty. Kernels must open with `await_inputs()`."""
        if _dim3(grid)[0] > MAX_CTAS:
            raise ValueError(
                f"this shape needs {_dim3(grid)[0]} blocks of threads, and a GPU takes "
                f"{MAX_CTAS} at once; split the call along a leading axis"
            )
        if 0 not in _dim3(grid):
            launch = Launch(kernel, _dim3(grid), _dim3(block), parameters, shared_bytes, cluster)
            self.launches.append(launch)

    def scratch(self, shape: Shape, dtype: DType) -> Buffer:
        """Memory that lives for this call and starts with any contents."""
        buffer = Buffer(self._argument_slots + len(self.scratch_spans), shape, dtype)
        self.scratch_spans.append(
            range(self.scratch_bytes, self.scratch_bytes + buffer.spec.nbytes)
        )
        self.scratch_bytes += round_up(buffer.spec.nbytes, SCRATCH_ALIGNMENT)
        return buffer

    def zeros(self, shape: Shape, dtype: DType) -> Buffer:
        """Scratch that starts as zeros, at the cost of a launch."""
        buffer = self.scratch(shape, dtype)
        words = ceil_div(buffer.spec.nbytes, 4)
        blocks = ceil_div(words, UPLOAD_THREADS)
        self.launch(kernel("copy.cu", "clear"), blocks, UPLOAD_THREADS, buffer, words)
        return buffer

    def scalar(self, buffer: Buffer) -> Struct:
        """A 0-d operand from either side as a `Scalar<T>`, with no extra launch."""
        size = buffer.dtype.itemsize
        if buffer.on_host:
            value = Derived(buffer, np.ndarray.tobytes, size, size)
            return struct("Scalar", buffer.dtype, pointer=None, value=value)
        return struct("Scalar", buffer.dtype, pointer=buffer, value=buffer.dtype.type(0))

    def on_device(self, buffer: Buffer) -> Buffer:
        """A small operand in device memory.

        Host values travel as kernel parameters, which never wait and which a graph freezes.
        """
        if not buffer.on_host:
            return buffer
        target = self.scratch(*buffer.spec)
        total = buffer.spec.nbytes
        for start in range(0, total, UPLOAD_BYTES):
            chunk = Derived(buffer, partial(_bytes_from, start), UPLOAD_BYTES, 1)
            count = min(UPLOAD_BYTES, total - start)
            self.launch(kernel("copy.cu", "upload"), 1, UPLOAD_THREADS, target, start, count, chunk)
        return target


def _bytes_from(start: int, array: np.ndarray) -> bytes:
    return array.ravel().view(UINT8)[start : start + UPLOAD_BYTES].tobytes()


def _dim3(sizes: int | Sequence[int]) -> Shape:
    return (sizes, 1, 1) if isinstance(sizes, int) else (*sizes, 1, 1)[:3]


def matrix_of(spec: Spec | Buffer) -> tuple[int, int]:
    """Rows and width of an array seen as a matrix over its last axis."""
    *leading, width = spec.shape or (1,)
    return Spec(tuple(leading), spec.dtype).size, width
