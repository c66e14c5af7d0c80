"""The kernels of large GEMMs, with multicast and buffered stores, on small shapes."""

import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32
from cuquant.cuda.gemm.tilings import HOPPER
from tests.support.gemm import as_if_large, packed_weight, quantized, sketched_weight
from tests.support.helpers import assert_same_bits, case_id, host, normal, varied
from tests.support.sketch import H100, Planner

# The formats of x and of W, and the options of `linear`.
CASES = [
    (None, "int4-zeros", {}),
    (None, "nvfp4", {"activation": "swiglu"}),
    (None, "fp8-row", {"transpose": True}),
    ("fp8-row", "mxfp4", {"dtype": FLOAT16}),
    ("fp8-128", "fp8-tiles", {}),
    ("fp8-128", "fp8-tiles", {"activation": "swiglu"}),
    ("int8-row", "int8-row", {"activation": "geglu", "interleave": 1, "dtype": FLOAT32}),
]


@pytest.mark.parametrize(("inputs", "name", "options"), CASES, ids=case_id)
def test_the_bits_are_those_of_small_tiles(kernels, inputs, name, options):
    """Each CTA takes several tiles, and the last ones along M and N are ragged."""
    if kernels.device.architecture != HOPPER:
        pytest.skip("needs sm_90")
    # x's scales come by TMA only where a token has a multiple of four of them.
    shapes = [(1100, 7168, 1024), (1100, 8528, 672), (2100, 4096, 32), (700, 7168, 1664)]
    one_cluster = H100._replace(sms=2, largest_cluster=2)
    backend = kernels if kernels.is_gpu else type(kernels)(one_cluster)
    for tokens, n, k in shapes if kernels.is_gpu else [(259, 32, 416 if inputs else 64)]:
        n = n // 32 * 32 if "transpose" in options else n
        x = quantized(inputs, varied((tokens, k), FLOAT32)) if inputs else normal((tokens, k))
        weight = packed_weight(name, *((k, n) if "transpose" in options else (n, k)))
        with backend.active():
            x, weight, bias = map(backend.put, (x, weight, normal(n)))
            with as_if_large():
                y = host(cq.linear(x, weight, bias, batch_invariant=True, **options))
            batch = 100 if kernels.is_gpu else 48
            for first in range(0, tokens, batch):
                rows = slice(first, first + batch)
                few = cq.linear(x[rows], weight, bias, batch_invariant=True, **options)
                assert_same_bits(y[rows], few)
        assert y.any()


def launches_of(tokens, n, **options):
    array = Planner(H100)
    x, weight = array((tokens, 4096), BFLOAT16), sketched_weight(array, "int4-zeros", n, 4096)
    cq.linear(x, weight, **options)
    return array.launches


def test_a_long_batch_takes_its_activation_in_the_gemm_if_that_buffers_its_stores():
    assert len(launches_of(4096, 28672, activation="swiglu")) == 1
    assert len(launches_of(4096, 28672 + 8, activation="swiglu")) == 2
