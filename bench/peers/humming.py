"""humming's products, in each of the settings that may be its fastest."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import cuquant as cq
from bench.harness import Peer
from bench.peers import SORTING
from bench.peers.gemm import REQUANTIZED, dense_weight, fp8_codes
from cuquant.core.arrays import round_up

WEIGHT_CONFIGS: dict[str, dict[str, Any]] = {
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "scale_dtype": "float8e4m3",
        "group_size": 16,
        "scale_2_type": "tensor",
    },
    "int4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
    "fp8 rows": {"dtype": "float8e4m3"},
    "fp8 tiles": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "int8 rows": {"dtype": "uint8"},
}
# Multiples of rows and depth: none, those to which vLLM pads, and those of humming's widest tiles.
PADDINGS = (1, 1), (256, 128), (512, 128)


class Settings(NamedTuple):
    weight: str
    use_pdl: bool  # programmatic dependent launch
    padding: tuple[int, int]
    sorts: bool  # whether the time includes sorting the tokens by expert

    def __str__(self) -> str:
        rows, _ = self.padding
        name = SORTING if self.sorts else "humming"
        return name + ", PDL" * self.use_pdl + f", padded to {rows}" * (rows > 1)


def _layer(settings: Settings, x: Any, weight: cq.QuantizedArray, bias: Any) -> Any:
    from humming.layer import HummingLayer

    *experts, rows, depth = weight.shape
    inputs = None
    if isinstance(x, cq.QuantizedArray):
        inputs = {"dtype": "float8e4m3", "group_size": 0 if x.block == "row" else x.block}
    layer = HummingLayer(
        shape_n=rows,
        shape_k=depth,
        weight_config=dict(WEIGHT_CONFIGS[settings.weight]),
        input_config=inputs,
        pad_n_to_multiple=settings.padding[0],
        pad_k_to_multiple=settings.padding[1],
        num_experts=experts[0] if experts else None,
        has_bias=True,
        torch_dtype=bias.dtype,
    ).cuda()
    if settings.weight == "mxfp4":
        layer.load_from_tensors({"weight": weight.data, "weight_scale": weight.scales})
    else:
        layer.load_from_unquantized(dense_weight(weight, bias))
    layer.load_from_tensors({"bias": bias})
    layer.transform()
    return layer


def _with_inputs(layer: Any, x: Any) -> Callable[..., Any]:
    if isinstance(x, cq.QuantizedArray):
        return partial(layer, fp8_codes(x), input_scale=x.scales)
    return partial(layer, x)


def _dense(settings: Settings, x: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    from humming.tune import get_heuristics_config

    layer = _layer(settings, x, weight, bias)
    tuning = get_heuristics_config(layer.humming_config, shape_m=len(x))
    return partial(_with_inputs(layer, x), tuning_config={**tuning, "use_pdl": settings.use_pdl})


def _vllm_sort(indices: Any, block_m: int, experts: int) -> Callable[[], Any]:
    """humming has no kernel that sorts. This is the one that vLLM runs before it."""
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    return partial(moe_align_block_size, indices, block_m, experts)


def _sorted_beforehand(indices: Any, block_m: int, experts: int) -> Callable[[], Any]:
    from humming.testing.data import generate_moe_tensors

    lists = generate_moe_tensors(indices, experts, "indexed", block_m)[-3:]
    return lambda: lists


def _experts(settings: Settings, x: Any, indices: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    from humming.tune import get_heuristics_config

    layer = _layer(settings, x, weight, bias)
    tuning = get_heuristics_config(layer.humming_config, indices.numel(), gemm_type="indexed")
    prepare_sort = _vllm_sort if settings.sorts else _sorted_beforehand
    sort = prepare_sort(indices, tuning["block_shape"][0], len(weight))

    def call() -> Any:
        order, experts, padded = sort()
        return _with_inputs(layer, x)(
            sorted_ids=order,
            expert_ids=experts,
            num_tokens_padded=padded,
            top_k=indices.shape[1],
            compute_config={"gemm_type": "indexed"},
            tuning_config={**tuning, "use_pdl": settings.use_pdl},
        )

    return call


def peers(name: str, shape: tuple[int, ...]) -> dict[str, Peer]:
    """For a weight [N, K] or [E, N, K]."""
    if name not in WEIGHT_CONFIGS:
        return {}
    *experts, rows, depth = shape
    by_shape = {(round_up(rows, n), round_up(depth, k)): (n, k) for n, k in reversed(PADDINGS)}
    paddings = sorted(by_shape.values())
    prepare: Callable[..., Callable[[], Any]] = _experts if experts else _dense
    tolerance = 0.02 if name == "mxfp4" else REQUANTIZED
    choices = product((False, True), paddings, (False, True) if experts else (False,))
    return {
        str(settings): Peer(partial(prepare, settings), tolerance=tolerance)
        for settings in (Settings(name, *each) for each in choices)
    }
