"""mxfp4_matmul, with bias."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import cupy

import cuquant as cq
from bench.harness import Case, Peer, assert_close, ends, normal
from cuquant.core.arrays import BFLOAT16, FLOAT16, Array, DType

# Targets in microseconds, by (N, K) and M.
TARGETS: dict[tuple[int, int], dict[int, float]] = {
    (4096, 4096): {1: 6.2, 16: 7.5, 64: 12, 256: 22, 4096: 195},
    (5760, 2880): {1: 6.0, 16: 7.5, 64: 12, 256: 22, 4096: 210},
    (14336, 4096): {1: 13.5, 16: 16, 64: 23, 256: 53, 4096: 670},
    (28672, 8192): {1: 46, 16: 50, 64: 70, 256: 195, 4096: 2850},
}
SWEPT_SHAPE = (5760, 2880)
SWEPT_TOKENS = sorted(
    {9, *(2**power for power in range(15)), *(3 * 2**power for power in range(13))}
)
LAYERS = {
    "Llama 3 8B": [(6144, 4096), (28672, 4096), (4096, 14336)],
    "Qwen2.5 7B": [(4608, 3584), (37888, 3584), (3584, 18944)],
    "gpt-oss": [(2880, 2880), (5120, 2880), (2880, 4096)],
}


def random_weight(*shape: int) -> cq.QuantizedArray:
    return cq.quantize(normal(shape, scale=0.02), "mxfp4")


def dense_weight(weight: cq.QuantizedArray, like: Any) -> Any:
    import torch

    return torch.from_dlpack(cq.dequantize(weight.map(cupy.from_dlpack), like.dtype))


def humming_layer(weight: cq.QuantizedArray, bias: Any) -> Any:
    """The weights repacked, and padded as vLLM pads them."""
    from humming.layer import HummingLayer

    *experts, rows, depth = weight.shape
    layer = HummingLayer(
        shape_n=rows,
        shape_k=depth,
        weight_config={"quant_method": "mxfp4"},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts[0] if experts else None,
        has_bias=True,
        torch_dtype=bias.dtype,
    ).cuda()
    layer.load_from_tensors({"weight": weight.data, "weight_scale": weight.scales, "bias": bias})
    layer.transform()
    return layer


def _humming(x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    from humming.tune import get_heuristics_config

    layer = humming_layer(weight, bias)
    tuning = get_heuristics_config(layer.humming_config, shape_m=len(x))
    return partial(layer, x, tuning_config=tuning)


def _cublas(transpose: bool, x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    import torch

    dense = dense_weight(weight, x)
    return partial(torch.addmm, bias, x, dense if transpose else dense.T)


def _check(transpose: bool, y: Array, x: Array, weight: cq.QuantizedArray, bias: Array) -> None:
    for outputs in (slice(None, 128), slice(-128, None)):
        if transpose:
            blocks = weight.data.reshape(*weight.scales.shape, -1)
            chosen = slice(-4, None) if outputs.start else slice(None, 4)
            parts = blocks[:, chosen], weight.scales[:, chosen]
        else:
            parts = weight.data[outputs], weight.scales[outputs]
        data, scales = (part.get() for part in parts)
        want = cq.mxfp4_matmul(ends(x), data, scales, bias.get()[outputs], transpose=transpose)
        assert_close(ends(y)[:, outputs], want, 2**-8)


def product(
    tokens: int, rows: int, depth: int, dtype: DType = BFLOAT16, transpose: bool = False
) -> Case:
    inputs, outputs = (rows, depth) if transpose else (depth, rows)

    def operands() -> tuple[Any, ...]:
        x, bias = normal((tokens, inputs), dtype), normal((outputs,), dtype)
        return x, random_weight(rows, depth), bias

    is_plain = dtype == BFLOAT16 and not transpose
    target = TARGETS.get((rows, depth), {}).get(tokens) if is_plain else None
    peers = {"cuBLAS": Peer(partial(_cublas, transpose))}
    return Case(
        f"matmul {rows}x{depth} M={tokens}"
        + f" {dtype}" * (dtype != BFLOAT16)
        + " transposed" * transpose,
        operands,
        lambda x, weight, bias: cq.mxfp4_matmul(x, weight, bias=bias, transpose=transpose),
        partial(_check, transpose),
        nbytes=rows * depth * 17 // 32 + tokens * (rows + depth) * dtype.itemsize,
        flops=2 * tokens * rows * depth,
        target=target,
        peers=peers | ({"humming": Peer(_humming)} if target else {}),
    )


def swept(tokens: int, rows: int, depth: int) -> Case:
    """One of many shapes, to show any cliff in the planner's choices."""
    case = product(tokens, rows, depth)
    peers = {"cuBLAS": case.peers["cuBLAS"]}
    return replace(case, name=f"sweep {case.name}", target=None, peers=peers)


def cases() -> Iterator[Case]:
    for (rows, depth), targets in TARGETS.items():
        for dtype in (BFLOAT16, FLOAT16):
            yield from (product(tokens, rows, depth, dtype) for tokens in targets)
        yield from (product(tokens, rows, depth, transpose=True) for tokens in (256, 4096))
    yield from (swept(tokens, *SWEPT_SHAPE) for tokens in SWEPT_TOKENS)
    for shapes in LAYERS.values():
        yield from (swept(tokens, *shape) for shape in shapes for tokens in (1, 16, 64, 256, 4096))
