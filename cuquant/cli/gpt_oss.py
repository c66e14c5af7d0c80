"""gpt-oss's experts, which have names and shapes of their own."""

import re
from collections.abc import Iterable

import numpy as np

from cuquant.checkpoints import layouts, native
from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.stored import Entry, Tensor
from cuquant.core.formats import MX_BLOCK
from cuquant.quantized.array import QuantizedArray

MARK = {"cuquant_model": "gpt-oss"}  # metadata, for files that have no config.json beside them

_IN_TRANSFORMERS = re.compile(r".*\bexperts\.(gate_up|down)_proj")  # unpacked: [E, K, N]
_IN_THE_ORIGINAL = re.compile(r".*\bmlp\.mlp[12]_weight")  # [E, N, K], packed or not


def transformers_experts(checkpoint: Checkpoint) -> set[str]:
    """Their names. Other models use the same ones, with no bias and not always transposed."""
    names = {name for name in checkpoint if _IN_TRANSFORMERS.fullmatch(name)}
    is_gpt_oss = (
        checkpoint._config.get("model_type") == "gpt_oss"
        or MARK.items() <= checkpoint._metadata.items()
        or any(checkpoint._entries[name].layout == layouts.GPT_OSS for name in names)
        or any(f"{name}_bias" in checkpoint for name in names)
    )
    return names if is_gpt_oss else set()


def is_transposed(entry: Entry, experts: set[str]) -> bool:
    """Whether `load` gives the entry as ``[E, K, N]``."""
    return entry.name in experts and entry.layout not in (layouts.GPT_OSS, native.LAYOUT)


def packed_parts(entry: Entry, tensor: Tensor, experts: set[str]) -> dict[str, np.ndarray]:
    """`tensor` under gpt-oss's own names and shapes, or nothing if it has none."""
    if not isinstance(tensor, QuantizedArray) or (tensor.format, tensor.axis) != ("mxfp4", -1):
        return {}
    if not tensor.shape or tensor.shape[-1] % MX_BLOCK or tensor.groups is not None:
        return {}
    if entry.layout == layouts.GPT_OSS:
        prefix = next(iter(entry.parts)).removesuffix("blocks")
    elif entry.name in experts:
        prefix = f"{entry.name}_"
    elif _IN_THE_ORIGINAL.fullmatch(entry.name):
        prefix = f"{entry.name}."
    else:
        return {}
    blocks = tensor.data.reshape(*tensor.scales.shape, MX_BLOCK // 2)
    return {f"{prefix}blocks": blocks, f"{prefix}scales": tensor.scales}


def quantization_config(unpacked_experts: Iterable[str]) -> dict[str, object]:
    """What has transformers read packed experts."""
    modules = sorted({name.rpartition(".")[0] for name in unpacked_experts})
    usual = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": [*usual, "lm_head", *modules]}
