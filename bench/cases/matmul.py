"""mxfp4_matmul, with bias."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cuquant as cq
from bench.harness import Case, Peer, assert_close, ends, normal
from cuquant.arrays import BFLOAT16, FLOAT16, Array, DType

# Targets in microseconds, by (N, K) and M.
TARGETS = {
    (4096, 4096): {1: 6.2},
    (5760, 2880): {1: 6.0},
    (14336, 4096): {1: 13.5},
    (28672, 8192): {1: 46},
}


def _cublas(x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    import cupy
    import torch

    dense = torch.from_dlpack(cq.dequantize(weight.map(cupy.from_dlpack), x.dtype))
    return partial(torch.nn.functional.linear, x, dense, bias)


def _check(y: Array, x: Array, weight: cq.QuantizedArray, bias: Array) -> None:
    for rows in (slice(None, 128), slice(-128, None)):
        want = cq.mxfp4_matmul(ends(x), weight[rows].get(), bias=bias.get()[rows])
        assert_close(ends(y)[:, rows], want, 2**-8)


def product(tokens: int, rows: int, depth: int, dtype: DType = BFLOAT16) -> Case:
    def operands() -> tuple[Any, ...]:
        weight = cq.quantize(normal((rows, depth), scale=0.02), "mxfp4")
        return normal((tokens, depth), dtype), weight, normal((rows,), dtype)

    return Case(
        f"matmul {rows}x{depth} M={tokens}" + f" {dtype}" * (dtype != BFLOAT16),
        operands,
        lambda x, weight, bias: cq.mxfp4_matmul(x, weight, bias=bias),
        _check,
        nbytes=rows * depth * 17 // 32 + tokens * (rows + depth) * dtype.itemsize,
        flops=2 * tokens * rows * depth,
        target=TARGETS.get((rows, depth), {}).get(tokens) if dtype == BFLOAT16 else None,
        peers={"cuBLAS": Peer(_cublas)},
    )


def cases() -> Iterator[Case]:
    for shape in TARGETS:
        for tokens in (1, 4, 8):
            yield product(tokens, *shape)
        yield product(1, *shape, FLOAT16)
