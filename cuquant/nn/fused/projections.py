"""Runs linear layers that share an input, such as q, k and v, as one GEMM.

Their parameters become views of one joined weight, so no byte is held twice, and a change to a
layer in place is a change to that weight.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from cuquant.nn.fused.coverage import NotFused
from cuquant.nn.modules import Linear
from cuquant.nn.reordered import ReorderedLinear
from cuquant.ops.activations import forward as activations
from cuquant.ops.gemm.linear import linear
from cuquant.ops.gemm.weights import K_MULTIPLE
from cuquant.quantized.array import QuantizedArray

# Functions that bring a tensor up to date with the parameter that it was computed from.
Updates = list[Callable[[], Any]]


class Projection:
    """The results of some linear layers, side by side."""

    def __init__(self, modules: Sequence[Any], updates: Updates) -> None:
        for module in modules:
            if isinstance(module, Linear) and "batch_invariant" in module.options:
                raise NotFused("batch_invariant is set, and attention's order follows the batch")
        groups = [modules] if _can_join(modules) else [[module] for module in modules]
        self._gemms = [_Gemm(group, updates) for group in groups]

    def __call__(self, x: torch.Tensor, **gate: Any) -> torch.Tensor:
        """`x` is [B, T, K], and `gate` has `linear`'s keywords for an activation, if any."""
        if len(self._gemms) == 1:
            return self._gemms[0](x, gate)
        return _activated(torch.cat([gemm(x, {}) for gemm in self._gemms], -1), gate)


class _Gemm:
    def __init__(self, modules: Sequence[Any], updates: Updates) -> None:
        self._first = first = modules[0]
        has_bias = getattr(first, "bias", None) is not None
        self._bias = _side_by_side([each.bias for each in modules]) if has_bias else None
        self._weight: Any
        if isinstance(first, Linear):
            self._weight = _joined([each.quantized for each in modules], updates)
        else:
            self._weight = _side_by_side([each.weight for each in modules])

    def __call__(self, x: torch.Tensor, gate: dict[str, Any]) -> torch.Tensor:
        if isinstance(self._first, ReorderedLinear):
            x = self._first.reorder(x)
        if isinstance(self._first, Linear):
            return linear(x, self._weight, self._bias, **gate, **self._first.options_for(x))
        # In a decode step ours overlaps with the kernels around it. Elsewhere torch's is as fast.
        if x.is_cuda and x.shape[1] == 1 and x.shape[2] % K_MULTIPLE == 0:
            return linear(x, self._weight, self._bias, **gate)
        return _activated(torch.nn.functional.linear(x, self._weight, self._bias), gate)


def _activated(both_sides: torch.Tensor, gate: dict[str, Any]) -> torch.Tensor:
    if not gate:
        return both_sides
    function = getattr(activations, gate["activation"])
    return function(both_sides, **gate.get("activation_options", {}))


def _can_join(modules: Sequence[Any]) -> bool:
    def kind(module: Any) -> tuple[Any, ...]:
        parameters = [(name, each.dtype) for name, each in module.named_parameters()]
        is_packed = isinstance(module, Linear)
        return sorted(parameters), is_packed and (module.quantized.scheme, module.options)

    if any(isinstance(module, ReorderedLinear) for module in modules):
        return False
    parameters = [id(each) for module in modules for each in module.parameters()]
    if len(set(parameters)) < len(parameters) or any(kind(m) != kind(modules[0]) for m in modules):
        return False
    tile_rows = modules[0].quantized.scheme.tile_rows if isinstance(modules[0], Linear) else 1
    return all(module.out_features % tile_rows == 0 for module in modules[:-1])


def _joined(weights: Sequence[QuantizedArray], updates: Updates) -> QuantizedArray:
    """Per-tensor scales may differ from layer to layer, so they become per-channel ones."""
    first, rows = weights[0], [len(weight) for weight in weights]
    if len(weights) == 1:
        return first.map(torch.Tensor.detach)

    def join(parts: Sequence[Any]) -> torch.Tensor | None:
        if parts[0] is None or parts[0].ndim:
            return None if parts[0] is None else _side_by_side(parts)
        column = parts[0].new_empty(sum(rows), 1)
        spread = [part.detach().expand(count, 1) for part, count in zip(parts, rows, strict=True)]
        updates.append(lambda: torch.cat(spread, out=column))
        return column

    scheme = first.scheme._replace(
        block="row" if first.block == "tensor" else first.block,
        row_scaled=first.tensor_scale is not None,
    )
    parts = [join(each) for each in zip(*(weight.parts for weight in weights), strict=True)]
    return QuantizedArray.from_parts(parts, scheme, ((sum(rows), first.shape[1]), first.dtype))


def _side_by_side(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their concatenation, of which each is then a view."""
    first = parameters[0].detach()
    if len(parameters) == 1:
        return first
    starts = accumulate((each.nbytes for each in parameters), initial=first.data_ptr())
    if all(
        each.is_contiguous() and each.data_ptr() == start and _storage(each) == _storage(first)
        for each, start in zip(parameters, starts, strict=False)
    ):
        count = sum(each.numel() for each in parameters)
        return first.as_strided((count,), (1,)).view(-1, *first.shape[1:])
    with torch.inference_mode(first.is_inference()):
        joined = torch.cat([each.detach() for each in parameters])
        for each, view in zip(parameters, joined.split([*map(len, parameters)]), strict=True):
            each.data = view
    return joined


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
