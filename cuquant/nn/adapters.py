"""Has PEFT adapt packed layers as it does 16-bit ones, and refuse by name what it cannot.

PEFT finds experts by their 16-bit parameters. A packed module has none, so it shows stand-ins for
them while PEFT looks.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from cuquant.nn import private
from cuquant.nn.decoded import ReadOnlyWeight
from cuquant.nn.packed import PackedModule, packed_modules


@cache
def join_peft() -> None:
    private.intercept_target_conversion(_convert_targets)
    private.intercept_parameter_adapters(_inject_parameters)
    private.intercept_lora_creation(_create_layer)


def check_unused_keys(keys: Iterable[str]) -> None:
    """Of a state dict, the keys that lie within packed experts and that they have no use for."""
    for key in keys:
        if ".lora_" in f".{key}":
            raise ValueError(
                f"{key} is an adapter's weight, and these experts have no adapter to take it: "
                "name their weights in the target_parameters of its config"
            )


def _has_stacks(module: Any) -> bool:
    return isinstance(module, PackedModule) and "weight" not in module.weight_names.values()


@contextmanager
def _with_stacks_shown(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in filter(_has_stacks, model.modules()):
            stack.enter_context(module.showing_values())
        yield


def _convert_targets(original: Callable[..., Any], peft_config: Any, model: Any) -> Any:
    if isinstance(model, str):  # PEFT 0.19 goes by the model's type alone
        return original(peft_config, model)
    with _with_stacks_shown(model):
        return original(peft_config, model)


def _inject_parameters(original: Callable[..., Any], tuner: Any, **arguments: Any) -> Any:
    model, config, adapter = (arguments[key] for key in ("model", "peft_config", "adapter_name"))
    targets = tuple(f".{target}" for target in config.target_parameters)
    for name, module in packed_modules(model).items():
        if not _has_stacks(module) and f".{name}.weight".endswith(targets):
            raise ValueError(
                f"target_parameters names {name}.weight, which is packed: name its layer in "
                "target_modules"
            )
    with _with_stacks_shown(model):
        targeted = original(tuner, **arguments)
    for wrapper in filter(_adapts_stack, model.modules()):
        from cuquant.nn.expert_adapter import ParamWrapper

        wrapper.__class__ = ParamWrapper
        if config.inference_mode and adapter in wrapper.lora_B:
            # Its weights are about to be loaded. Version 0.2 saved configs that name experts with
            # no weights for them, and those must stay as they are.
            torch.nn.init.zeros_(wrapper.lora_B[adapter].weight)
    return targeted


def _adapts_stack(module: Any) -> bool:
    if "parameter_name" not in vars(module) or not _has_stacks(base := module.get_base_layer()):
        return False
    return module.parameter_name in base.weight_names.values()


def _create_layer(
    original: Callable[..., Any], tuner: Any, config: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(tuner, config, *args, **kwargs)
    except ReadOnlyWeight:
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} is an initialization that rewrites "
            "the base weights, and these are packed: use the default, or put the adapter on the "
            "16-bit model and then pack that with cuquant.nn.quantize_model"
        ) from None
