"""Every private name of transformers', accelerate's, PEFT's and FSDP2's that cuquant uses.

Each is looked up when it is used, never at import, so a rename upstream breaks only the feature
that needs it. tests/nn/test_private.py has a test for each.
"""

import importlib
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from functools import reduce, wraps
from pathlib import Path
from typing import Any

import torch

FSDP = "torch.distributed.fsdp._fully_shard"


class Initialized:
    """A module or tensor that transformers must not fill with random numbers as it loads."""

    _is_hf_initialized = True


def intercept(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Send calls of a function to ``handler(original, *args, **kwargs)``. Safe to repeat."""
    original = getattr(owner, name)
    if getattr(original, "cuquant_handler", None) is handler:
        return

    @wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    vars(intercepted)["cuquant_handler"] = handler
    setattr(owner, name, intercepted)


def is_routed_experts(module: torch.nn.Module) -> bool:
    """Whether it has transformers' decorator for experts, which fixes what `forward` means."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def apply_gate(experts: Any, gate_up: torch.Tensor) -> torch.Tensor:
    """The activation between the two GEMMs of routed experts."""
    return experts._apply_gate(gate_up)


def device_hook(module: torch.nn.Module) -> Any:
    """accelerate's hook, which brings inputs and offloaded weights to the module's device."""
    return getattr(module, "_hf_hook", None)


def float32_patterns(model: Any, dtype: torch.dtype) -> Collection[str]:
    """Patterns for the tensors that transformers casts to float32 in a model of `dtype`."""
    return model._get_dtype_plan(dtype)


def checkpoint_renamer(
    model: Any, names: Mapping[str, Any], key_mapping: Mapping[str, str] | None
) -> Callable[[str], tuple[str, bool]]:
    """Maps a checkpoint's name to the model's, and says if the tensor is also rearranged.

    `names` has the model's tensors, which decide whether the base model's prefix is added.
    """
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    rules = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]

    def rename(name: str) -> tuple[str, bool]:
        prefix = model.base_model_prefix
        renamed, converter = core.rename_source_key(name, renamings, converters, prefix, names)
        return renamed, converter is not None

    return rename


def forget_conversions(model: Any) -> None:
    """Have `save_pretrained` revert all the model's conversions, not only those used in loading."""
    model._weight_conversions = None


def intercept_reverting(handler: Callable[..., Any]) -> None:
    """The step of `save_pretrained` that gives ``(model, state_dict)`` a checkpoint's names."""
    modeling = importlib.import_module("transformers.modeling_utils")
    intercept(modeling, "revert_weight_conversion", handler)


def saves_only_adapters(model: Any) -> bool:
    """True after transformers' own `add_adapter` or `load_adapter`."""
    return model._hf_peft_config_loaded


def intercept_trainer_check(handler: Callable[..., Any]) -> None:
    """The step in which `Trainer` judges a quantized model, whether or not it is imported yet."""
    utilities = importlib.import_module("transformers.trainer_utils")
    for module in (utilities, sys.modules.get("transformers.trainer")):
        if hasattr(module, name := "validate_quantization_for_training"):
            intercept(module, name, handler)


def on_kbit_preparation(model_class: type, handler: Callable[[Any], bool]) -> None:
    """Call `handler` with each model that PEFT's `prepare_model_for_kbit_training` is given.

    If that returns True, PEFT casts nothing and switches gradient checkpointing on, as for HQQ.
    Scripts import the function by name before we could wrap it, so its look at HQQ's flag is the
    only sign of the call.
    """

    class Flag:
        def __get__(self, model: Any, owner: type) -> bool:
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
            return "prepare_model_for_kbit_training" in callers and handler(model)

    setattr(model_class, "hqq_quantized", Flag())  # noqa: B010


def gguf_config_names(model_type: str) -> Mapping[str, str | None]:
    """A config's name for each key of a GGUF file. None for one that transformers ignores."""
    return importlib.import_module("transformers.integrations").GGUF_CONFIG_MAPPING[model_type]


def load_generation_config(
    model: Any,
    folder: Path | None,
    given: Any,
    trust_remote_code: Any,
    overrides: Mapping[str, Any],
) -> None:
    """The step of `from_pretrained` that it skips for a model that is loaded from a state dict."""
    hub = dict.fromkeys(["cache_dir", "proxies", "token", "revision"])
    local = {"force_download": False, "local_files_only": True, "subfolder": ""}
    if model.can_generate() and hasattr(model, "adjust_generation_fn"):
        options = {**hub, **local, "trust_remote_code": trust_remote_code, **overrides}
        model.adjust_generation_fn(given, False, None, folder and str(folder), **options)


def redeclare_ties(model: Any, rename: Callable[[str, str], Mapping[str, str]]) -> None:
    """Replace each (target, source) among a model's tied weights with the pairs from `rename`."""

    def renamed(ties: Mapping[str, str]) -> dict[str, str]:
        return {new: old for tie in ties.items() for new, old in rename(*tie).items()}

    own = model.get_expanded_tied_weights_keys(all_submodels=False)
    if renamed(own) != own:
        model._tied_weights_keys = renamed(own)
    model.all_tied_weights_keys = renamed(model.all_tied_weights_keys)


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def is_output_recorder(hook: Any) -> bool:
    """transformers leaves these on a model that was once asked for hidden states. They are idle."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def intercept_sampling(handler: Callable[..., Any]) -> None:
    """The loop of `generate` for greedy decoding and sampling, which gets everything prepared.

    `custom_generate` is the public way in, but it withholds the streamer and the tokenizer.
    """
    mixin = importlib.import_module("transformers.generation").GenerationMixin
    if hasattr(mixin, "_sample"):  # or else `generate` stays transformers' own
        intercept(mixin, "_sample", handler)


def is_callers_cache(cache: Any) -> bool:
    """Whether it was passed to `generate`, which must then fill it."""
    return getattr(cache, "_is_user_defined", False)


def pad_token(generation_config: Any) -> torch.Tensor:
    """What `generate` has chosen to follow the end of a sequence."""
    return generation_config._pad_token_tensor


def cache_keyword() -> str:
    """What the result of `generate` calls its cache, which depends on the release."""
    result = importlib.import_module("transformers.generation").GenerateDecoderOnlyOutput
    return "cache" if "cache" in result.__dataclass_fields__ else "past_key_values"


def replace_rescaling(rwkv: Any, replacement: Callable[[], None]) -> None:
    """Undo RWKV's in-place rescaling of its weights, and have it call `replacement` instead."""
    was_training, rwkv.training = rwkv.training, True
    rwkv._rescale_layers()
    rwkv.training, rwkv._rescale_layers = was_training, replacement


def _intercept_if_there(module: str, path: str, handler: Callable[..., Any]) -> None:
    """For steps that are joined on any walk over a model's modules, which must never fail."""
    *owners, name = path.split(".")
    try:
        owner = reduce(getattr, owners, importlib.import_module(module))
    except (ImportError, AttributeError):
        return
    if hasattr(owner, name):
        intercept(owner, name, handler)


def intercept_target_conversion(handler: Callable[..., Any]) -> None:
    """PEFT's step ``(config, model)`` that turns names such as `up_proj` into those of stacks."""
    module = "peft.utils.transformers_weight_conversion"
    _intercept_if_there(module, "_convert_peft_config_moe", handler)


def intercept_parameter_adapters(handler: Callable[..., Any]) -> None:
    """PEFT's step that adapts `target_parameters`.

    Its arguments are the tuner, and by keyword `peft_config`, `model` and `adapter_name`.
    """
    _intercept_if_there("peft.tuners.tuners_utils", "BaseTuner._inject_parameters", handler)


def intercept_lora_creation(handler: Callable[..., Any]) -> None:
    """PEFT's step ``(tuner, config, ...)`` that makes and initializes one layer's adapter."""
    _intercept_if_there("peft", "LoraModel._create_and_replace", handler)


def intercept_shard_choice(handler: Callable[..., Any]) -> None:
    """FSDP2's step from ``(modules, ignored_params)`` to its parameters and its buffers."""
    _intercept_if_there(f"{FSDP}._fsdp_init", "_get_managed_states", handler)


def intercept_shard_making(handler: Callable[..., Any]) -> None:
    """The methods of FSDP2's record of one parameter that make a sharded parameter of it."""
    for method in ("_init_sharded_param", "to_sharded_post_forward"):
        _intercept_if_there(f"{FSDP}._fsdp_param", f"FSDPParam.{method}", handler)


def intercept_shard_casting(handler: Callable[..., Any]) -> None:
    """That record's method which takes the dtype to gather in from a `MixedPrecisionPolicy`."""
    _intercept_if_there(f"{FSDP}._fsdp_param", "FSDPParam.init_dtype_attrs", handler)


def intercept_broadcast(handler: Callable[..., Any]) -> None:
    """The step of `set_model_state_dict` that fills ``(given, own, ...)`` from rank 0's `given`."""
    module = "torch.distributed.checkpoint.state_dict"
    _intercept_if_there(module, "_broadcast_state_dict", handler)


def home_of_shard(shard: Any) -> tuple[torch.nn.Module, str]:
    """The module that holds that record's parameter, and its name there."""
    return shard._module_info.module, shard._module_info.param_name


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP2 swaps its parameters, even if it was applied only to a module around it."""
    return "_is_fsdp_managed_module" in vars(module)
