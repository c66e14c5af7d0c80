"""The mixtures of experts at gpt-oss-20b's size, with uniform routing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

import cuquant as cq
from bench.cases.matmul import dense_weight, humming_layer, random_weight
from bench.harness import Case, Peer, assert_close, normal
from cuquant.core.arrays import FLOAT32, INT32, Array

EXPERTS, SLOTS, WIDTH = 32, 4, 2880
TARGETS = {1: 16, 16: 95, 256: 145, 4096: 950}  # microseconds, by tokens
BETWEEN_TARGETS = (4, 64, 1024)


def _routing(tokens: int) -> np.ndarray:
    scores = np.random.default_rng(0).random((tokens, EXPERTS))
    return np.argsort(scores)[:, :SLOTS].astype(INT32)


def _costs(tokens: int, rows: int) -> dict[str, Any]:
    weights = len(np.unique(_routing(tokens))) * rows * WIDTH * 17 // 32
    return {"nbytes": weights + 2 * tokens * WIDTH, "flops": 2 * tokens * SLOTS * rows * WIDTH}


def _humming(x: Any, indices: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    """Sorting the tokens is not timed."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    layer = humming_layer(weight, bias)
    tuning = get_heuristics_config(layer.humming_config, indices.numel(), gemm_type="indexed")
    *_, order, experts, padded = generate_moe_tensors(
        indices, EXPERTS, "indexed", tuning["block_shape"][0]
    )
    return partial(
        layer,
        x,
        sorted_ids=order,
        expert_ids=experts,
        num_tokens_padded=padded,
        top_k=SLOTS,
        compute_config={"gemm_type": "indexed"},
        tuning_config=tuning,
    )


def _grouped_mm(x: Any, indices: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    """torch's product of bfloat16 weights. Sorting, gathering and the bias are not timed."""
    import torch

    experts, order = indices.flatten().sort()
    ends = torch.bincount(experts, minlength=EXPERTS).cumsum(0).int()
    rows, dense = x[order // SLOTS], dense_weight(weight, x).mT
    rest = bias[experts], order.argsort()
    return lambda: (torch._grouped_mm(rows, dense, ends), *rest)


def _check_product(y: Array, x: Array, indices: Array, weight: Any, bias: Array) -> None:
    for slot, expert in enumerate(indices[-1].get().tolist()):
        want = cq.mxfp4_matmul(
            x[-1].get(), weight[expert][-128:].get(), bias=bias.get()[expert, -128:]
        )
        assert_close(y[-1, slot, -128:].get(), want, 2**-8)


def product(tokens: int) -> Case:
    def operands() -> tuple[Any, ...]:
        weight, bias = random_weight(EXPERTS, 2 * WIDTH, WIDTH), normal((EXPERTS, 2 * WIDTH))
        return normal((tokens, WIDTH)), cupy.asarray(_routing(tokens)), weight, bias

    peers = {"grouped_mm": Peer(_grouped_mm, lambda parts: (parts[0] + parts[1])[parts[2]])}
    return Case(
        f"moe_matmul {EXPERTS}x{2 * WIDTH}x{WIDTH} top {SLOTS} T={tokens}",
        operands,
        lambda x, indices, weight, bias: cq.mxfp4_moe_matmul(x, indices, weight, bias=bias),
        _check_product,
        **_costs(tokens, 2 * WIDTH),
        target=TARGETS.get(tokens),
        peers=peers | ({"humming": Peer(_humming)} if tokens in TARGETS else {}),
    )


def _two_products(
    x: Array, indices: Array, routing: Array, gate_up: Any, down: Any, *biases: Array
) -> Callable[[], Any]:
    """The layer's two mxfp4_moe_matmul calls alone. The activation and the sum are not timed."""
    first = partial(cq.mxfp4_moe_matmul, x, indices, gate_up, bias=biases[0])
    hidden = cq.clamped_swiglu(first(), interleave=1)
    second = partial(cq.mxfp4_moe_matmul, hidden, indices, down, bias=biases[1], dtype=FLOAT32)
    return lambda: (first(), second(), routing)


def _weighted_sum(parts: tuple[Array, ...]) -> Array:
    _, products, routing = parts
    return (products * routing.astype(FLOAT32)[..., None]).sum(axis=1)


def _check_layer(y: Array, *operands: Any) -> None:
    assert_close(y.get(), _weighted_sum(_two_products(*operands)()).get(), 2**-8)


def layer(tokens: int) -> Case:
    def operands() -> tuple[Any, ...]:
        routed = normal((tokens, WIDTH)), cupy.asarray(_routing(tokens)), normal((tokens, SLOTS))
        weights = (random_weight(EXPERTS, rows, WIDTH) for rows in (2 * WIDTH, WIDTH))
        return *routed, *weights, normal((EXPERTS, 2 * WIDTH)), normal((EXPERTS, WIDTH))

    return Case(
        f"moe layer {EXPERTS}x{WIDTH} top {SLOTS} T={tokens}",
        operands,
        cq.mxfp4_moe,
        _check_layer,
        **_costs(tokens, 3 * WIDTH),
        peers={"two products": Peer(_two_products, _weighted_sum, on_cupy=True)},
    )


def cases() -> Iterator[Case]:
    yield from map(product, sorted([*TARGETS, *BETWEEN_TARGETS]))
    yield from map(layer, TARGETS)
