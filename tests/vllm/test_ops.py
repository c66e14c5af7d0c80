"""When the plug-in's GEMMs quantize their inputs."""

import pytest
import torch

import cuquant as cq
from cuquant.vllm import ops
from tests.vllm import engines


def _quantizes(shape, is_w8a8, batch_invariant):
    weight = cq.quantize(torch.ones(shape), "fp8_e4m3", block="row")
    gemm = ops.Gemm.of(weight, [shape[-2]], is_w8a8, batch_invariant)
    return [tokens for tokens in range(1, 100) if gemm.options(tokens)["quantize_inputs"]]


@pytest.mark.parametrize(
    ("shape", "is_w8a8", "batch_invariant", "first"),
    [
        ((16, 32), True, False, 33),
        ((2, 16, 32), True, False, 65),
        ((16, 32), True, True, 1),
        ((16, 32), False, True, 100),
    ],
    ids=["dense", "experts", "batch-invariant", "W8A16"],
)
def test_only_a_w8a8_checkpoint_gets_8_bit_inputs(shape, is_w8a8, batch_invariant, first):
    tokens, _ = engines.in_a_process(_quantizes, shape, is_w8a8, batch_invariant)
    assert tokens == list(range(first, 100))
