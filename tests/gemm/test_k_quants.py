"""GEMMs with q4_k, q5_k and q6_k weights."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8
from cuquant.cuda.gemm import choice
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import GemvTiling
from tests.support.gemm import check_product, forced, kind_of_weight, packed_weight, tilings_for
from tests.support.helpers import HALF_DTYPES, assert_same_bits, assert_within, host, normal
from tests.support.k_quants import K_QUANTS, random_k_quant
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


def test_headers_at_an_odd_address(kernels):
    weight, x = packed_weight("q5_k", 20, 256), kernels.put(normal((3, 256), BFLOAT16))
    placed = kernels.put(weight)
    shifted = kernels.put(np.insert(weight.scales.ravel(), 0, UINT8.type(0)))[1:].reshape(20, -1)
    odd = cq.QuantizedArray(placed.data, shifted, "q5_k")
    assert_same_bits(cq.linear(x, odd), cq.linear(x, placed))
    assert_same_bits(cq.dequantize(odd), cq.dequantize(weight))
