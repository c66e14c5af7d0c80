"""Which models the fast path covers, and how it notices that one has changed."""

import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch

from cuquant.interop.torch import private as torch_private
from cuquant.nn import private
from cuquant.ops.attention.cache import HEAD_DIM_UNIT, LARGEST_HEAD_DIM

DTYPES = (torch.bfloat16, torch.float16)
_OWN_PACKAGES = ("transformers.", "torch.nn.modules.", "cuquant.nn.")
_SETTINGS = {bool, int, float, str, type(None)}
_ATTENTIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")


class NotFused(Exception):
    """Why a model, or one call of it, runs transformers' own code."""


class Architecture(NamedTuple):
    """What a decoder's code says, and its modules do not show."""

    model_classes: tuple[str, ...]  # whose `generate` may replay a graph
    # The layers with a sliding window: "none", "all", or those that `config.layer_types` lists.
    windows: str = "listed"
    weight_offset: float = 0.0  # of its norms
    caps_scores: bool = False
    has_experts: bool = False


# By the class of the decoder, which is the model without its head.
ARCHITECTURES = {
    "LlamaModel": Architecture(("LlamaForCausalLM",), "none"),
    "MistralModel": Architecture(("MistralForCausalLM",), "all"),
    "MinistralModel": Architecture(("MinistralForCausalLM",)),
    "Qwen2Model": Architecture(("Qwen2ForCausalLM",)),
    "Qwen3Model": Architecture(("Qwen3ForCausalLM",)),
    "Phi3Model": Architecture(("Phi3ForCausalLM",), "all"),
    "GemmaModel": Architecture(("GemmaForCausalLM",), "none", 1.0),
    "Gemma2Model": Architecture(("Gemma2ForCausalLM",), weight_offset=1.0, caps_scores=True),
    "Gemma3TextModel": Architecture(
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"), weight_offset=1.0
    ),
    "MixtralModel": Architecture(("MixtralForCausalLM",), "all", has_experts=True),
    "Qwen3MoeModel": Architecture(("Qwen3MoeForCausalLM",), "all", has_experts=True),
    "GptOssModel": Architecture(("GptOssForCausalLM",), has_experts=True),
}


def stock_name(module: torch.nn.Module) -> str:
    """The name of its class if that is transformers' own, and not a user's or the hub's."""
    kind = type(module)
    return kind.__name__ if kind.__module__.startswith("transformers.models.") else ""


def architecture_of(decoder: Any) -> Architecture:
    """Raises unless the fast path knows the decoder's class and its config."""
    if stock_name(decoder) not in ARCHITECTURES:
        raise NotFused(f"the fast path does not know {type(decoder).__name__}")
    config = decoder.config
    if decoder.dtype not in DTYPES:
        raise NotFused(f"the model is {decoder.dtype}, and attention needs bfloat16 or float16")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if size % HEAD_DIM_UNIT or size > LARGEST_HEAD_DIM:
        raise NotFused(f"attention has no kernel for heads of {size}")
    is_causal = getattr(config, "is_causal", True)
    if not is_causal or getattr(config, "use_bidirectional_attention", False):
        raise NotFused("its attention is not causal")
    if (attention := private.attention_implementation(config)) not in _ATTENTIONS:
        raise NotFused(f"its attention is {attention}")
    return ARCHITECTURES[stock_name(decoder)]


def check_untouched(modules: Iterable[tuple[str, torch.nn.Module]]) -> None:
    """Raises if calling one of these would run anything but its class's own code, for inference."""
    if torch_private.global_forward_hooks():
        raise NotFused("every module has a hook")
    for name, module in modules:
        if module.training:
            raise NotFused(f"{name} is in training mode, which model.eval() ends")
        if private.is_sharded(module):
            raise NotFused(f"{name} is sharded by FSDP")
        if "forward" in vars(module):
            is_placed = private.device_hook(module)
            raise NotFused(f"{name} is " + ("dispatched by accelerate" if is_placed else "patched"))
        if not all(map(private.is_output_recorder, torch_private.forward_hooks(module))):
            raise NotFused(f"{name} has a hook")
        if not _is_stock_code(type(module).forward):
            raise NotFused(f"{name} is a {type(module).__module__}.{type(module).__name__}")


@cache
def _is_stock_code(function: Any) -> bool:
    return str(getattr(inspect.unwrap(function), "__module__", "")).startswith(_OWN_PACKAGES)


def fingerprint(modules: Iterable[torch.nn.Module], config: Any) -> list[Any]:
    """Changes with any module, setting or tensor's address. Values are always read in place."""
    found = [*_settings(config), *(getattr(config, "layer_types", None) or ())]
    for module in modules:
        found += module, type(module).forward, *_settings(module)
        for each in torch_private.own_parameters(module):
            if type(each) is not torch.nn.Parameter:
                raise NotFused(f"{type(module).__name__} holds a {type(each).__name__}")
            found += each.data_ptr(), each.dtype
    return found


def _settings(owner: Any) -> list[Any]:
    return [value for value in vars(owner).values() if type(value) in _SETTINGS]
