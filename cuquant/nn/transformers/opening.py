"""The one way that a checkpoint becomes a transformers model, to run, evaluate or calibrate."""

import copy
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.model import configs
from cuquant.core.arrays import VALUE_DTYPES
from cuquant.interop.torch.arrays import TORCH_DTYPES
from cuquant.nn import private
from cuquant.nn.layers import choose_layers, listed, unpackable_weights
from cuquant.nn.packed import packed_modules
from cuquant.nn.packing import keep_dtype, pack_layers
from cuquant.nn.transformers import quirks
from cuquant.nn.transformers.loading import Loader, Packing
from cuquant.nn.transformers.plugin import mark_as_packed
from cuquant.nn.transformers.saving import ADAPTER_CONFIG
from cuquant.nn.transformers.training import task_head_shapes
from cuquant.quantized.quantizer import Quantizer


class Opened(NamedTuple):
    model: Any
    info: dict[str, Any]  # transformers' report
    unpacked: dict[str, str]  # the layers that hold values against `packing`, and why


def open_model(
    checkpoint: Checkpoint, packing: Packing | None, auto_class: Any = None, **kwargs: Any
) -> Opened:
    """With no `packing`, every weight is decoded. `kwargs` are transformers' own."""
    folder = checkpoint.folder
    requested = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
    generation_config = kwargs.pop("generation_config", None)
    trust = kwargs.pop("trust_remote_code", None)
    config, left = read_config(
        kwargs.pop("config", None) or folder or checkpoint.config, trust, **kwargs
    )
    model_class = _choose_class(config, auto_class, trust)
    if not isinstance(config, model_class.config_class):  # the language model of a larger one
        dtype, config = config.dtype, config.get_text_config()
        config.dtype = config.dtype or dtype
    dtype = _choose_dtype(requested, config, checkpoint)
    may_resize = bool(left.get("ignore_mismatched_sizes"))
    loader = Loader(checkpoint, packing, dtype, left.get("key_mapping"), may_resize)
    model, info = model_class.from_pretrained(
        None,
        **left | {"ignore_mismatched_sizes": True},  # they are refused below, by name
        config=config,
        dtype=dtype,
        state_dict=loader.state_dict,
        quantization_config=loader.quantization_config(),
        output_loading_info=True,
    )
    info["mismatched_keys"] = {*info["mismatched_keys"], *loader.finish(model)}
    new = loader.resized  # the tensors that transformers may initialize
    if _saved_as(model, checkpoint) != type(model).__name__:
        new = new | (task_head_shapes(model).keys() & info["missing_keys"])
    _check_all_placed(model, info, checkpoint, new)
    if packing and packing.quantizer:
        _pack_the_rest(model, packing.quantizer, packing, loader.unpacked, new)
    keep_dtype(model)
    for module in packed_modules(model).values():
        module.freeze_parts()  # transformers makes whatever is floating trainable
    quirks.keep_norms_from_widening(model)
    quirks.keep_weights_constant(model)
    mark_as_packed(model)
    private.forget_conversions(model)
    overrides = {key: value for key, value in kwargs.items() if key not in left}
    private.load_generation_config(model, folder, generation_config, trust, overrides)
    return Opened(model, info, loader.unpacked)


def load_adapter_beside(model: Any, folder: Path) -> None:
    """transformers applies an adapter that lies in a model's own folder."""
    if (folder / ADAPTER_CONFIG).is_file():
        model.load_adapter(str(folder))


def read_config(source: Any, trust_remote_code: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The config of a folder, a dict or a config, with no quantization; and the keywords left."""
    if isinstance(source, transformers.PreTrainedConfig):
        config = copy.deepcopy(source)
    else:
        try:
            config, kwargs = _parse_config(source, trust_remote_code, kwargs)
        except StrictDataclassError as error:
            reason = " ".join(str(error).split())
            place = "the file" if isinstance(source, dict) else source
            raise ValueError(f"transformers refuses the config of {place}: {reason}") from None
        kwargs.pop("name_or_path", None)
    _forget_quantization(config)
    return config, kwargs


def _parse_config(source: Any, trust_remote_code: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(source, dict):
        config_class: Any = transformers.CONFIG_MAPPING[source["model_type"]]
        return config_class.from_dict(copy.deepcopy(source), return_unused_kwargs=True, **kwargs)
    return transformers.AutoConfig.from_pretrained(
        source, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **kwargs
    )


def _forget_quantization(config: Any) -> None:
    for key in configs.CONFIG_KEYS:
        vars(config).pop(key, None)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _forget_quantization(part)


def _choose_class(config: Any, auto_class: Any, trust_remote_code: Any) -> Any:
    chosen = auto_class or _saved_class(config) or transformers.AutoModelForCausalLM
    if issubclass(chosen, transformers.PreTrainedModel):
        return chosen
    with torch.device("meta"):  # the one public way to ask an auto class for its choice
        return type(chosen.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code))


def _saved_class(config: Any) -> Any:
    """The class that the model was saved as, if its tensors cannot make a causal language model."""
    if getattr(config, "auto_map", None):
        return None
    saved = getattr(transformers, (config.architectures or ["none"])[0], None)
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in causal:  # T5's older configs name a class that is gone, or none
        return saved or transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING.get(type(config), None)
    lacks_head = saved is transformers.MODEL_MAPPING.get(type(config), None)
    return saved if lacks_head and not getattr(config, "tie_word_embeddings", False) else None


def _choose_dtype(requested: Any, config: Any, checkpoint: Checkpoint) -> torch.dtype:
    """As transformers does: the config's, or else that of the first tensor of values.

    An sm_75 GPU multiplies only float16, so that is the default there.
    """
    is_turing = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
    if is_turing and requested in (None, "auto"):
        return torch.float16
    plain = [entry.first for entry in checkpoint.entries.values() if not entry.layout]
    stored: list[Any] = [tensor.dtype for tensor in plain]
    first = next((TORCH_DTYPES[each] for each in stored if each in VALUE_DTYPES), torch.bfloat16)
    dtype = (config.dtype or first) if requested in (None, "auto") else requested
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype not in [TORCH_DTYPES[each] for each in VALUE_DTYPES]:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, not {dtype!r}")
    return dtype


def _saved_as(model: Any, checkpoint: Checkpoint) -> str:
    return (checkpoint.config.get("architectures") or [type(model).__name__])[0]


def _check_all_placed(
    model: Any, info: dict[str, Any], checkpoint: Checkpoint, new: set[str]
) -> None:
    """Whole parts that the model's class lacks, such as a head or a vision tower, may be left."""
    if missing := sorted(set(info["missing_keys"]) - new):
        wanted, saved = type(model).__name__, _saved_as(model, checkpoint)
        advice = "" if saved == wanted else f"; it was saved from a {saved}"
        raise ValueError(f"{checkpoint.path} lacks {listed(missing)}, which {wanted} needs{advice}")
    for name, stored, needed in sorted(info["mismatched_keys"]):
        raise ValueError(f"{name} is {list(stored)}, and the model needs {list(needed)}")
    homes = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList | torch.nn.Linear)
    )
    strays = [
        key
        for key in sorted(info["unexpected_keys"])
        if key.endswith((".weight", ".bias", "_proj"))
        and (key.startswith(homes) or f"{model.base_model_prefix}.{key}".startswith(homes))
    ]
    if strays:
        raise ValueError(f"{type(model).__name__} has no place for {listed(strays)}")


def _pack_the_rest(
    model: Any, quantizer: Quantizer, packing: Packing, unpacked: dict[str, str], new: set[str]
) -> None:
    """The layers whose tensors transformers rearranges or ties, which it first loads as values."""
    _, options, *patterns = packing
    with warnings.catch_warnings(action="ignore"):  # the loader has given those about patterns
        layers = [each for each in choose_layers(model, *patterns) if each.name not in unpacked]
    layers = [each for each in layers if not each.shapes.keys() & (unpacked.keys() | new)]
    unpacked |= {layer.name: layer.obstacle for layer in layers if layer.obstacle}
    unpacked |= unpackable_weights(model, *patterns)
    layers = [layer for layer in layers if not layer.obstacle]
    pack_layers(model, layers, quantizer, options)
