"""The GEMMs with every format and block, against float64."""

import ml_dtypes
import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8
from tests.support.gemm import (
    WEIGHTS,
    assert_product,
    check_product,
    exact_values,
    matrix_of,
    packed_weight,
    weight_error,
    with_outliers,
)
from tests.support.helpers import (
    HALF_DTYPES,
    assert_within,
    case_id,
    host,
    normal,
    pairwise,
    ulp,
    views_of,
)

# Tokens and orientation: GEMV, staged GEMV, GEMM, and transposed GEMM.
PATHS = [(3, False), (13, False), (40, False), (5, True)]
CASES = [
    {"weight": name, "path": path, "dtype": HALF_DTYPES[(row + column // 2 + column) % 2]}
    for row, name in enumerate(WEIGHTS)
    for column, path in enumerate(PATHS)
]


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_each_weight_alone(kernels, case):
    """A token picks out one weight, so that no large term can hide the error of a small one."""
    (tokens, transpose), dtype = case["path"], case["dtype"]
    ordinary = packed_weight(case["weight"], 37, 288)
    inputs = ordinary.shape[not transpose]
    picked = np.random.default_rng(0).choice(inputs, tokens)
    picked[:2] = 0, inputs - 1
    for weight in (ordinary, with_outliers(ordinary)):
        check_product(
            kernels, np.eye(inputs, dtype=dtype)[picked], weight, None, FLOAT32, transpose
        )
    x, bias = normal((tokens, inputs), dtype), normal(ordinary.shape[transpose], FLOAT16)
    check_product(kernels, x, ordinary, bias, FLOAT32, transpose)


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_nan_scales_and_codes_reach_only_what_they_touch(kernels, case):
    (tokens, transpose), dtype = case["path"], case["dtype"]
    weight = packed_weight(case["weight"], 37, 288)
    if "fp8" in weight.format:
        weight.data[5, 3], weight.data[6, 286] = 0x7F, 0xFF
    if weight.scales.ndim:
        nan_bytes = {"nvfp4": 0x7F}.get(weight.format, 255)
        weight.scales[-1, weight.scales.shape[1] // 2] = (
            nan_bytes if weight.scales.dtype == UINT8 else np.nan
        )
    x = normal((tokens, weight.shape[not transpose]), dtype)
    check_product(kernels, x, weight, None, FLOAT32, transpose)


@pytest.mark.parametrize(
    "case",
    pairwise(format=["mxfp8", "mxfp8_e5m2"], dtype=HALF_DTYPES, path=PATHS[1:]),
    ids=case_id,
)
def test_mxfp8_is_exact_under_every_scale_byte(kernels, case):
    """Over the smallest and the largest codes, with a call for each scale near a path's edge."""
    (tokens, transpose), dtype = case["path"], case["dtype"]
    codes = np.resize(np.uint8([1, 0x83, 0x7B, 7, 0xFB]), (32, 32))
    x = np.eye(tokens, 32, dtype=dtype)
    edges = [*range(12), 100, 101, 106, 107, 115, 116, 122, 123, 239, 240, 246, 247, 254]
    for byte in range(255) if kernels.is_gpu else edges:
        weight = cq.QuantizedArray(codes, np.full((32, 1), byte, UINT8), case["format"])
        y = cq.linear(kernels.put(x), kernels.put(weight), transpose=transpose, dtype=FLOAT32)
        want = x.astype(FLOAT64) @ matrix_of(weight, transpose)
        assert_within(y, want, 0, f"scale byte {byte}")


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", ["int4-zeros", "nf4", "fp8-tiles", "int8-tiles", "nvfp4-rows"])
def test_no_scale_is_out_of_range(kernels, name, dtype):
    """Every power of two near float16's limits, where a factor gives way to float32."""
    weight = packed_weight(name, 32, 32)
    part = weight.tensor_scale if weight.format == "nvfp4" else weight.scales
    x = np.eye(5, 32, dtype=dtype)
    for exponent in [-100, *range(-32, 12, 1 if kernels.is_gpu else 3), 100]:
        part[...] = 1.37 * 2.0**exponent
        check_product(kernels, x, weight, None, FLOAT32, transpose=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("path", [*PATHS, (130, False)], ids=str)
def test_padding_does_not_overflow_under_a_huge_scale(any_kernels, path, block, dtype):
    """K ends within a K block and within a group, and code 0 would be -8 times the scale."""
    tokens, transpose = path
    values = np.random.default_rng(1).integers(-1, 2, (11, 160)).astype(FLOAT32)
    weight = cq.quantize(values, "int4", block=block)
    weight.scales[...] = 2.0**125
    matrix = matrix_of(weight, transpose)
    x = np.eye(tokens, len(matrix), len(matrix) - 3, dtype)
    y = cq.linear(*map(any_kernels.put, (x, weight)), dtype=FLOAT32, transpose=transpose)
    assert_within(y, x.astype(FLOAT64) @ matrix, 0)


def test_every_nvfp4_scale_with_every_code(kernels):
    codes = np.arange(32, dtype=UINT8) % 16
    data = np.tile(codes[0::2] | codes[1::2] << 4, (128, 1))
    scales = np.arange(256, dtype=UINT8).reshape(128, 2)
    weight = cq.QuantizedArray(data, scales, "nvfp4", tensor_scale=0.5)
    for dtype, tokens in [(BFLOAT16, 13), (FLOAT16, 13), (BFLOAT16, 40), (FLOAT16, 40)]:
        for first in range(0, 32, tokens):
            x = np.eye(tokens, 32, first, dtype)
            y = cq.linear(kernels.put(x), kernels.put(weight), dtype=FLOAT32)
            assert_within(y, x.astype(FLOAT64) @ exact_values(weight).T, 0)


@pytest.mark.parametrize("tokens", [3, 40])
def test_nvfp4_scales_at_an_odd_address(kernels, tokens):
    weight = packed_weight("nvfp4", 37, 288)
    odd = weight.map(lambda part: views_of(part)["misaligned"] if part is weight.scales else part)
    check_product(kernels, normal((tokens, 288)), odd, dtype=FLOAT32)


def test_e5m2_infinities_are_not_lost(kernels):
    weight = packed_weight("e5m2-tensor", 37, 288)
    weight.data[4, 9] = np.array(np.inf, ml_dtypes.float8_e5m2).view(UINT8)
    y = host(cq.linear(kernels.put(normal((3, 288))), kernels.put(weight), dtype=FLOAT32))
    assert (np.isfinite(y) == (np.arange(37) != 4)).all()


# With one token the down GEMV also sums the slots. From 65 assignments on, they are sorted.
LAYERS = [
    {
        "weight": name,
        "tokens": tokens,
        "dtype": HALF_DTYPES[(turn + tokens) % 2],
        "interleave": (turn + tokens // 70) // 2 % 2,
        "activation": ("swiglu", "geglu", "clamped_swiglu")[turn % 3],
    }
    for turn, name in enumerate(WEIGHTS)
    for tokens in ((1, 6)[turn % 2], 70)
]


@pytest.mark.parametrize("case", LAYERS, ids=case_id)
def test_expert_layers(kernels, case):
    """The layer is its parts, each within its bound, and a sum."""
    name, tokens, dtype = case["weight"], case["tokens"], case["dtype"]
    gate_up, down = packed_weight(name, 3, 192, 160), packed_weight(name, 3, 160, 96, seed=2)
    x, bias = normal((tokens, 160), dtype, scale=0.1), normal((3, 192), seed=3)
    indices = np.random.default_rng(4).integers(0, 3, (tokens, 2), INT32)
    routing = normal((tokens, 2), FLOAT32, seed=5)
    on = [kernels.put(array) for array in (x, indices, routing, gate_up, down, bias)]
    gate = {"interleave": case["interleave"]}
    y = cq.moe(*on, activation=case["activation"], **gate)

    both = cq.moe_linear(on[0], on[1], on[3], on[5])
    for expert, matrix in enumerate(matrix_of(gate_up)):
        rows, slots = np.nonzero(indices == expert)
        error = weight_error(gate_up, dtype)
        assert_product(host(both)[rows, slots], x[rows], matrix, bias[expert], error)
    hidden = getattr(cq, case["activation"])(both, **gate)
    terms = host(cq.moe_linear(hidden, on[1], on[4], dtype=FLOAT32)) * routing[..., None]
    want = terms.sum(axis=1, dtype=FLOAT64)
    assert_within(y, want, ulp(want, dtype) + 2**-20 * np.abs(terms).sum(axis=1))
