"""Writes a model in cuquant's own layout."""

from collections.abc import Collection, Mapping
from typing import Any

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert import activations
from cuquant.checkpoints.convert.readers.audience import NOT_FOR, OPENS_IN
from cuquant.checkpoints.convert.writers.experts import Stacker
from cuquant.checkpoints.convert.writers.writer import Planned
from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.checkpoints.layouts import gpt_oss
from cuquant.checkpoints.layouts.native import ACTIVATIONS, LAYOUT
from cuquant.checkpoints.model.naming import Role
from cuquant.quantized.array import QuantizedArray


class Writer:
    """Keeps each weight whole, for `flatten`. gpt-oss's experts keep that model's own layout."""

    def __init__(self, source: Checkpoint, reader: str | None) -> None:
        if reader:
            raise ValueError(f"--reader {reader} needs --layout compressed-tensors")
        self._source, self._orientation = source, source.orientation
        self._experts = source.orientation.gpt_oss_experts
        self._formats: set[str] = set()
        self._in_gpt_oss_layout: set[str] = set()
        self._partly_packed: set[str] = set()  # modules of gpt-oss's experts
        self._activations: Mapping[str, Any] = {}
        self.metadata = gpt_oss.MARK if self._experts else {}

    def keep_activations(self, scales: Collection[str]) -> set[str]:
        settings = activations.source_settings(self._source)
        if scales or "config_groups" in settings:
            self._activations = settings
        return set()

    def plain_role(self, name: str) -> Role | None:
        return None

    def pieces(self, entry: Entry, is_quantized: bool) -> list[Entry]:
        return [entry]

    def plan(self, pieces: Mapping[str, Planned]) -> None:
        packed = {name for name, piece in pieces.items() if piece.scheme}
        self._stacker = Stacker(self._orientation.model_type, pieces.keys() - packed, packed)
        # In gpt-oss's layout, transformers would fill the other stack with random numbers.
        self._partly_packed = {_module(name) for name in self._experts - packed}

    def store(self, entry: Entry, tensor: Tensor) -> Mapping[str, Tensor]:
        if not isinstance(tensor, QuantizedArray):
            return self._stacker.add(entry.name, tensor)
        is_expert = entry.name in self._experts
        q: Any = self._orientation.out_in(entry.name, tensor) if is_expert else tensor
        is_whole = _module(entry.name) not in self._partly_packed
        if is_whole and (parts := gpt_oss.packed_parts(entry, q, is_expert)):
            self._in_gpt_oss_layout.add(entry.name)
            return parts
        self._formats.add(q.format)
        return {entry.name: q}

    def quantization_config(self) -> dict[str, Any] | None:
        if self._formats:
            kept = {ACTIVATIONS: self._activations} if self._activations else {}
            return {"quant_method": LAYOUT, "formats": sorted(self._formats), **kept}
        if self._in_gpt_oss_layout:
            return gpt_oss.quantization_config(self._experts - self._in_gpt_oss_layout)
        return None

    def readers(self) -> list[tuple[str, str]]:
        if self._formats:
            others = "transformers and vLLM, which need --layout compressed-tensors"
            return [(NOT_FOR, others), (OPENS_IN, "cuquant")]
        if self._in_gpt_oss_layout:
            return [(OPENS_IN, "cuquant, and readers of gpt-oss's layout, such as transformers")]
        return [(OPENS_IN, "any reader of safetensors")]


def _module(name: str) -> str:
    return name.rpartition(".")[0]
