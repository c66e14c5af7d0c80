"""Quantizes the layers of a live model, and puts packed modules in their place."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from cuquant.checkpoints.model import naming
from cuquant.core.arrays import ceil_div
from cuquant.core.formats import FORMATS
from cuquant.nn.layers import Layer, replace_layer
from cuquant.nn.packed import PackedModule
from cuquant.ops.fusion import as_quantizer
from cuquant.ops.quantization import quantize
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.quantizer import Quantizer


def weight_quantizer(function: str, format: Any, options: dict[str, Any]) -> Quantizer:
    quantizer = as_quantizer(function, format, options)
    if not isinstance(quantizer, Quantizer) or quantizer.axis != -1 or quantizer.groups is not None:
        raise ValueError(
            f"{function}: weights take a Quantizer with axis=-1 and no groups, not {quantizer!r}"
        )
    return quantizer


Quantize = Callable[[torch.Tensor], QuantizedArray]


def sharing_global_scale(quantizer: Quantizer, matrices: Iterable[torch.Tensor]) -> Quantize:
    """Gives each of `matrices` the bytes that it has in their concatenation, in nvfp4.

    vLLM fuses q, k and v, and gate and up, into one GEMM with one global scale. `matrices` are
    not read for a format that has none.
    """
    has_global_scale = FORMATS[quantizer.format].scaling.has_tensor_scale
    if has_global_scale and not quantizer.row_scaled and quantizer.scale is None:
        amaxes = [float(each.abs().max()) for each in matrices if not each.is_meta]
        if amaxes and all(map(math.isfinite, amaxes)):
            return partial(_quantize_under, max(amaxes), quantizer)
    return partial(quantize, format=quantizer)


def _quantize_under(amax: float, quantizer: Quantizer, matrix: torch.Tensor) -> QuantizedArray:
    """An extra row, after the last tile, holds `amax`. A given scale would round otherwise."""
    tile_rows = quantizer.recipe.scheme.tile_rows
    tiles = ceil_div(len(matrix), tile_rows)
    padded = torch.nn.functional.pad(matrix, (0, 0, 0, tiles * tile_rows + 1 - len(matrix)))
    padded[-1, 0] = amax
    q = quantize(padded, quantizer)
    parts = q.data[: len(matrix)].clone(), q.scales[:tiles].clone(), *q.parts[2:]
    return QuantizedArray.from_parts(parts, q.scheme, (tuple(matrix.shape), q.dtype))


def fused_layers(name: str, names: Mapping[str, Any]) -> list[str]:
    """The layers among `names` that are fused with the layer `name`, itself included, if any."""
    fused = [weight.removesuffix(".weight") for weight in naming.fused_with(name)]
    fused = [each for each in fused if each in names]
    return fused if len(fused) > 1 else []


def pack_layers(
    model: torch.nn.Module,
    layers: list[Layer],
    quantizer: Quantizer,
    options: dict[str, Any],
    calibrated: Mapping[str, list[QuantizedArray]] | None = None,
) -> None:
    """Empties `layers`, so that each 16-bit weight is freed before the next is quantized."""
    calibrated = calibrated or {}
    shared = _fused_quantizers([each for each in layers if each.name not in calibrated], quantizer)
    layers.reverse()
    while layers:
        layer = layers.pop()
        own = shared.get(layer.name, partial(quantize, format=quantizer))
        weights = calibrated.get(layer.name) or [*map(own, layer.matrices())]
        replace_layer(model, layer, layer.packed(weights, **options), options)


def keep_dtype(model: torch.nn.Module) -> None:
    """Keep the `dtype` of a model, and of the models within it, from being that of a scale."""
    for module in list(model.modules()):
        if _has_dtype(module):
            _put_values_first(module)


def _fused_quantizers(layers: list[Layer], quantizer: Quantizer) -> dict[str, Quantize]:
    by_name = {layer.name: layer for layer in layers}
    shared: dict[str, Quantize] = {}
    for name in by_name:
        if name not in shared and (fused := fused_layers(name, by_name)):
            matrices = (by_name[each].matrices()[0] for each in fused)
            shared |= dict.fromkeys(fused, sharing_global_scale(quantizer, matrices))
    return shared


def _has_dtype(module: torch.nn.Module) -> bool:
    return isinstance(getattr(type(module), "dtype", None), property)


def _put_values_first(module: torch.nn.Module) -> bool:
    """Reorder registrations so that the first floating parameter is no scale, and say if it is so.

    transformers and diffusers take that parameter's dtype for the model's. Only their own models'
    children are reordered, since a container's order is that of its computation.
    """
    if isinstance(module, PackedModule):
        return module.put_biases_first()
    if _has_floats(module, recurse=False):
        return True
    passed: list[tuple[str, torch.nn.Module]] = []
    for name, child in list(module.named_children()):
        if not _has_floats(child):
            continue
        if _put_values_first(child):
            for earlier_name, earlier in passed:
                delattr(module, earlier_name)
                module.add_module(earlier_name, earlier)
            return True
        if not _has_dtype(module):
            break
        passed.append((name, child))
    return False


def _has_floats(module: torch.nn.Module, recurse: bool = True) -> bool:
    return any(each.is_floating_point() for each in module.parameters(recurse))
