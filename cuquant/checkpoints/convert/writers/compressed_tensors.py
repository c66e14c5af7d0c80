"""Writes a model in the compressed-tensors layout, for transformers and vLLM."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert.activations import KV_CACHE, SIDES, Activations
from cuquant.checkpoints.convert.readers import audience, vllm
from cuquant.checkpoints.convert.readers.contents import Contents
from cuquant.checkpoints.convert.writers import patterns
from cuquant.checkpoints.convert.writers.experts import Splitter
from cuquant.checkpoints.convert.writers.writer import Planned
from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.checkpoints.layouts.compressed_tensors import config, tensors
from cuquant.checkpoints.model import naming
from cuquant.checkpoints.model.selection import Selection
from cuquant.core.arrays import Shape
from cuquant.core.checks import blame
from cuquant.core.formats import FORMATS, RUN_LENGTHS, Scheme
from cuquant.quantized.array import QuantizedArray

LAYOUT = tensors.LAYOUT
# Both readers build many vision and audio towers, and their projectors, as if nothing were packed.
TOWER = re.compile(
    r"(?:^|[._])(?P<word>vision|visual|image|audio|multi_modal|connector|projector|mlp1|vqmodel)[._]"
)
# vLLM builds these layers without quantization.
ALWAYS_PLAIN = re.compile(
    r"\b(?P<word>indexer(?=\.(?:wk|weights_proj)\.)|compressor(?=\.(?:wkv|wgate)\.)|eh_proj"
    r"|input_mix_weight|block_inject_weight)"
)


class Writer:
    def __init__(self, source: Checkpoint, reader: str | None) -> None:
        self._source, self._orientation = source, source.orientation
        self._audience, self._selection = audience.Audience(reader), Selection(source.entries)
        self._splitter = Splitter(source.orientation)
        self._activations: Activations | None = None
        self._origins: dict[str, str] = {}  # the source's name for each piece
        self._widths: dict[Scheme, set[int]] = defaultdict(set)
        classes = source.config.get("architectures")
        model_class = str(classes[0]) if classes and isinstance(classes, list) else None
        self._contents = Contents(source.orientation.model_type, model_class)
        is_generative = bool(re.search("Generation$|CausalLM$", model_class or ""))
        self._has_towers = is_generative and bool(
            {"vision_config", "audio_config"} & {*source.config}
        )
        self.metadata: dict[str, str] = {}

    def keep_activations(self, scales: Collection[str]) -> set[str]:
        self._activations = Activations(self._source, scales)
        return self._activations.unplaced

    def plain_role(self, name: str) -> naming.Role | None:
        if self._has_towers and (tower := TOWER.search(name)):
            return naming.Role("vision or audio tower", tower["word"])
        if layer := ALWAYS_PLAIN.search(name):
            return naming.Role("plain in vLLM", layer["word"])
        leaf = name.rpartition(".")[2]
        if leaf.endswith("_weight") and "experts" not in name:
            return naming.Role("not a linear layer", leaf.lower())
        # The layout refuses whatever is named like an embedding, even a linear layer with a bias.
        is_misnamed = naming.is_embedding(name) and not naming.role(name, self._source)
        return naming.role(name) if is_misnamed else None

    def pieces(self, entry: Entry, is_quantized: bool) -> list[Entry]:
        pieces = self._splitter.pieces(entry, is_quantized)
        self._origins |= {piece.name: entry.name for piece in pieces}
        return pieces

    def plan(self, pieces: Mapping[str, Planned]) -> None:
        for name, (shape, scheme) in pieces.items():
            if scheme:  # whether the rows of nvfp4 share a tensor_scale shows only in the values
                self._add_packed(name, shape, scheme._replace(row_scaled=False))
            else:
                self._add_plain(name, shape)
        self._audience.check(self._contents)

    def store(self, entry: Entry, tensor: Tensor) -> Mapping[str, Tensor]:
        name, module = entry.name, entry.name.removesuffix(".weight")
        if not isinstance(tensor, QuantizedArray):
            self._add_plain(name, tensor.shape)
            return self._activations.renamed(name, tensor) if self._activations else {name: tensor}
        q = _with_one_global_scale(tensor)
        self._add_packed(name, q.shape, q.scheme)
        with blame(f"{LAYOUT} cannot hold {name}"):
            if q.groups is not None:
                raise ValueError("it has no groups of rows")
            storage = self._describe(module)["format"]
            parts = {name + suffix: part for suffix, part in tensors.encode(q, storage).items()}
            if self._activations:
                scales = self._activations.parts_for(self._origins[name], q.scheme)
                parts |= {f"{module}.{leaf}": scale for leaf, scale in scales.items()}
        if q.tensor_scale is not None:
            self._contents.global_scales[module] = float(q.tensor_scale)
            self._audience.refuse(vllm.NAME, vllm.about_global_scale(module, self._contents))
        return parts

    def quantization_config(self) -> dict[str, Any] | None:
        contents = self._contents
        if not contents.packed:
            return None
        self._audience.check(contents)  # the plan took a few packed weights to stand for all
        members = defaultdict(list)
        # transformers gives the experts the first group that mentions "experts", shared ones too.
        for module in sorted(contents.packed, key=lambda name: not naming.EXPERT.fullmatch(name)):
            members[json.dumps(self._describe(module))].append(module)
        groups = []
        for group, modules in members.items():
            others = contents.plain | (contents.packed.keys() - modules)
            targets = patterns.matching(modules, others) if len(members) > 1 else ["Linear"]
            groups.append({"targets": targets, **json.loads(group)})
        formats = {group["format"] for group in groups}
        kv_cache = self._activations and self._activations.kv_cache
        return {
            "quant_method": LAYOUT,
            "format": formats.pop() if len(formats) == 1 else config.MIXED,
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": patterns.ignored(contents.plain, contents.packed),
            **({KV_CACHE: kv_cache} if kv_cache else {}),
        }

    def readers(self) -> list[tuple[str, str]]:
        if not self._contents.packed:
            return [(audience.OPENS_IN, "any reader of safetensors")]
        return audience.summary(self._contents)

    def _describe(self, module: str) -> dict[str, Any]:
        """The config group of a packed module, but for its targets."""
        scheme = self._contents.packed[module]
        group = config.describe(scheme, self._widths[scheme])
        if self._activations:
            group |= self._activations.settings_for(self._origins[f"{module}.weight"], scheme)
        if scheme.format == "int8" and group[SIDES[0]]:
            group["format"] = config.INT8_CODES
        return group

    def _is_packed_by_default(self, name: str, shape: Shape) -> bool:
        return not (self._selection.reason_to_leave(name, shape) or self.plain_role(name))

    def _add_plain(self, name: str, shape: Shape) -> None:
        module = name.removesuffix(".weight")
        if stack := naming.EXPERT_STACK.fullmatch(name):
            self._contents.plain.add(stack["module"])
        elif name != module and len(shape) == 2:
            self._contents.plain.add(module)
            if not naming.EXPERT.fullmatch(module) and self._is_packed_by_default(name, shape):
                self._contents.excluded.add(module)

    def _add_packed(self, name: str, shape: Shape, scheme: Scheme) -> None:
        module = name.removesuffix(".weight")
        with blame(f"{LAYOUT} cannot hold {name}"):
            is_linear = len(shape) == 2 and name != module
            if not is_linear or naming.is_embedding(name) or self._orientation.unpacks_in_out(name):
                raise ValueError("it holds only linear layers, [out, in]; exclude this one")
            config.check_scheme(scheme)
            _check_group_size(scheme, shape[1])
            self._contents.packed[module] = scheme
            self._widths[scheme].add(shape[1])
            self._describe(module)
        if not self._is_packed_by_default(name, shape):
            self._contents.included.add(module)


def _check_group_size(scheme: Scheme, width: int) -> None:
    if isinstance(scheme.block, int) and width % scheme.block:
        blocks = FORMATS[scheme.format].blocks
        fitting = [n for n in RUN_LENGTHS if n < scheme.block and not width % n and n in blocks]
        advice = f"a block of {fitting[-1]} does" if fitting else "exclude it"
        raise ValueError(f"a block of {scheme.block} does not divide its rows of {width}; {advice}")


def _with_one_global_scale(q: QuantizedArray) -> QuantizedArray:
    """A piece of a stack of nvfp4 experts has its tensor_scale repeated for each row."""
    if not q.scheme.row_scaled or len(scales := np.unique(np.asarray(q.tensor_scale))) != 1:
        return q
    parts = q.data, q.scales, scales.reshape(()), q.groups, q.zero_points
    return q.from_parts(parts, q.scheme._replace(row_scaled=False), (q.shape, q.dtype))
