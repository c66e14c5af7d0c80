"""Weights, an independent decoder and error bounds for the tests of the GEMMs."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8
from cuquant.cuda.gemm import choice, experts, router
from cuquant.cuda.gemm.candidates import can_split_k, candidates, for_many_waves
from cuquant.cuda.gemm.tilings import GemmTiling, GemvTiling
from cuquant.interop import gpu_kind
from tests.support.helpers import assert_within, normal, ulp, varied
from tests.support.k_quants import K_QUANTS, random_k_quant
from tests.support.sketch import H100, Planner

# A weight for each way in which the kernels read one. The first are what models come in.
COMMON_WEIGHTS = {
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "int4-zeros": {"format": "int4", "symmetric": False},
    "nf4": {"format": "nf4"},
    "fp8-row": {"format": "fp8_e4m3", "block": "row"},
    "fp8-tiles": {"format": "fp8_e4m3", "block": (128, 128)},
    "int8-row": {"format": "int8", "block": "row"},
    "mxfp8": {"format": "mxfp8"},
}
WEIGHTS = COMMON_WEIGHTS | {
    "nvfp4-rows": {"format": "nvfp4", "row_scaled": True},
    "nvfp4-tiles": {"format": "nvfp4", "block": (16, 16)},
    "int4-32": {"format": "int4", "block": 32, "dtype": FLOAT16},
    "int4-16-zeros": {"format": "int4", "block": 16, "symmetric": False, "dtype": FLOAT32},
    "int4-row": {"format": "int4", "block": "row"},
    "nf4-tensor": {"format": "nf4", "block": "tensor"},
    "e5m2-tensor": {"format": "fp8_e5m2"},
    "e5m2-16": {"format": "fp8_e5m2", "block": 16},
    "int8-tiles": {"format": "int8", "block": (16, 32)},
    "mxfp8-e5m2": {"format": "mxfp8_e5m2"},
}

# Further ways to quantize, for the lists below.
_OTHER_OPTIONS = {
    "fp8-128": {"format": "fp8_e4m3", "block": 128},
    "fp8-tensor": {"format": "fp8_e4m3"},
    "e5m2-row": {"format": "fp8_e5m2", "block": "row"},
    "int8-tensor": {"format": "int8"},
}
# The formats of x and of the weight, for each kind of W8A8 and W4A8 kernel.
A8_FORMATS = [
    ("fp8-row", "fp8-row"),
    ("fp8-128", "fp8-tiles"),
    ("fp8-row", "mxfp4"),
    ("int8-row", "int8-row"),
    ("fp8-row", "int4-zeros"),
    ("fp8-128", "mxfp4"),
    ("e5m2-row", "fp8-tiles"),
    ("fp8-tensor", "e5m2-tensor"),
    ("fp8-128", "fp8-128"),
    ("fp8-128", "int4-row"),
    ("int8-tensor", "int8-row"),
]
# The same, for each way in which `moe` quantizes x inside its sort.
SORT_QUANTIZED_FORMATS = [
    ("fp8-row", "mxfp4"),
    ("fp8-128", "fp8-tiles"),
    ("int8-row", "int8-row"),
    ("e5m2-row", "fp8-tiles"),
]

# A tiling of 256 channels, whose epilogue can quantize groups of 128 hidden values.
QUANTIZING_TILING = GemmTiling(block_m=16, consumers=4, stages=4)

# Ranges of mxfp4 scale bytes that take each ScalePath, in either dtype.
ONE_MULTIPLY, TWO_MULTIPLIES, TF32_FALLBACK = (116, 126), (120, 134), (60, 200)


def random_weight(*shape, scales=ONE_MULTIPLY, seed=1):
    rng = np.random.default_rng(seed)
    *leading, k = shape
    data = rng.integers(0, 256, (*leading, k // 2), np.uint8)
    stored = rng.integers(*scales, (*leading, k // 32), np.uint8)
    return cq.QuantizedArray(data, stored, "mxfp4")


def random_indices(tokens, slots, experts, dtype=INT32):
    """With repeats, and with skipped slots on both sides of the range."""
    return np.random.default_rng(3).integers(-1, experts + 1, (tokens, slots)).astype(dtype)


def layer_operands(tokens, slots=2, experts=3, k=64, hidden=32, dtype=BFLOAT16):
    return [
        normal((tokens, k), dtype),
        random_indices(tokens, slots, experts),
        normal((tokens, slots), seed=4),
        random_weight(experts, 2 * hidden, k),
        random_weight(experts, k, hidden, seed=5),
        normal((experts, 2 * hidden), seed=6),
        normal((experts, k), FLOAT32, seed=7),
    ]


def quantized(name, values):
    options = dict((WEIGHTS | _OTHER_OPTIONS)[name])
    return cq.quantize(values.astype(options.pop("dtype", BFLOAT16)), **options)


def quantizer(name):
    return cq.Quantizer(**(WEIGHTS | _OTHER_OPTIONS)[name])


def packed_weight(name, *shape, seed=1):
    """Of a model's size, with scales that differ enough for a misplaced one to show."""
    if name in K_QUANTS:
        return random_k_quant(np.random.default_rng(seed), name, shape)
    return quantized(name, varied(shape, FLOAT32, seed).clip(-50, 50) / 16)


def sketched_weight(array, name, *shape):
    """`array(shape, dtype)` makes each part."""
    like = packed_weight(name, 1, 256) if name in K_QUANTS else quantized(name, np.zeros((1, 32)))
    data, scales, tensor_scale = like.scheme.parts(shape, None, like.dtype)[:3]
    return cq.QuantizedArray(
        array(*data),
        array(scales.shape, like.scales.dtype),
        like.format,
        block=like.block,
        tensor_scale=tensor_scale and array(*tensor_scale),
        zero_points=None if like.zero_points is None else array(scales.shape, UINT8),
    )


def with_outliers(weight, seed=0):
    """Scales in the far corners, and at a few other places, that no 16-bit type can hold."""
    scales = np.array(weight.scales)
    flat = scales.reshape(-1)
    at = [0, -1, *np.random.default_rng(seed).integers(flat.size, size=4)]
    if weight.format.startswith("mx"):
        flat[at] = [133, 60, 1, 180, 0, 150]
    elif weight.format == "nvfp4":
        flat[at] = [0x7E, 1, 0, 0xFE, 0x85, 7]
    elif scales.dtype == FLOAT16:
        flat[at] = [6e4, 2.0**-24, 0, -3, 2.0**-20, 300]
    else:
        flat[at] = [3e9, 1e-30, 0, -3, 1e-12, 1e28]
    return weight.map(lambda part: scales if part is weight.scales else part)


def exact_values(weight):
    """Scales are applied here from the formats' definitions, apart from the package."""

    def spread(part):
        if isinstance(weight.block, str):
            return part
        rows, columns = weight.block if isinstance(weight.block, tuple) else (1, weight.block)
        return part.repeat(rows, -2).repeat(columns, -1)[
            ..., : weight.shape[-2], : weight.shape[-1]
        ]

    if weight.format in K_QUANTS:  # which other tests hold to the gguf package's values
        return cq.dequantize(weight, FLOAT32).astype(FLOAT64)
    values, scales = weight.elements().astype(FLOAT64), weight.scales
    if weight.zero_points is not None:
        values += 8.0 - spread(weight.zero_points)
    if weight.format == "nvfp4":
        scales = scales.view(ml_dtypes.float8_e4m3fn)
        values *= weight.tensor_scale
    elif weight.format.startswith("mx"):
        scales = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    return values * spread(scales.astype(FLOAT64))


def weight_error(weight, dtype):
    """What a GEMM may add to each weight's relative error."""
    if weight.format.startswith("mx"):
        return 0
    if weight.format == "nvfp4" and not weight.tensor_scale.ndim:
        return 2**-23
    return 2 * float(ml_dtypes.finfo(dtype).eps)


def matrix_of(weight, transpose=False):
    """What x is multiplied by."""
    return exact_values(weight) if transpose else exact_values(weight).swapaxes(-1, -2)


def assert_product(y, x, matrix, bias=None, rounding=0):
    """`y` is `x @ matrix + bias`, within the bound for zero-mean data."""
    x, bias = x.astype(FLOAT64), 0 if bias is None else bias.astype(FLOAT64)
    want, size = x @ matrix + bias, np.abs(x) @ np.abs(matrix) + np.abs(bias)
    assert_within(
        y, want, ulp(want, y.dtype) + (min(2**-17, x.shape[-1] * 2**-24) + rounding) * size
    )


def check_product(backend, x, weight, bias=None, dtype=None, transpose=False):
    operands = backend.put(x), backend.put(weight), backend.put(bias)
    y = cq.linear(*operands, dtype=dtype, transpose=transpose)
    assert y.dtype == (dtype or x.dtype)
    assert_product(y, x, matrix_of(weight, transpose), bias, weight_error(weight, x.dtype))


def gpu_weight(*shape, seed=1):
    """`random_weight`, made where it is needed."""
    import cupy

    rng = cupy.random.RandomState(seed)
    *leading, k = shape
    data = rng.randint(0, 2**32 - 1, (*leading, k // 8), np.uint32).view(np.uint8)
    stored = rng.randint(*ONE_MULTIPLY, (*leading, k // 32), np.int32).astype(np.uint8)
    return cq.QuantizedArray(data, stored, "mxfp4")


def assert_gpu_product(y, x, weight, bias, transpose=False):
    """`assert_product` for arrays that would keep the host busy."""
    rounding = weight_error(weight, x.dtype)
    x, bias, matrix = (
        array.astype(np.float32).astype(FLOAT64)
        for array in (x, bias, cq.dequantize(weight, np.float32))
    )
    matrix = matrix if transpose else matrix.T
    want, size = x @ matrix + bias, abs(x) @ abs(matrix) + abs(bias)
    spacing = ulp(np.ones(()), y.dtype).item()
    error = abs(y.astype(np.float32) - want)
    wrong = ~(error <= spacing * abs(want) + (2**-17 + rounding) * size)
    assert not wrong.any(), f"{wrong.sum()} of {y.shape} wrong, first at {wrong.argmax()}"


def _problem_of(device, name, transpose=False, inputs=None, dtype=BFLOAT16, k=256, **options):
    array, shape = Planner(device), (k, k)
    x = sketched_weight(array, inputs, *shape) if inputs else array(shape, dtype)
    with mock.patch.object(choice, "choose", wraps=choice.choose) as choose:
        weight = array(shape, dtype) if name == "plain" else sketched_weight(array, name, *shape)
        cq.linear(x, weight, transpose=transpose, **options)
    return choose.call_args.args[1]


def kind_of_weight(name):
    return _problem_of(H100, name).weight


def tilings_for(device, *arguments, **options):
    """Every tiling that the planner has for this weight, and perhaps this kind of quantized x."""
    return candidates(device, _problem_of(device, *arguments, **options))


@contextmanager
def _choosing(choose):
    gpu_kind.prepare.cache_clear()
    try:
        with mock.patch.object(choice, "choose", choose):
            yield
    finally:
        gpu_kind.prepare.cache_clear()


def forced(tiling):
    """Every GEMM takes `tiling`, which the planner might keep for far larger shapes.

    Split-K is dropped where the kernel cannot do it.
    """

    def choose(device, problem, min_m=None):
        is_whole = isinstance(tiling, GemvTiling) or can_split_k(device, problem, tiling)
        return tiling if is_whole else replace(tiling, split_k=1)

    return _choosing(choose)


def as_if_large():
    """Every dense GEMM takes the kernel of one with many waves."""

    def choose(device, problem):
        largest = max(candidates(device, problem))
        return for_many_waves(device, problem, largest) or largest

    return _choosing(choose)


@contextmanager
def unfused():
    """`moe` quantizes in launches of its own."""
    gpu_kind.prepare.cache_clear()
    try:
        with (
            mock.patch.object(experts, "is_fusable", return_value=False),
            mock.patch.object(router, "is_fusable", return_value=False),
        ):
            yield
    finally:
        gpu_kind.prepare.cache_clear()
