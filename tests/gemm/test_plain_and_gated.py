"""`linear` with a 16-bit weight, and with a gated activation in its epilogue."""

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import FLOAT16, FLOAT32, FLOAT64
from tests.support.gemm import assert_product, forced, packed_weight, tilings_for
from tests.support.helpers import assert_same_bits, normal
from tests.support.sketch import Planner


@pytest.mark.parametrize("tokens", [1, 8, 16, 40])
@pytest.mark.parametrize("transpose", [False, True])
def test_plain_weights(backend, tokens, transpose):
    weight = normal((77, 1120), FLOAT16, seed=1)
    matrix = (weight if transpose else weight.T).astype(FLOAT64)
    x, bias = normal((tokens, len(matrix)), FLOAT16), normal(matrix.shape[1], FLOAT32)
    y = cq.linear(*map(backend.put, (x, weight, bias)), transpose=transpose)
    assert_product(y, x, matrix, bias)


@pytest.mark.parametrize("interleave", [0, 1])
def test_an_odd_count_of_gated_results(any_kernels, interleave):
    """Some tilings store two results at once, which would be misaligned, or past the row's end."""
    operands = [*map(any_kernels.put, (normal((33, 64), FLOAT16), packed_weight("nvfp4", 6, 64)))]
    with forced(max(tilings_for(any_kernels.device, "nvfp4"), key=lambda each: each.mma_tiles)):
        fused = cq.linear(*operands, activation="swiglu", interleave=interleave)
        assert_same_bits(fused, cq.swiglu(cq.linear(*operands), interleave=interleave))


@pytest.mark.parametrize("transpose", [False, True])
def test_every_tiling_of_plain_weights(any_gpu, transpose):
    weight = normal((416, 352), seed=1)
    matrix = (weight if transpose else weight.T).astype(FLOAT64)
    x = normal((300, len(matrix)))
    for tiling in tilings_for(any_gpu.device, "plain", transpose):
        with forced(tiling):
            y = cq.linear(any_gpu.put(x), any_gpu.put(weight), transpose=transpose)
        assert_product(y, x, matrix)


@pytest.mark.parametrize(
    ("name", "tokens", "interleave", "inputs"),
    [
        ("int4-zeros", 1, 0, None),
        ("nvfp4-rows", 9, 1, None),
        ("mxfp4", 40, 0, None),
        ("nf4", 3, 4, None),
        ("fp8-tiles", 70, 0, cq.Quantizer("fp8_e4m3", block=128)),
    ],
)
def test_the_activation_has_the_bits_of_a_separate_call(backend, name, tokens, interleave, inputs):
    operands = [
        *map(backend.put, (normal((tokens, 256)), packed_weight(name, 256, 256), normal(256)))
    ]
    fused = cq.linear(*operands, activation="swiglu", interleave=interleave, quantize_inputs=inputs)
    both_sides = cq.linear(*operands, quantize_inputs=inputs)
    assert_same_bits(fused, cq.swiglu(both_sides, interleave=interleave))


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("interleave", [0, 1])
def test_the_activation_takes_no_launch_or_memory(tokens, interleave):
    array = Planner()
    x, weight = array((tokens, 4096), FLOAT16), array((28672, 4096), FLOAT16)
    assert cq.linear(x, weight, activation="geglu", interleave=interleave).shape == (tokens, 14336)
    assert len(array.launches) == 1 and not array.scratch_bytes


@pytest.mark.parametrize(
    ("weight", "options", "error", "message"),
    [
        (normal((4, 64), FLOAT16), {}, TypeError, "x's dtype, bfloat16, not float16"),
        (normal((4, 64), FLOAT32), {}, TypeError, "QuantizedArray, bfloat16 or float16"),
        (normal((4, 64)), {"quantize_inputs": "mxfp8"}, TypeError, "need a QuantizedArray"),
        (normal((2, 4, 64)), {}, ValueError, r"weight must be \[N, K\]"),
        (normal((4, 48)), {}, ValueError, "multiple of 32"),
        (normal((5, 64)), {"activation": "swiglu"}, ValueError, "must be even, not 5"),
        (normal((4, 64)), {"activation": "relu"}, ValueError, "activation must be"),
        (normal((4, 64)), {"activation": "glu", "interleave": 3}, ValueError, "divide N / 2"),
        (normal((4, 64)), {"interleave": 1}, TypeError, "need an activation"),
    ],
)
def test_errors(weight, options, error, message):
    with pytest.raises(error, match=f"^linear: .*{message}"):
        cq.linear(np.zeros((3, 64), normal(1).dtype), weight, **options)
