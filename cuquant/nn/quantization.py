"""`quantize_model`: packs the layers of a model that is already in memory."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from cuquant.core.checks import blame
from cuquant.nn import fast_path
from cuquant.nn.calibration.model import NOT_REACHED, Calibration
from cuquant.nn.layers import (
    as_patterns,
    choose_layers,
    described,
    unpackable_weights,
    warn_of_unpacked,
)
from cuquant.nn.packing import keep_dtype, pack_layers, weight_quantizer
from cuquant.nn.transformers import quirks
from cuquant.ops.calibration import calibrating_quantizer
from cuquant.quantized.quantizer import Quantizer


def quantize_model(
    model: torch.nn.Module,
    format: str | Quantizer,
    *,
    calibration: Iterable[Any] | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    quantize_inputs: str | Quantizer | None = None,
    batch_invariant: bool = False,
    cache_format: str | None = None,
    fused: bool = True,
    **options: Any,
) -> torch.nn.Module:
    """Replace linear layers, and transformers' `Conv1D` and stacked experts, with packed ones.

    Layers are chosen as ``cuquant convert`` chooses: embeddings, heads and routers stay,
    unless `include` names them. An embedding and a head that are tied share one packed weight.
    In nvfp4, layers that vLLM fuses, such as q, k and v, share one global scale.

    Parameters
    ----------
    model : torch.nn.Module
        It is changed in place, a layer at a time, on the layer's own device.
    format : str or Quantizer
    calibration : iterable, optional
        Batches of the model's inputs, on its device: each a tensor, a tuple of arguments or a
        mapping of keywords. 4-bit weights are then fitted to what the model computes on them, as
        by `quantize_calibrated`. What an ``attention_mask`` marks as padding is left out.
    include, exclude : shell patterns
        Each matches a weight's name, or any run of its dot-separated pieces.
    quantize_inputs, batch_invariant
        For each new `Linear` and `Experts`.
    cache_format, fused
        As in `from_pretrained`, for any transformers decoder within `model`.
    **options
        `Quantizer`'s, if `format` is a name.

    Returns
    -------
    model

    Warns
    -----
    UserWarning
        Once, with the chosen layers and tensors that cannot be packed, and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"quantize_model: model must be a module, not {type(model).__name__}")
    quantizer = weight_quantizer("quantize_model", format, options)
    if calibration is not None:
        calibrating_quantizer("quantize_model", quantizer, {})
    with blame("quantize_model"):
        fast_path.check(model, cache_format, fused)
        patterns = as_patterns(include), as_patterns(exclude)
        layers, left = choose_layers(model, *patterns), unpackable_weights(model, *patterns)
        if not layers:
            but = f", and cannot pack {described(left)}" if left else ""
            raise ValueError(f"{type(model).__name__} holds no unpacked layer to work on{but}")
        left = {layer.name: layer.obstacle for layer in layers if layer.obstacle} | left
        layers = [layer for layer in layers if not layer.obstacle]
        module_options = {"quantize_inputs": quantize_inputs, "batch_invariant": batch_invariant}
        quirks.keep_weights_constant(model)
        calibrated = {}
        if calibration is not None:
            gemms = [layer for layer in layers if not layer.is_embedding]
            calibrated = Calibration(model, gemms, quantizer).run(calibration)
            rounded = {each.name: NOT_REACHED for each in gemms if each.name not in calibrated}
            gemms.clear()  # so that each 16-bit weight is freed once it is packed
            warn_of_unpacked("quantize_model rounds these without calibration", rounded)
        pack_layers(model, layers, quantizer, module_options, calibrated)
    quirks.keep_weights_constant(model)
    keep_dtype(model)
    _tell_transformers(model)
    fast_path.configure(model, cache_format, fused)
    warn_of_unpacked("quantize_model leaves these as they are", left)
    return model


def _tell_transformers(model: torch.nn.Module) -> None:
    """The plug-in also saves the models that `model` is a part of, or wraps."""
    if modeling := sys.modules.get("transformers.modeling_utils"):
        from cuquant.nn.transformers.plugin import mark_as_packed

        if isinstance(model, modeling.PreTrainedModel):
            mark_as_packed(model)
