"""Sends a call on torch tensors by the cheapest way that keeps torch informed of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from cuquant.core.arrays import FLOAT32, VALUE_DTYPES, Array
from cuquant.core.compiling import is_compiling
from cuquant.core.op import Op
from cuquant.interop import gradients
from cuquant.interop.gpu_kind import GpuKind
from cuquant.interop.torch_arrays import PLAIN_TYPES, TENSORS, TorchArrays
from cuquant.interop.torch_autograd import Call
from cuquant.interop.torch_operator import TransformedCall, dispatch


class TorchKind(TorchArrays):
    def call(
        self, op: Op, options: Any, operands: tuple[Array, ...], outs: tuple[Array, ...]
    ) -> Sequence[Array]:
        x = operands[0]
        if x.dtype == torch.float32:
            operands = _autocast(op, operands)

        needs_gradient = False
        is_unusual = compiling = is_compiling()
        for array in operands + outs:
            if array is not None and isinstance(array, torch.Tensor):
                needs_gradient |= array.requires_grad
                is_unusual = is_unusual or type(array) not in PLAIN_TYPES or array.is_neg()
        needs_gradient = needs_gradient and torch.is_grad_enabled()
        if needs_gradient and (outs or op.quantizes):
            raise gradients.dropped_by_codes(op) if op.quantizes else _dropped_by_out(op)

        if compiling:
            results = dispatch(op, options, operands)
        elif torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            results = TransformedCall.apply(op, options, *operands)
        elif is_unusual or x.is_meta or _is_watched():
            results = dispatch(op, options, operands)
        elif needs_gradient:
            return Call.apply(op, options, *operands)
        elif x.is_cuda and not outs:
            return GpuKind.call(TENSORS, op, options, operands, outs)
        else:
            return TENSORS.call(op, options, operands, outs)
        for out, result in zip(outs, results, strict=False):
            _fill(op, out, result)
        return [*outs, *results[len(outs) :]]


def _autocast(op: Op, operands: tuple[Array, ...]) -> tuple[Array, ...]:
    """Narrow a float32 `x` for the matmuls, which take only 16 bits, as torch does for its own."""
    x, accepted = operands[0], op.operands[0].dtypes
    if FLOAT32 in accepted or accepted[0] not in VALUE_DTYPES or x.is_meta:
        return operands
    if not torch.is_autocast_enabled(x.device.type):
        return operands
    return (x.to(torch.get_autocast_dtype(x.device.type)), *operands[1:])


def _is_watched() -> bool:
    """Whether a tracer or a dispatch mode, such as selective checkpointing, must see each call."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _dropped_by_out(op: Op) -> ValueError:
    return ValueError(
        f"{op.name}: out= carries no gradient, and an argument needs one; "
        "leave out= away, or call under torch.no_grad()"
    )


def _fill(op: Op, out: Any, result: Array) -> None:
    wanted, found = _summary(result), _summary(out)
    if wanted != found:
        raise ValueError(f"{op.name}: out must hold {wanted}, not {found}")
    if out is not None:
        out.copy_(result)


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.device
    return type(value).__name__


TORCH = TorchKind()
