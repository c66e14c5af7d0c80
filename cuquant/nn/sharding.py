"""Has FSDP2 shard the parts of packed weights as the bytes that they are.

Left alone, it refuses a scale with no axes, casts scales to its `param_dtype`, and in torch 2.11
also casts codes and asks for their gradients.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cuquant.nn import private
from cuquant.nn.packed import FAST_PATH, PackedModule, read_record


@cache
def join_fsdp() -> None:
    private.intercept_shard_choice(_choose)
    private.intercept_shard_making(_make_frozen)
    private.intercept_shard_casting(_keep_dtype)
    private.intercept_broadcast(_without_records)


def _choose(
    original: Callable[..., Any], modules: list[Any], ignored_params: Any = None
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """A single scale is treated as a buffer: it goes to the device, and every rank keeps it."""
    for module in modules:
        if path := vars(module).get(FAST_PATH):
            path.forget_weights()  # or it would keep them whole
    ignored = set(ignored_params or ())
    packed = [module for module in modules if isinstance(module, PackedModule)]
    parts = [getattr(module, name) for module in packed for name in module.all_part_names()]
    scalars = {part for part in parts if not part.ndim} - ignored
    parameters, buffers = original(modules, ignored | scalars)
    return parameters, [*buffers, *scalars]


def _is_part(shard: Any) -> bool:
    module, name = private.home_of_shard(shard)
    return isinstance(module, PackedModule) and name in module.all_part_names()


def _make_frozen(original: Callable[..., Any], shard: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_part(shard):
        return original(shard, *args, **kwargs)
    with _StayingFrozen():
        return original(shard, *args, **kwargs)


class _StayingFrozen(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.requires_grad_ else func(*args, **(kwargs or {}))


def _keep_dtype(original: Callable[..., Any], shard: Any, mp_policy: Any) -> Any:
    return original(shard, replace(mp_policy, param_dtype=None) if _is_part(shard) else mp_policy)


def _without_records(
    original: Callable[..., Any], given: dict[str, Any], own: Any, *args: Any, **kwargs: Any
) -> Any:
    """It fails on a tensor that is no parameter. Rank 0 still checks the records as it loads."""
    sent = {key: each for key, each in given.items() if key in own or not read_record(each, key)}
    return original(sent, own, *args, **kwargs)
