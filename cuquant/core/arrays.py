"""What is known of an array without its values: shape, dtype and place in memory."""

from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # NumPy, CuPy, torch, JAX or any DLPack producer
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT64: DType = np.dtype(np.float64)
BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
VALUE_DTYPES = (FLOAT32, FLOAT16, BFLOAT16)
DTYPES_BY_NAME = {dtype.name: dtype for dtype in VALUE_DTYPES}

HOST = -1  # the device number of host memory
VECTOR_BYTES = 16  # the widest access that a GPU thread makes


def ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def narrow_dtype(dtype: DType) -> DType:
    """The 16-bit type in which values of `dtype` are multiplied."""
    return BFLOAT16 if dtype == FLOAT32 else dtype


def device_name(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"


class Spec(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def dense_strides(self) -> Shape:
        return tuple(
            prod(self.shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(self.shape))
        )

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class Layout(NamedTuple):
    """All that a plan may depend on: everything but an array's address and values."""

    shape: Shape
    dtype: DType
    strides: Shape  # in bytes
    misalignment: int  # the address modulo VECTOR_BYTES
    device: int

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def steps(self) -> list[tuple[int, int]]:
        """Length and stride of each axis that has more than one element."""
        return [step for step in zip(self.shape, self.strides, strict=True) if step[0] > 1]

    @property
    def is_dense(self) -> bool:
        dense = self._replace(strides=self.spec.dense_strides)
        return 0 in self.shape or self.steps == dense.steps

    def has_dense_rows(self, alignment: int) -> bool:
        """Whether the last axis is contiguous, and rows are multiples of `alignment` apart."""
        outer = self._replace(shape=self.shape[:-1], strides=self.strides[:-1])
        row = self._replace(shape=self.shape[-1:], strides=self.strides[-1:])
        return row.is_dense and not any(stride % alignment for _, stride in outer.steps)

    @property
    def extent(self) -> tuple[int, int]:
        """The range of bytes spanned, relative to the first element's address."""
        reaches = [(length - 1) * stride for length, stride in self.steps]
        below = sum(reach for reach in reaches if reach < 0)
        return below, sum(reaches) - below + self.dtype.itemsize

    def phantom(self, address: int) -> np.ndarray:
        """A NumPy array at `address`, for NumPy's overlap solver alone. It must never be read."""
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "data": (address, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))
