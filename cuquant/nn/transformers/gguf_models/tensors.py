"""A GGUF model's tensors under transformers' names, with what llama.cpp did to them undone.

Rows are whole blocks, so moving them leaves a weight packed.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch

from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.core.arrays import FLOAT32, Shape
from cuquant.nn.transformers.gguf_models import delta_net
from cuquant.nn.transformers.gguf_models.inventory import Inventory

EXPERTS = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.mlp\.experts\.(?P<stack>gate_up|down)_proj(?P<bias>_bias)?"
)
ROTATED = re.compile(r".*\.[qk]_proj\.(?:weight|bias)")
OFFSET_NORMS = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")  # stored with their 1 added


def model_entries(file: Inventory, model_class: Any, config: Any) -> dict[str, Entry]:
    """One for each tensor of the model."""
    with torch.device("meta"):
        shapes = {name: tuple(t.shape) for name, t in model_class(config).state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in known:
        raise ValueError(f"the gguf package is too old for {file.architecture}; upgrade it")
    names = gguf.get_tensor_name_map(known[file.architecture], config.num_hidden_layers)
    entries = {}
    for name, shape in shapes.items():
        if experts := EXPERTS.fullmatch(name):
            entry = _experts(file, experts, shape)
        else:
            entry = _restored(file, name, _stored_name(names, name), shape, config)
        entries[name] = entry._replace(name=name)
    file.check_no_tensor_left(model_class.__name__)
    return entries


def _stored_name(names: gguf.TensorNameMap, name: str) -> str:
    name = name.replace(".dt_bias", ".dt_proj.bias")
    suffix = ".bias" if name.endswith(".bias") else "" if name.endswith(".A_log") else ".weight"
    return f"{names.get_name(name.removesuffix(suffix)) or name.removesuffix(suffix)}{suffix}"


def _take(file: Inventory, name: str, shape: Shape) -> Entry:
    entry = file.tensor(name)
    if entry.shape == shape:
        return entry
    if entry.shape == tuple(side for side in shape if side != 1):
        return _then(entry, lambda tensor: tensor.reshape(shape))._replace(value_shape=shape)
    raise ValueError(f"{name} is {list(entry.shape)}, and the model needs {list(shape)}")


def _then(entry: Entry, change: Callable[[Any], Tensor]) -> Entry:
    return entry._replace(read=lambda: change(entry.read()))


def _restored(file: Inventory, name: str, stored: str, shape: Shape, config: Any) -> Entry:
    entry = _take(file, stored, shape)
    if file.architecture == "llama" and ROTATED.fullmatch(name):
        return _then(entry, partial(_halves_from_pairs, config.head_dim))
    if leaf := name.partition(".linear_attn.")[2]:
        return delta_net.regrouped(entry, leaf.removesuffix(".weight"), config)
    if file.architecture in OFFSET_NORMS and name.endswith("norm.weight"):
        return _then(entry, lambda weight: weight.astype(FLOAT32) - 1)
    return entry


def _halves_from_pairs(head_dim: int, tensor: Tensor) -> Tensor:
    """llama.cpp rotates neighbouring rows together, and transformers the two halves of a head."""
    return tensor[np.arange(len(tensor)).reshape(-1, head_dim // 2, 2).mT.ravel()]


def _experts(file: Inventory, found: re.Match[str], shape: Shape) -> Entry:
    """gpt-oss alternates its gate and up, and keeps matrices of values as [E, in, out]."""
    is_gpt_oss, suffix = file.architecture == "gpt-oss", "bias" if found["bias"] else "weight"
    is_in_out = is_gpt_oss and len(shape) == 3
    count, rows, *width = (shape[0], shape[2], shape[1]) if is_in_out else shape
    stored = f"blk.{found['layer']}.ffn_{{}}_exps.{suffix}".format
    if stored(found["stack"]) in file.tensors or found["stack"] == "down":
        entry = _take(file, stored(found["stack"]), (count, rows, *width))
    else:
        gate, up = (_take(file, stored(s), (count, rows // 2, *width)) for s in ("gate", "up"))
        layout = " beside ".join(dict.fromkeys(filter(None, (gate.layout, up.layout))))
        read = partial(_joined, gate, up, 2 if is_gpt_oss else 1)
        parts = {**gate.parts, **up.parts}
        row = gate.sample_row if gate.layout == up.layout else None
        entry = Entry(gate.name, parts, read, layout or None, (count, rows, *width), row)
    if is_in_out and not entry.layout:  # `Orientation` turns the packed ones
        return _then(entry, lambda stack: stack.mT)._replace(value_shape=shape)
    return entry


def _joined(gate: Entry, up: Entry, axis: int) -> Tensor:
    halves: list[Any] = [gate.read(), up.read()]
    if len({getattr(each, "scheme", each.dtype) for each in halves}) > 1:
        halves = [each.astype(FLOAT32) for each in halves]
    count, rows, *width = halves[0].shape
    return np.stack(halves, axis).reshape(count, 2 * rows, *width)
