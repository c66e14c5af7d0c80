"""The planner's choices for GPUs other than Hopper, and what only they run."""

from dataclasses import replace
from math import prod

import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT32
from cuquant.cuda.runtime.plan import Device
from tests.support.gemm import (
    check_product,
    forced,
    packed_weight,
    quantizer,
    sketched_weight,
    tilings_for,
    with_outliers,
)
from tests.support.helpers import assert_same_bits, normal
from tests.support.sketch import DEVICES, Planner

CARDS = {
    "T4": DEVICES[75],
    "A100": DEVICES[80],
    "L4": Device(89, 58, 99 * 1024),
    "RTX 4090": DEVICES[89],
    "B200": DEVICES[100],
    "RTX 5090": DEVICES[120],
}
# QKV, output, gate and up, and down projections, as (N, K).
LAYERS = {
    "Llama 3 8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama 3.2 3B": [(5120, 3072), (3072, 3072), (16384, 3072), (3072, 8192)],
    "Qwen2.5 7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
    "Qwen3-30B-A3B": [(5120, 2048), (2048, 4096)],
    "gpt-oss": [(5120, 2880), (2880, 4096)],
}


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", ["int4-zeros", "nvfp4", "fp8-row"])
def test_no_common_layer_leaves_a_third_of_the_sms_idle(card, name):
    device, idle = CARDS[card], []
    for rows, k in (shape for shapes in LAYERS.values() for shape in shapes):
        for tokens in (1, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024):
            array = Planner(device)
            cq.linear(array((tokens, k), FLOAT16), sketched_weight(array, name, rows, k))
            if 3 * (ctas := prod(array.launches[0].grid)) < 2 * device.sms:
                idle.append((rows, k, tokens, ctas))
    assert not idle


@pytest.mark.parametrize("card", CARDS)
def test_k_is_split_in_a_cluster_wherever_there_are_clusters(card):
    array = Planner(CARDS[card])
    cq.linear(array((64, 14336), FLOAT16), sketched_weight(array, "int4-zeros", 1024, 14336))
    gemm, *others = array.launches
    assert gemm.grid[0] > 1
    in_cluster = card in ("B200", "RTX 5090")
    assert (gemm.cluster, len(others)) == ((gemm.grid[0], 0) if in_cluster else (1, 1))


@pytest.mark.parametrize("outputs", [70, 72])
def test_partial_results_take_the_bias_once_and_the_activation_last(any_kernels, outputs):
    weight, bias = packed_weight("nvfp4", outputs, 1056), normal(outputs)
    x = normal((40, 1056), BFLOAT16)
    tiling = min(t for t in tilings_for(any_kernels.device, "nvfp4") if t.block_m == 64)
    with forced(replace(tiling, split_k=3)):
        check_product(any_kernels, x, weight, bias, FLOAT32)
        operands = [*map(any_kernels.put, (x, weight, bias))]
        assert_same_bits(cq.linear(*operands, activation="swiglu"), cq.swiglu(cq.linear(*operands)))


@pytest.mark.parametrize("name", ["int4-zeros", "mxfp4", "q5_k"])
@pytest.mark.parametrize("tokens", [1, 13, 29, 150])
def test_sm_75_multiplies_float16(turing, name, tokens):
    weight = packed_weight(name, 70, 1280)
    weight = weight if name == "q5_k" else with_outliers(weight)
    check_product(turing, normal((tokens, 1280), FLOAT16), weight, normal(70), FLOAT32)


def test_sm_75_refuses_what_its_tensor_cores_lack():
    array = Planner(CARDS["T4"])
    weight, indices = sketched_weight(array, "fp8-row", 4, 64, 64), array((80, 2), INT32)
    x, cache = array((80, 64), BFLOAT16), array((1, 9, 2, 64), BFLOAT16)
    matrix = sketched_weight(array, "fp8-row", 64, 64)
    for call, given in [
        (lambda: cq.linear(x, matrix), "bfloat16"),
        (lambda: cq.moe_linear(x, indices, weight), "bfloat16"),
        (lambda: cq.attention(cache, cache, cache), "bfloat16"),
        (lambda: cq.linear(cq.quantize(x, quantizer("fp8-row")), matrix), "quantized"),
    ]:
        with pytest.raises(TypeError, match=f"sm_75 GPU . must be float16, not {given}"):
            call()
