"""Other libraries' products. Each repacks or quantizes our weights again, which is not timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

import cuquant as cq
from bench.harness import Peer

# Weights that a peer quantizes by its own rule differ from ours by about a step of 4 bits.
REQUANTIZED = 0.15
HUMMING_CONFIGS: dict[str, dict[str, Any]] = {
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


def dense_weight(weight: cq.QuantizedArray, like: Any) -> Any:
    import torch

    return torch.from_dlpack(cq.dequantize(weight.map(cupy.from_dlpack), like.dtype))


def humming_layer(name: str, weight: cq.QuantizedArray, bias: Any, input_config: Any = None) -> Any:
    """Padded as vLLM pads it."""
    from humming.layer import HummingLayer

    *experts, rows, depth = weight.shape
    layer = HummingLayer(
        shape_n=rows,
        shape_k=depth,
        weight_config=dict(HUMMING_CONFIGS[name]),
        input_config=input_config,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts[0] if experts else None,
        has_bias=True,
        torch_dtype=bias.dtype,
    ).cuda()
    if name == "mxfp4":
        layer.load_from_tensors({"weight": weight.data, "weight_scale": weight.scales})
    else:
        layer.load_from_unquantized(dense_weight(weight, bias))
    layer.load_from_tensors({"bias": bias})
    layer.transform()
    return layer


def humming_peers(name: str, prepare: Callable[..., Callable[[], Any]]) -> dict[str, Peer]:
    """With and without programmatic dependent launch, since either may be the faster."""
    if name not in HUMMING_CONFIGS:
        return {}
    tolerance = 0.02 if name == "mxfp4" else REQUANTIZED
    return {
        label: Peer(partial(prepare, name, use_pdl), tolerance=tolerance)
        for label, use_pdl in (("humming", False), ("humming, PDL", True))
    }


def humming(name: str, use_pdl: bool, x: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    from humming.tune import get_heuristics_config

    layer = humming_layer(name, weight, bias)
    tuning = get_heuristics_config(layer.humming_config, shape_m=len(x))
    return partial(layer, x, tuning_config={**tuning, "use_pdl": use_pdl})


def humming_experts(
    name: str, use_pdl: bool, x: Any, indices: Any, weight: Any, bias: Any
) -> Callable[[], Any]:
    """Sorting the tokens is not timed."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    layer = humming_layer(name, weight, bias)
    tuning = get_heuristics_config(layer.humming_config, indices.numel(), gemm_type="indexed")
    *_, order, experts, padded = generate_moe_tensors(
        indices, len(weight), "indexed", tuning["block_shape"][0]
    )
    return partial(
        layer,
        x,
        sorted_ids=order,
        expert_ids=experts,
        num_tokens_padded=padded,
        top_k=indices.shape[1],
        compute_config={"gemm_type": "indexed"},
        tuning_config={**tuning, "use_pdl": use_pdl},
    )


def cublas(transpose: bool, x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    import torch

    dense = dense_weight(weight, x)
    return partial(torch.addmm, bias, x, dense if transpose else dense.T)


def _bitsandbytes(x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    import bitsandbytes

    packed, state = bitsandbytes.functional.quantize_4bit(dense_weight(weight, x), quant_type="nf4")
    return partial(bitsandbytes.matmul_4bit, x, packed.t(), state, bias=bias)


def _torch_int4(x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    """It has the even element in the high nibble, and adds an offset. The bias is not timed."""
    import torch

    packed = torch._convert_weight_to_int4pack(weight.data << 4 | weight.data >> 4, 8)
    zeros: Any = weight.zero_points
    offsets = (8 - zeros.float()) * weight.scales.float()
    both = torch.stack([weight.scales.T, offsets.to(x.dtype).T], dim=-1).contiguous()
    return lambda: (torch._weight_int4pack_mm(x, packed, weight.block, both), bias)


# Those that have one format.
OWN_PEERS = {
    "nf4": {"bitsandbytes": Peer(_bitsandbytes)},
    "int4": {"torch int4": Peer(_torch_int4, sum)},
}
