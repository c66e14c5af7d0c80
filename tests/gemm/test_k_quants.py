"""GEMMs with q4_k, q5_k and q6_k weights."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, UINT8
from cuquant.cuda.gemm import choice
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import GemvTiling
from tests.support.gemm import (
    assert_product,
    check_product,
    forced,
    kind_of_weight,
    matrix_of,
    packed_weight,
    tilings_for,
    weight_error,
)
from tests.support.helpers import HALF_DTYPES, assert_same_bits, assert_within, host, normal
from tests.support.k_quants import K_QUANTS, d_and_dmin, enlarge_blocks, random_k_quant
from tests.support.sketch import H100

TILINGS = [
    (transpose, index)
    for transpose in (False, True)
    for index in range(len(tilings_for(H100, "q4_k", transpose)))
]


def formats_in_turn(backend, turn):
    """The simulator takes one, and a GPU all."""
    return K_QUANTS if backend.is_gpu else [K_QUANTS[turn % len(K_QUANTS)]]


@pytest.mark.parametrize(("transpose", "index"), TILINGS)
def test_every_tiling(any_kernels, transpose, index):
    for format in formats_in_turn(any_kernels, index):
        tilings = tilings_for(any_kernels.device, format, transpose)
        tiling = tilings[index % len(tilings)]
        tokens, rows, columns = tiling.block_m + 1, 70, 512
        if any_kernels.is_gpu:
            tokens, rows, columns = 2 * tiling.block_m + 3, 4 * tiling.block_n + 37, 1536
        columns -= 32 * (format == "q5_0")  # which alone can end within a K block
        weight = packed_weight(format, rows, columns)
        x = normal((tokens, rows if transpose else columns), HALF_DTYPES[index % 2])
        for split in (1, 3) if any_kernels.is_gpu else (1 + index % 2,):
            with forced(replace(tiling, split_k=split)):
                check_product(any_kernels, x, weight, dtype=FLOAT32, transpose=transpose)


@pytest.mark.parametrize(
    ("tokens", "rows"), list(itertools.product((3, 7, 15), (1024, 4096, 8192, 14336)))
)
def test_the_gemv_tilings_of_real_layers(kernels, tokens, rows):
    for format in formats_in_turn(kernels, rows.bit_length() + tokens // 4):
        tiling = choice.choose(kernels.device, Problem(kind_of_weight(format), tokens, rows, 4096))
        weight = packed_weight(format, tiling.block_n + 3, k := 6400 - 32 * (format == "q5_0"))
        assert isinstance(tiling, GemvTiling) or tokens > 8
        with forced(tiling):
            check_product(kernels, normal((tokens, k), BFLOAT16), weight, dtype=FLOAT32)


@pytest.mark.parametrize("format", ["q4_k", "q5_k"])
@pytest.mark.parametrize(("tokens", "dtype"), [(4, BFLOAT16), (40, BFLOAT16), (40, FLOAT16)])
def test_each_weight_is_within_three_roundings_of_its_group_s_largest(
    kernels, format, tokens, dtype
):
    """One-hot rows of x read single weights, whose scale and minimum both round."""
    weight = random_k_quant(np.random.default_rng(0), format, (48, 256), exact_terms=False)
    values = cq.dequantize(weight, FLOAT32).astype(FLOAT64)
    columns = np.arange(tokens) * 53 % 256
    x = np.eye(256, dtype=dtype)[columns]
    y = cq.linear(kernels.put(x), kernels.put(weight), dtype=FLOAT32)
    largest = np.abs(values).reshape(48, 8, 32).max(axis=-1)[:, columns // 32]
    assert_within(y, values[:, columns].T, 1.5 * float(ml_dtypes.finfo(dtype).eps) * largest.T)


@pytest.mark.parametrize("format", K_QUANTS)
def test_subnormal_float16_weights_are_exact(kernels, format):
    weight = random_k_quant(np.random.default_rng(0), format, (16, 256), size=0)
    if format == "q6_k":
        weight.scales[:, 4:] &= 31  # which keeps each value to 11 bits
    for tokens in (8, 32):
        x = np.eye(tokens, 256, dtype=FLOAT16)
        y = host(cq.linear(kernels.put(x), kernels.put(weight), dtype=FLOAT32))
        assert y.any()
        np.testing.assert_array_equal(y, cq.dequantize(weight, FLOAT32).T[:tokens])


@pytest.mark.parametrize("format", K_QUANTS)
@pytest.mark.parametrize("tokens", [8, 40])
def test_float16_meets_any_d_with_any_dmin(kernels, format, tokens):
    """One-hot rows of x read single weights. The groups' bytes take all eight bits."""
    rng = np.random.default_rng(0)
    sizes = [0, 2.0**-24, 3e-6, 0.01, 1.999, 2, 3.999, 9, 300, 5000, 65504]
    weight = random_k_quant(rng, format, (len(sizes) ** 2, 256))
    weight.scales[:] = rng.integers(0, 256, weight.scales.shape, UINT8)
    pairs = d_and_dmin(weight)
    pairs[:] = np.array(list(itertools.product(sizes, sizes)))[:, None]
    pairs *= rng.choice([-1, 1], pairs.shape)
    values = cq.dequantize(weight, FLOAT32).astype(FLOAT64)
    columns = np.arange(tokens) * 53 % 256
    x = np.eye(256, dtype=FLOAT16)[columns]
    y = cq.linear(kernels.put(x), kernels.put(weight), dtype=FLOAT32)
    largest = np.abs(values)
    if format in ("q4_k", "q5_k"):
        largest = largest.reshape(-1, 8, 32).max(axis=-1).repeat(32, axis=-1)
    assert_within(y, values[:, columns].T, 1.5 * 2.0**-10 * largest[:, columns].T)


@pytest.mark.parametrize("format", K_QUANTS)
@pytest.mark.parametrize("tokens", [2, 8, 16, 40])
def test_a_lone_outlier_in_any_row_is_found_where_the_first_token_is_zero(kernels, format, tokens):
    x = normal((tokens, 256), FLOAT16)
    x[0] = 0
    weight = packed_weight(format, 5 * 64, 256)
    rows = np.arange(5) * 64 + [0, 9, 18, 31, 61]
    d_and_dmin(weight)[rows, -1, 0] = 65504
    # Only one half of a run overflows, since a GEMV of few tokens sums the halves apart.
    if format == "q6_k":
        weight.scales[rows, 4:] = 0
        weight.scales[rows, 4 + np.arange(5) * 3] = 100
    check_product(kernels, x, weight, dtype=FLOAT32)


def with_outliers(format, tokens, shape, transpose=False):
    """A float16 x, and a weight with outliers in a few blocks of the last part of the reduction.

    Every other token is zero there, so that the outliers do not hide errors in the other weights.
    """
    rng, weight = np.random.default_rng(2), packed_weight(format, *shape)
    pairs = d_and_dmin(weight)
    x = normal((tokens, shape[-2 if transpose else -1]), FLOAT16)
    first = shape[-2] // 2 if transpose else shape[-1] // 512 * 256
    x[1::2, first:] = 0
    chosen = rng.random(pairs.shape[:-1]) < 0.1
    if transpose:
        chosen[..., :first, :] = False
    else:
        chosen[..., : first // weight.block] = False
    enlarge_blocks(rng, weight, chosen)
    pairs[..., -1, -1, 0] = -65504
    return x, weight


@pytest.mark.parametrize(("transpose", "index"), TILINGS)
def test_outliers_in_every_tiling(any_kernels, transpose, index):
    for format in formats_in_turn(any_kernels, index):
        tilings = tilings_for(any_kernels.device, format, transpose)
        tiling = tilings[index % len(tilings)]
        rows, columns = (2 * tiling.block_n + 37, 1536) if any_kernels.is_gpu else (70, 512)
        shape = rows, columns - 32 * (format == "q5_0")
        x, weight = with_outliers(format, tiling.block_m + 1, shape, transpose)
        with forced(replace(tiling, split_k=1 + index // len(K_QUANTS) % 2)):
            check_product(any_kernels, x, weight, dtype=FLOAT32, transpose=transpose)


@pytest.mark.parametrize(
    ("tokens", "rows"), list(itertools.product((3, 7, 15), (1024, 4096, 5760, 14336)))
)
def test_outliers_in_the_gemv_tilings_of_real_layers(any_kernels, tokens, rows):
    for format in formats_in_turn(any_kernels, rows // 1024 + tokens // 4):
        tiling = choice.choose(
            any_kernels.device, Problem(kind_of_weight(format), tokens, rows, 4096)
        )
        shape = tiling.block_n + 3, 4352 - 32 * (format == "q5_0")
        with forced(tiling):
            check_product(any_kernels, *with_outliers(format, tokens, shape), dtype=FLOAT32)


@pytest.mark.parametrize("format", K_QUANTS)
@pytest.mark.parametrize(("tokens", "transpose"), [(3, False), (40, False), (40, True)])
def test_outliers_on_sm_75(turing, format, tokens, transpose):
    x, weight = with_outliers(format, tokens, (40, 512), transpose)
    check_product(turing, x, weight, dtype=FLOAT32, transpose=transpose)


@pytest.mark.parametrize("format", K_QUANTS)
@pytest.mark.parametrize(("tokens", "transpose"), [(4, False), (140, False), (9, True)])
def test_outliers_in_experts(kernels, format, tokens, transpose):
    x, weight = with_outliers(format, tokens, (3, 40, 512), transpose)
    indices = (np.arange(tokens, dtype=INT32) % 3)[:, None]
    operands = map(kernels.put, (x, indices, weight))
    y = host(cq.moe_linear(*operands, dtype=FLOAT32, transpose=transpose))
    for expert, matrix in enumerate(matrix_of(weight, transpose)):
        assert_product(y[expert::3, 0], x[expert::3], matrix, None, weight_error(weight, FLOAT16))


@pytest.mark.parametrize("format", K_QUANTS)
def test_outliers_in_a_layer_of_one_token(kernels, format):
    """Its second GEMM is fused with the sum over slots."""
    x, down = with_outliers(format, 1, (2, 256, 256))
    x, gate_up = x / FLOAT16.type(8), packed_weight(format, 2, 512, 256)
    indices, routing = np.array([[1, 0]], INT32), np.full((1, 2), 2.0**-16, FLOAT32)
    routed = [*map(kernels.put, (x, indices))]
    y = cq.moe(*routed, *map(kernels.put, (routing, gate_up, down)))
    hidden = host(cq.swiglu(cq.moe_linear(*routed, kernels.put(gate_up))))
    matrix = matrix_of(down)[indices[0]].reshape(-1, 256) * 2.0**-16
    assert_product(host(y), hidden.reshape(1, -1), matrix, None, weight_error(down, FLOAT16))


@pytest.mark.parametrize("format", K_QUANTS)
@pytest.mark.parametrize("transpose", [False, True])
def test_outliers_leave_every_tiling_the_same_bits(any_kernels, format, transpose):
    """Tilings differ in which ordinary weights share a stage with an outlier."""
    options = {"transpose": transpose, "dtype": FLOAT32, "batch_invariant": True}
    x, weight = with_outliers(format, 5, (200, 512), transpose)
    pairs = d_and_dmin(weight)
    pairs[:-8] = d_and_dmin(packed_weight(format, *weight.shape))[:-8]
    tilings = tilings_for(
        any_kernels.device, format, transpose, None, FLOAT16, batch_invariant=True
    )
    results = []
    for tiling in tilings if any_kernels.is_gpu else (tilings[0], tilings[-1]):
        with forced(tiling):
            results.append(host(cq.linear(any_kernels.put(x), any_kernels.put(weight), **options)))
        assert_same_bits(results[-1], results[0])
    assert_product(results[0], x, matrix_of(weight, transpose), None, weight_error(weight, FLOAT16))


@pytest.mark.parametrize("format", K_QUANTS)
@pytest.mark.parametrize("tokens", [8, 40])
def test_a_d_that_is_not_finite_spoils_only_its_row(kernels, format, tokens):
    x, weight = normal((tokens, 256), FLOAT16), packed_weight(format, 20, 256)
    matrix = matrix_of(weight)
    d_and_dmin(weight)[:2, -1, 0] = np.nan, np.inf
    y = host(cq.linear(kernels.put(x), kernels.put(weight), dtype=FLOAT32))
    assert np.isnan(y[:, 0]).all() and not np.isfinite(y[:, 1]).any()
    assert_product(y[:, 2:], x, matrix[:, 2:], None, weight_error(weight, FLOAT16))


def test_headers_at_an_odd_address(kernels):
    weight, x = packed_weight("q5_k", 20, 256), kernels.put(normal((3, 256), BFLOAT16))
    placed = kernels.put(weight)
    shifted = kernels.put(np.insert(weight.scales.ravel(), 0, UINT8.type(0)))[1:].reshape(20, -1)
    odd = cq.QuantizedArray(placed.data, shifted, "q5_k")
    assert_same_bits(cq.linear(x, odd), cq.linear(x, placed))
    assert_same_bits(cq.dequantize(odd), cq.dequantize(weight))
