"""cuquant as one of transformers' quantization methods, for its hooks in loading and saving.

Importing this wraps `PreTrainedModel.save_pretrained`. A quantization method is not told the
folder, and is not consulted at all when only a part of the saved model was packed. Models that
cuquant has not touched are saved as before. The same goes for the hooks of `training`.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cuquant.checkpoints.layouts import native
from cuquant.core.checks import blame
from cuquant.nn import adapters, private
from cuquant.nn.modules import Experts
from cuquant.nn.packed import packed_modules
from cuquant.nn.transformers import saving, training


@register_quantization_config(native.LAYOUT)
class PackedConfig(QuantizationConfigMixin):
    """It has callbacks while `from_pretrained` runs: functions, which a deep copy leaves as is."""

    def __init__(
        self,
        formats: Any = (),
        on_model: Callable[[torch.nn.Module], None] | None = None,
        on_device_map: Callable[[Any], None] | None = None,
        quant_method: str = native.LAYOUT,
    ) -> None:
        self.quant_method, self.formats = quant_method, list(formats)
        self.on_model, self.on_device_map = on_model, on_device_map

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, "formats": self.formats}


@register_quantizer(native.LAYOUT)
class PackedMethod(HfQuantizer):
    is_trainable = True
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """transformers calls this first, and again once it has worked out a map such as "auto"."""
        if not self.quantization_config.on_device_map:
            raise ValueError("this model is packed by cuquant: cuquant.nn.from_pretrained opens it")
        self.quantization_config.on_device_map(device_map)

    def _process_model_before_weight_loading(self, model: torch.nn.Module, **kwargs: Any) -> None:
        self.quantization_config.on_model(model)


def mark_as_packed(model: Any) -> None:
    """The config of a model that holds only values says nothing of cuquant."""
    modules = packed_modules(model).values()
    config = PackedConfig(sorted({weight.format for each in modules for weight in each.weights}))
    model.hf_quantizer = PackedMethod(config)
    model.is_quantized = False  # or transformers refuses casts, which do these layers no harm
    vars(model.config).pop("quantization_config", None)
    if modules:
        model.config.quantization_config = config


def _save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    has_our_method = isinstance(getattr(model, "hf_quantizer", None), PackedMethod)
    if not (has_our_method or packed_modules(model)) or private.saves_only_adapters(model):
        return original(model, *args, **kwargs)
    options = dict(inspect.signature(original).bind(model, *args, **kwargs).arguments)
    options |= options.pop("kwargs", {})
    del options["self"]
    folder = Path(options.pop("save_directory"))
    mark_as_packed(model)
    # With a quantizer, transformers would discard the caller's `state_dict`.
    method, model.hf_quantizer = model.hf_quantizer, None
    try:
        with blame("save_pretrained"):
            return saving.save(original, model, folder, options)
    finally:
        model.hf_quantizer = method


def _load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """It does not go through `load_state_dict`, where packed experts would refuse their keys."""
    report = original(model, *args, **kwargs)
    experts = tuple(f"{name}." for name, each in model.named_modules() if isinstance(each, Experts))
    if experts:
        adapters.check_unused_keys(key for key in report.unexpected_keys if key.startswith(experts))
    return report


private.intercept(PreTrainedModel, "save_pretrained", _save_pretrained)
private.intercept(PreTrainedModel, "load_adapter", _load_adapter)
private.intercept(PreTrainedModel, "num_parameters", training.count_values)
private.intercept_trainer_check(training.warn_of_no_adapters)
private.on_kbit_preparation(PreTrainedModel, training.widen_plain_parameters)
