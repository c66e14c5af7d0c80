"""Weights, an independent decoder and error bounds for the tests of the products."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import cuquant as cq
from cuquant.core.arrays import FLOAT64
from cuquant.cuda.matmul import tilings as matmul_tilings
from cuquant.interop import gpu_kind
from tests.helpers import assert_within, ulp

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

# Scale bytes that take one multiplication in either dtype, two, and float32.
DIRECT, BOOSTED, WIDE = (116, 126), (120, 134), (60, 200)


def random_weight(*shape, scales=DIRECT, seed=1):
    rng = np.random.default_rng(seed)
    *leading, depth = shape
    data = rng.integers(0, 256, (*leading, depth // 2), np.uint8)
    stored = rng.integers(*scales, (*leading, depth // 32), np.uint8)
    return cq.QuantizedArray(data, stored, "mxfp4")


def exact_values(weight):
    """Decoded here from the format's definition, apart from the package."""
    codes = np.stack([weight.data & 15, weight.data >> 4], axis=-1).reshape(weight.shape)
    scales = np.where(weight.scales == 255, np.nan, np.exp2(weight.scales - 127.0))
    return E2M1_VALUES[codes] * scales.repeat(32, axis=-1)


def matrix_of(weight, transpose=False):
    """What x is multiplied by."""
    return exact_values(weight) if transpose else exact_values(weight).swapaxes(-1, -2)


def assert_product(y, x, matrix, bias=None):
    """`y` is `x @ matrix + bias`, within the bound for zero-mean data."""
    x, bias = x.astype(FLOAT64), 0 if bias is None else bias.astype(FLOAT64)
    want, size = x @ matrix + bias, np.abs(x) @ np.abs(matrix) + np.abs(bias)
    assert_within(y, want, ulp(want, y.dtype) + min(2**-17, x.shape[-1] * 2**-24) * size)


def check_product(backend, x, weight, bias=None, dtype=None, transpose=False):
    operands = backend.put(x), backend.put(weight), None, backend.put(bias)
    y = cq.mxfp4_matmul(*operands, dtype=dtype, transpose=transpose)
    assert y.dtype == (dtype or x.dtype)
    assert_product(y, x, matrix_of(weight, transpose), bias)


def gpu_weight(*shape, seed=1):
    """`random_weight`, made where it is needed."""
    import cupy

    rng = cupy.random.RandomState(seed)
    *leading, depth = shape
    data = rng.randint(0, 2**32 - 1, (*leading, depth // 8), np.uint32).view(np.uint8)
    stored = rng.randint(*DIRECT, (*leading, depth // 32), np.int32).astype(np.uint8)
    return cq.QuantizedArray(data, stored, "mxfp4")


def assert_gpu_product(y, x, weight, bias, transpose=False):
    """`assert_product` for arrays that would keep the host busy."""
    x, bias, matrix = (
        array.astype(np.float32).astype(FLOAT64)
        for array in (x, bias, cq.dequantize(weight, np.float32))
    )
    matrix = matrix if transpose else matrix.T
    want, size = x @ matrix + bias, abs(x) @ abs(matrix) + abs(bias)
    spacing = ulp(np.ones(()), y.dtype).item()
    error = abs(y.astype(np.float32) - want)
    wrong = ~(error <= spacing * abs(want) + 2**-17 * size)
    assert not wrong.any(), f"{wrong.sum()} of {y.shape} wrong, first at {wrong.argmax()}"


@contextmanager
def forced(tiling):
    """Every product takes `tiling`, which the planner might keep for far larger shapes."""
    gpu_kind.prepare.cache_clear()
    try:
        with mock.patch.object(matmul_tilings, "choose", lambda *arguments: tiling):
            yield
    finally:
        gpu_kind.prepare.cache_clear()
