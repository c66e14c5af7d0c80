"""Switches the fast path on and off, and describes it, with no need for transformers."""

import sys
from collections import Counter
from typing import Any

import torch

from cuquant.nn.packed import packed_modules


def _entry() -> Any:
    """None if transformers has not been imported, so that no model can be one of its own."""
    if "transformers.modeling_utils" not in sys.modules:
        return None
    from cuquant.nn.fused import entry

    return entry


def check(model: torch.nn.Module, cache_format: str | None, fused: bool) -> None:
    if not isinstance(fused, bool):
        raise TypeError(f"fused must be True or False, not {fused!r}")
    if entry := _entry():
        entry.check_cache_format(model, cache_format, fused)
    elif cache_format is not None:
        raise ValueError(f"cache_format needs one of transformers' decoders, not {type(model)}")


def configure(model: torch.nn.Module, cache_format: str | None, fused: bool) -> None:
    if entry := _entry():
        entry.configure(model, cache_format, fused)


def describe(model: torch.nn.Module) -> str:
    """A model's formats and bytes, what is fused, and what is not and why.

    If the fast path has not yet been checked against the model's own modules, this does that.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"describe: model must be a module, not {type(model).__name__}")
    formats = {
        id(part): weight.format
        for module in packed_modules(model).values()
        for weight in module.weights
        for part in weight.parts
    }
    sizes: Counter[str] = Counter()
    for each in model.parameters():
        sizes[formats.get(id(each), str(each.dtype).removeprefix("torch."))] += each.nbytes
    weights = ", ".join(f"{name} {size:,} bytes" for name, size in sizes.most_common())
    entry = _entry()
    fusion = entry.report(model) if entry else ["Not fused: it is not one of transformers' models."]
    return "\n".join([f"{type(model).__name__}: {weights}.", *fusion])
