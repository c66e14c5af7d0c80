"""How a source quantizes activations and the KV cache at run time, in compressed-tensors' terms.

No weight depends on these settings and scales. They were calibrated with the source's weights, so
they are kept when only the layout changes, and dropped otherwise.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.files.stored import Entry
from cuquant.checkpoints.layouts import native, unknown
from cuquant.checkpoints.layouts.compressed_tensors import config as ct_config
from cuquant.checkpoints.layouts.compressed_tensors.tensors import LAYOUT as COMPRESSED_TENSORS
from cuquant.checkpoints.model import configs
from cuquant.core.arrays import FLOAT32
from cuquant.core.formats import FORMATS, Scheme

SIDES = ("input_activations", "output_activations")
KV_CACHE = "kv_cache_scheme"
# ModelOpt and the `fp8` method give their static scales these names.
INPUT_SCALE = re.compile(r"(?P<owner>.+)[._](?:input|activation)_scale")
KV_SCALE = re.compile(r"(?P<attention>.+?)(?:\.[kv]_proj)?\.(?P<sides>k|v|kv)_scale")

STATIC_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
STATIC_FP8 |= {"strategy": "tensor"}
STATIC_INPUTS = {
    "fp8_e4m3": STATIC_FP8,
    "int8": STATIC_FP8 | {"type": "int"},
    "nvfp4": STATIC_FP8
    | {"num_bits": 4, "dynamic": "local", "strategy": "tensor_group", "group_size": 16}
    | {"scale_dtype": ct_config.SCALE_TYPES["nvfp4"]},
}


def source_settings(source: Checkpoint) -> Mapping[str, Any]:
    """The config of the tool that calibrated the scales, which cuquant's layout carries along."""
    found = dict(next((value for _, value in configs.nested(source.config)), {}))
    if source.settings.method == native.LAYOUT:
        return found.get(native.ACTIVATIONS) or {}
    found = found.get("quantization_config", found)  # compressed-tensors' first versions nest it
    kept = {key: found[key] for key in ("config_groups", KV_CACHE) if found.get(key)}
    return {"quant_method": source.settings.method, **kept} if source.settings.method else {}


def run_time_scales(source: Checkpoint) -> set[str]:
    """The tensors that belong to quantizing activations or the KV cache, and not to the model."""
    has_tool = bool(source_settings(source))
    found = set()
    for name, entry in source.entries.items():
        if entry.layout:
            continue
        if scale := unknown.ACTIVATION_SCALE.fullmatch(name):
            # Gemma 3n's `correct_output_scale` has no layer, and is a parameter of the model.
            layer = _weight_of(scale["owner"], source)
            if (layer and (layer.layout or has_tool)) or (has_tool and ".experts." in name):
                found.add(name)
        elif has_tool and unknown.CACHE_SCALE.fullmatch(name):
            found.add(name)
    return found


def _weight_of(owner: str, source: Checkpoint) -> Entry | None:
    """A stack of experts is named without `.weight`."""
    return source.entries.get(f"{owner}.weight") or source.entries.get(owner)


class Activations:
    """`scales` are the source's `run_time_scales`. `unplaced` are those that the layout lacks."""

    def __init__(self, source: Checkpoint, scales: Collection[str]) -> None:
        settings = source_settings(source)
        self._is_translated = settings.get("quant_method") != COMPRESSED_TENSORS
        groups = {} if self._is_translated else settings.get("config_groups", {})
        self._groups = [_as_group(name, group) for name, group in groups.items()]
        self._input_scales: dict[str, Entry] = {}  # by weight
        self._kv_scales: dict[str, re.Match[str]] = {}
        self.unplaced: set[str] = set()
        has_kv_bias = any(name.endswith("_bias") for name in scales)  # which the layout lacks
        for name in scales if self._is_translated else ():
            entry = source.entries[name]
            is_one_number = np.prod(entry.shape) == 1
            scale = INPUT_SCALE.fullmatch(name)
            weight = scale and _weight_of(scale["owner"], source)
            if is_one_number and weight and weight.layout:
                self._input_scales[weight.name] = entry
            elif is_one_number and not has_kv_bias and (kv := KV_SCALE.fullmatch(name)):
                self._kv_scales[name] = kv
            else:
                self.unplaced.add(name)
        self._moved = {entry.name for entry in self._input_scales.values()}
        translated = STATIC_FP8 if self._kv_scales else None
        self.kv_cache = translated if self._is_translated else settings.get(KV_CACHE)

    def settings_for(self, weight: str, scheme: Scheme) -> dict[str, Any]:
        """What the weight's config group says of activations. Empty if the source says nothing."""
        if weight in self._input_scales:
            if scheme.format not in STATIC_INPUTS:
                raise ValueError(f"it has no static input scale beside {scheme.format}")
            return {SIDES[0]: STATIC_INPUTS[scheme.format]}
        choices = [
            {side: group.get(side) for side in SIDES}
            for group in _groups_for(weight.removesuffix(".weight"), scheme, self._groups)
        ]
        if any(choice != choices[0] for choice in choices):
            raise ValueError("the source's config quantizes its inputs in several ways")
        return choices[0] if choices else {}

    def parts_for(self, weight: str, scheme: Scheme) -> dict[str, np.ndarray]:
        """The tensors that join the weight's in its module."""
        if weight not in self._input_scales:
            return {}
        scale = _as_vector(self._input_scales[weight].load())
        if scheme.format != "nvfp4":
            return {"input_scale": scale}
        if not scale > 0:
            raise ValueError(f"its input scale, {scale[0]}, has no reciprocal")
        return {"input_global_scale": 1 / scale}

    def renamed(self, name: str, tensor: np.ndarray) -> dict[str, np.ndarray]:
        """A plain tensor of the source as the layout has it. Most stay as they are."""
        if name in self._moved:
            return {}
        if kv := self._kv_scales.get(name):
            return {f"{kv['attention']}.{side}_scale": _as_vector(tensor) for side in kv["sides"]}
        return {name: tensor}


def _as_vector(scale: Any) -> np.ndarray:
    return scale.astype(FLOAT32).reshape(1)


def _as_group(name: str, group: Any) -> Mapping[str, Any]:
    if isinstance(group, list):  # the name of a preset, with its targets
        if "A16" not in name.upper():
            raise ValueError(f"the config gives only the name of {name}, not its activations")
        return {"targets": group}
    return group


def _groups_for(
    module: str, scheme: Scheme, groups: list[Mapping[str, Any]]
) -> list[Mapping[str, Any]]:
    """Those that name the module, or else its class, or else any with weights of its width."""
    bits = FORMATS[scheme.format].element.bits
    fitting = [each for each in groups if (each.get("weights") or {}).get("num_bits", bits) == bits]

    def names(target: str) -> bool:
        return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module

    named = [each for each in fitting if any(map(names, each.get("targets") or ()))]
    by_class = [each for each in fitting if "Linear" in (each.get("targets") or ())]
    return named or by_class or fitting
