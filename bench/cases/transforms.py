"""softmax, softmax_backward and hadamard. Cases named "sweep" cover every row length."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np

import cuquant as cq
from bench.cases.quantize import stored_bytes
from bench.harness import Case, Peer, assert_close, compiled, eager, normal, values_of
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape

VALUES = 2**27
MATRIX = (16384, 8192)

# Row lengths, and their targets in microseconds.
SOFTMAX = {128: 186, 1024: 186, 8192: 186, 32768: 200, 50257: 200, 131072: 200, 262144: 200}
BACKWARD = {128: 276, 1024: 276, 8192: 276, 32768: 276, 50257: 310, 131072: 310, 262144: 310}
HADAMARD = {32: 188, 128: 188, 1024: 188, 4096: 188, 32768: 225}
POWERS = [2**power for power in range(3, 21)]
OTHER_LENGTHS = [46, 197, 768, 2880, 12288, 50257, 100003, 151936, 201088]


def _torch_softmax(x: Any, axis: int = -1) -> Any:
    return x.softmax(axis)


def _torch_backward(grad: Any, y: Any) -> Any:
    import torch

    return torch._softmax_backward_data(grad, y, -1, y.dtype)


def _cupy_softmax(x: Array) -> Array:
    wide = x.astype(FLOAT32)
    weights = cupy.exp(wide - wide.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(x.dtype)


def _liger_softmax(x: Any) -> Callable[[], Any]:
    from liger_kernel.ops.softmax import _softmax_forward

    return lambda: _softmax_forward(x)[0]


def _liger_backward(grad: Any, y: Any) -> Callable[[], Any]:
    from liger_kernel.ops.softmax import _softmax_backward, _softmax_forward

    return partial(_softmax_backward, grad, y, *_softmax_forward(y)[1:])


def _by_matmul(x: Any) -> Callable[[], Any]:
    """What torch offers: a product with the matrix, or with its two Kronecker factors."""
    import torch

    def matrix(size: int) -> Any:
        return torch.from_numpy(cq.hadamard(np.eye(size, dtype=FLOAT32))).to(x)

    length = x.shape[-1]
    low = matrix(min(length, 128))
    if length == len(low):
        return lambda: x @ low
    high = matrix(length // len(low))
    return lambda: high @ (x.view(-1, len(high), len(low)) @ low)


def _check(
    call: Callable[..., Any], axis: int, quantizer: Any, result: Any, *operands: Any
) -> None:
    """The first and last lines against the reference, and any codes against the unfused pair."""

    def sample(array: Array) -> np.ndarray:
        if axis == 0:
            return np.stack([array[:, 0].get(), array[:, -1].get()], axis=1)
        return np.stack([array[0].get(), array[-1].get()])

    def assert_same_lines(got: np.ndarray, want: np.ndarray, tolerance: float) -> None:
        assert_close(np.moveaxis(got, axis, -1), np.moveaxis(want, axis, -1), tolerance)

    dense = call(*operands)
    assert_same_lines(sample(dense), call(*map(sample, operands)), 0.004)
    want = dense if quantizer is None else cq.fake_quantize(dense, quantizer)
    assert_same_lines(sample(values_of(result)), sample(want), 0)


def _operands(function: Any, shape: Shape, dtype: DType) -> tuple[Array, ...]:
    x = normal(shape, dtype)
    return (x, cq.softmax(normal(shape, dtype))) if function is cq.softmax_backward else (x,)


def transform(
    function: Any,
    shape: Shape,
    dtype: DType = BFLOAT16,
    *,
    quantizer: cq.Quantizer | None = None,
    target: float | None = None,
    peers: dict[str, Peer] | None = None,
    prefix: str = "",
    **options: Any,
) -> Case:
    words = [prefix, function.__name__, str(list(shape)), str(dtype) * (dtype != BFLOAT16)]
    words += [key if key == "signs" else f"{key}={value}" for key, value in options.items()]
    size = prod(shape) * dtype.itemsize
    reads, written = 1 + (function is cq.softmax_backward), size
    call = timed = partial(function, **options)
    if quantizer is not None:
        words.append(f"to {quantizer.format}")
        reads += quantizer.format == "nvfp4" and quantizer.scale is None
        timed, written = partial(call, quantize=quantizer), stored_bytes(quantizer, shape)
    return Case(
        " ".join(filter(None, words)),
        partial(_operands, function, shape, dtype),
        timed,
        partial(_check, call, options.get("axis", -1), quantizer),
        reads * size + written,
        target=target,
        peers=peers or {},
    )


def rows_of(length: int) -> Shape:
    return VALUES // length, length


def _peers(function: Callable[..., Any], liger: Callable[..., Any]) -> dict[str, Peer]:
    return {"torch": eager(function), "torch.compile": compiled(function), "Liger": Peer(liger)}


def _softmax_cases() -> Iterator[Case]:
    forward = {**_peers(_torch_softmax, _liger_softmax), "CuPy": eager(_cupy_softmax, on_cupy=True)}
    backward = _peers(_torch_backward, _liger_backward)
    for length, target in SOFTMAX.items():
        yield transform(cq.softmax, rows_of(length), target=target, peers=forward)
    for length, target in BACKWARD.items():
        yield transform(cq.softmax_backward, rows_of(length), target=target, peers=backward)
    yield transform(cq.softmax, (1, 201088), peers=forward)
    for dtype in (FLOAT16, FLOAT32):
        for length in (1024, 131072):
            yield transform(cq.softmax, rows_of(length), dtype)
            yield transform(cq.softmax_backward, rows_of(length), dtype)
    for shape in ((64, VALUES // 64), MATRIX):
        peers = {"torch": eager(partial(_torch_softmax, axis=0))}
        yield transform(cq.softmax, shape, axis=0, peers=peers)
    yield transform(cq.softmax, MATRIX, quantizer=cq.Quantizer("mxfp8"))


def _hadamard_cases() -> Iterator[Case]:
    for length, target in HADAMARD.items():
        peers = {"torch": Peer(_by_matmul)}
        yield transform(cq.hadamard, rows_of(length), target=target, peers=peers)
    for dtype in (FLOAT16, FLOAT32):
        for length in (128, 4096, 32768):
            yield transform(cq.hadamard, rows_of(length), dtype)
    yield transform(cq.hadamard, MATRIX, block=32, quantizer=cq.Quantizer("mxfp4"), target=135)
    yield transform(cq.hadamard, MATRIX, block=128, quantizer=cq.Quantizer("mxfp8"))
    yield transform(cq.hadamard, MATRIX, block=64, quantizer=cq.Quantizer("nf4"))
    rotation: dict[str, Any] = {"block": 16, "signs": np.tile([1, -1, -1, -1], 4)}
    yield transform(cq.hadamard, MATRIX, quantizer=cq.Quantizer("nvfp4", scale=0.01), **rotation)
    yield transform(cq.hadamard, MATRIX, axis=0, **rotation)
    yield transform(
        cq.hadamard, MATRIX, axis=0, quantizer=cq.Quantizer("nvfp4", axis=0), **rotation
    )


def _sweep() -> Iterator[Case]:
    for length in sorted(POWERS + OTHER_LENGTHS):
        for function, peer in (
            (cq.softmax, _torch_softmax),
            (cq.softmax_backward, _torch_backward),
        ):
            yield transform(function, rows_of(length), prefix="sweep", peers={"torch": eager(peer)})
    for length in POWERS:
        yield transform(cq.hadamard, rows_of(length), prefix="sweep")


def cases() -> Iterator[Case]:
    yield from _softmax_cases()
    yield from _hadamard_cases()
    yield from _sweep()
