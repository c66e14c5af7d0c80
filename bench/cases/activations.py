"""The activations and their gradients, alone and into quantizers."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import pi, prod, sqrt
from typing import Any

import cupy
import numpy as np

import cuquant as cq
from bench.cases.quantize import stored_bytes
from bench.harness import Case, Peer, assert_close, compiled, eager, normal, values_of
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape
from cuquant.core.formats import MX_BLOCK

SHAPE = (8192, 28672)  # of x
EXPERTS_SHAPE = (32768, 5760)  # gpt-oss's, for 8192 tokens
RAGGED_SHAPE = (32768, 5460)  # halves of 2730, so that rows start between vectors
PLAIN = ("gelu", "qgelu", "relu", "srelu", "silu")
GATED = ("glu", "geglu", "qgeglu", "reglu", "sreglu", "swiglu", "clamped_swiglu")
CHECKED_ROWS = [0, 1, -2, -1]
E4M3_LARGEST = 448.0


def _torch_peers(formula: Callable[..., Any]) -> dict[str, Peer]:
    return {"torch": eager(formula), "torch.compile": compiled(formula)}


def _gelu(x: Any) -> Any:
    import torch

    return torch.nn.functional.gelu(x, approximate="tanh")


def _gelu_backward(grad: Any, x: Any) -> Any:
    import torch

    return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")


def _swiglu(x: Any) -> Any:
    import torch

    a, b = x.chunk(2, -1)
    return torch.nn.functional.silu(a) * b


def _swiglu_backward(grad: Any, x: Any) -> Any:
    import torch

    a, b = x.chunk(2, -1)
    sides = torch.ops.aten.silu_backward(grad * b, a), grad * torch.nn.functional.silu(a)
    return torch.cat(sides, -1)


def _swiglu_to_fp8_rows(x: Any) -> Any:
    import torch

    y = _swiglu(x).float()
    scales = y.abs().amax(-1, keepdim=True) / E4M3_LARGEST
    return (y / scales).to(torch.float8_e4m3fn), scales


def _swiglu_to_mxfp8(x: Any) -> Any:
    import torch

    y = _swiglu(x).float().unflatten(-1, (-1, MX_BLOCK))
    least = y.abs().amax(-1, keepdim=True) / E4M3_LARGEST
    exponents = (least.view(torch.int32) + 0x7FFFFF) >> 23
    multipliers = ((254 - exponents) << 23).view(torch.float32)
    return (y * multipliers).to(torch.float8_e4m3fn), exponents.to(torch.uint8)


def _cupy_gelu(x: Array) -> Array:
    wide = x.astype(FLOAT32)
    inner = sqrt(2 / pi) * wide * (1 + 0.044715 * wide * wide)
    return (0.5 * wide * (1 + cupy.tanh(inner))).astype(x.dtype)


def _cupy_swiglu(x: Array) -> Array:
    a, b = cupy.split(x.astype(FLOAT32), 2, axis=-1)
    return (a / (1 + cupy.exp(-a)) * b).astype(x.dtype)


def _liger_swiglu(x: Any) -> Callable[[], Any]:
    from liger_kernel.ops.swiglu import swiglu_fused_gate_up_forward

    return lambda: swiglu_fused_gate_up_forward(x)[1]


def _liger_swiglu_backward(grad: Any, x: Any) -> Callable[[], Any]:
    from liger_kernel.ops.swiglu import swiglu_fused_gate_up_backward

    return partial(swiglu_fused_gate_up_backward, x, grad)


def _check(call: Callable[..., Any], quantizer: Any, result: Any, *operands: Array) -> None:
    def sample(array: Array) -> np.ndarray:
        return np.stack([array[row].get() for row in CHECKED_ROWS])

    dense = values_of(call(*operands))
    assert_close(sample(dense), values_of(call(*map(sample, operands))), 0.002)
    want = dense if quantizer is None else cq.fake_quantize(dense, quantizer)
    assert_close(sample(values_of(result)), sample(want), 0)


def activation(
    name: str,
    format: str | None = None,
    scheme: Mapping[str, Any] | None = None,
    *,
    scaled: bool = False,
    shape: Shape = SHAPE,
    dtype: DType = BFLOAT16,
    target: float | None = None,
    peers: Mapping[str, Peer] | None = None,
    **options: Any,
) -> Case:
    """`format` and `scheme` make a quantizer, and `scaled` adds a row_scale."""
    function, is_backward = getattr(cq, name), name.endswith("_backward")
    forward_shape = (shape[0], shape[1] // 2) if name.removesuffix("_backward") in GATED else shape
    inputs = [forward_shape, shape] if is_backward else [shape]
    result_shape = shape if is_backward else forward_shape
    quantizer = cq.Quantizer(format, **scheme or {}) if format else None

    def call(*operands: Array, **more: Any) -> Any:
        row_scale = operands[-1] if scaled else None
        return function(*operands[: len(inputs)], row_scale=row_scale, **options, **more)

    read, written = sum(map(prod, inputs)) * dtype.itemsize, prod(result_shape) * dtype.itemsize
    if quantizer:
        written = stored_bytes(quantizer, result_shape) + written * ("return_dense" in options)
        read *= 2 if quantizer.block == "tensor" and quantizer.scale is None else 1
    words = [name, *["row_scale"] * scaled, *(f"{key}={value}" for key, value in options.items())]
    if format:
        words += ["to", format, *(f"{key}={value}" for key, value in (scheme or {}).items())]
    words += [str(dtype)] * (dtype != BFLOAT16) + [str(list(shape))] * (shape != SHAPE)
    return Case(
        " ".join(words),
        lambda: tuple(normal(size, dtype) for size in inputs + [shape[:1]] * scaled),
        partial(call, quantize=quantizer),
        partial(_check, call, quantizer),
        read + written,
        target=target,
        peers=peers or {},
    )


def _compared() -> Iterator[Case]:
    peers = {**_torch_peers(_gelu), "CuPy": eager(_cupy_gelu, on_cupy=True)}
    yield activation("gelu", target=320, peers=peers)
    yield activation("gelu_backward", target=475, peers=_torch_peers(_gelu_backward))
    peers = {**_torch_peers(_swiglu), "Liger": Peer(_liger_swiglu)}
    peers["CuPy"] = eager(_cupy_swiglu, on_cupy=True)
    yield activation("swiglu", target=238, peers=peers)
    peers = {**_torch_peers(_swiglu_backward), "Liger": Peer(_liger_swiglu_backward)}
    yield activation("swiglu_backward", target=400, peers=peers)

    # These skip the rounding to bfloat16 before the quantizer, which moves a few codes.
    tolerance = 0.04
    peer = compiled(
        _swiglu_to_mxfp8, values=lambda q: q[0].float() * (q[1] - 127.0).exp2(), tolerance=tolerance
    )
    yield activation("swiglu", "mxfp8", target=201, peers={"torch.compile": peer})
    peers = {
        "torch.compile": compiled(
            _swiglu_to_fp8_rows, values=lambda q: q[0].float() * q[1], tolerance=tolerance
        )
    }
    yield activation("swiglu", "fp8_e4m3", {"block": "row"}, target=210, peers=peers)
    yield activation("swiglu", "mxfp4", target=192)


def cases() -> Iterator[Case]:
    yield from _compared()
    for direction in ("", "_backward"):
        gelu, geglu, swiglu = (name + direction for name in ("gelu", "geglu", "swiglu"))
        for name in PLAIN + GATED:
            if name + direction not in (gelu, swiglu):
                yield activation(name + direction)
        for name in (gelu, geglu):
            yield activation(name, approximate=False)
        for name in (gelu, swiglu):
            for dtype in (FLOAT16, FLOAT32):
                yield activation(name, dtype=dtype)
        yield activation(swiglu, interleave=32)
        yield activation(swiglu, interleave=1, dtype=FLOAT32)
        yield activation("clamped_swiglu" + direction, interleave=1, shape=EXPERTS_SHAPE)
        yield activation(swiglu, shape=RAGGED_SHAPE)
        yield activation(gelu, "mxfp8")
        yield activation(gelu, "fp8_e4m3", {"block": "row"})
        yield activation(swiglu, "fp8_e4m3")
        yield activation(swiglu, "fp8_e4m3", {"scale": 0.05})
        yield activation(swiglu, "fp8_e4m3", {"block": 128})
    yield activation("gelu", "mxfp4")
    yield activation("swiglu", "mxfp8", {"axis": 0})
    yield activation("swiglu", "fp8_e4m3", {"block": (128, 128)})
    yield activation("swiglu", "nvfp4", {"scale": 0.01})
    yield activation("swiglu", "int8", {"block": "row"})
    yield activation("swiglu_backward", "mxfp8")
    yield activation("swiglu_backward", "mxfp8", return_dense=True)
    yield activation("swiglu_backward", "fp8_e4m3", {"block": "row"})
    yield activation("swiglu_backward", scaled=True, return_scale_grad=True)

    experts = partial(activation, scaled=True, shape=EXPERTS_SHAPE)
    yield experts("swiglu", "mxfp8")
    yield experts("swiglu_backward", "mxfp8", return_scale_grad=True)
    yield experts("clamped_swiglu_backward", interleave=1, return_scale_grad=True)
