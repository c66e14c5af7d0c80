"""Tells which weights a model keeps as [in, out], where a linear layer keeps [out, in].

Scales must run along K, the axis that a matmul reduces, so quantizing needs to know.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.checkpoints.layouts import act_order, gpt_oss, native, scaled
from cuquant.checkpoints.model.naming import EXPERT_STACK, LLAMA_4
from cuquant.quantized.array import QuantizedArray

# Models that copied GPT-2's names often use them for ordinary linear layers.
CONV1D = re.compile(r"(?P<block>(?:.*\.)?)\w+\.(?:c_attn|q_attn|c_proj|c_fc)\.weight")
BARE_MATRIX = re.compile(r".*\.(?:kernel|mm_input_projection_weight)")  # Flax's, and Gemma 3's
IN_OUT_BY_MODEL_TYPE = {
    **dict.fromkeys(["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"], CONV1D),
    **dict.fromkeys(LLAMA_4, EXPERT_STACK),
    "aria": re.compile(r".*\bexperts\.fc[12]\.weight"),
}
# Their files have stacks of experts as [E, in, out], which transformers turns as it loads them.
TURNS_STACKS = ("qwen3_vl_moe",)


class Orientation:
    def __init__(
        self,
        entries: Mapping[str, Entry],
        config: Mapping[str, Any],
        metadata: Iterable[Mapping[str, str]],
    ) -> None:
        self._entries = entries
        self.model_type = str(config.get("model_type"))
        stacks = {name for name in entries if EXPERT_STACK.fullmatch(name)}
        is_gpt_oss = (
            self.model_type == "gpt_oss"
            or any(gpt_oss.MARK.items() <= each.items() for each in metadata)
            or any(entries[name].layout == gpt_oss.LAYOUT for name in stacks)
            or any(f"{name}_bias" in entries for name in stacks)
        )
        self.gpt_oss_experts = stacks if is_gpt_oss else set()

    def unpacks_in_out(self, name: str) -> bool:
        """Whether the model wants the weight as [in, out] when it is not quantized."""
        rank = len(self._entries[name].shape) if name in self._entries else 0
        if rank < 2:
            return False
        if name in self.gpt_oss_experts:
            return rank > 2
        if rank == 2 and BARE_MATRIX.fullmatch(name):
            return True
        known = IN_OUT_BY_MODEL_TYPE.get(self.model_type)
        if known and known.fullmatch(name):
            return True
        if layer := CONV1D.fullmatch(name):  # these two have more outputs than inputs
            widening = [layer["block"] + each for each in ("attn.c_attn.weight", "mlp.c_fc.weight")]
            return any(len(shape) == 2 and shape[0] < shape[1] for shape in self._shapes(widening))
        if stack := EXPERT_STACK.fullmatch(name):
            match self._shapes([f"{stack['module']}.{each}_proj" for each in ("gate_up", "down")]):
                case [(_, width, both_halves), (_, hidden, outputs)]:
                    return (width, both_halves) == (outputs, 2 * hidden)
        return False

    def turned_stacks(self) -> dict[str, bool]:
        """The packed stacks that transformers would turn by shape, and if each is [E, in, out]."""
        return {
            name: self.unpacks_in_out(name)
            for name, entry in self._entries.items()
            if self.model_type in TURNS_STACKS and EXPERT_STACK.fullmatch(name)
            if entry.layout and self._keeps_its_shape(entry)
        }

    def _shapes(self, names: list[str]) -> list[tuple[int, ...]]:
        entries = [self._entries[name] for name in names if name in self._entries]
        return [entry.shape for entry in entries if self._keeps_its_shape(entry)]

    def _keeps_its_shape(self, entry: Entry) -> bool:
        """Other tools turn a matrix into a linear layer before they quantize it."""
        if entry.layout == native.LAYOUT:
            return entry.name not in self.gpt_oss_experts
        return entry.layout is None or (entry.layout == scaled.LAYOUT and len(entry.shape) == 3)

    def as_in_model(self, entry: Entry) -> Entry:
        """`entry`, reading as the shape that the model has the weight in."""
        if not self.unpacks_in_out(entry.name):
            return entry
        if entry.layout == native.LAYOUT and next(iter(entry.parts)).endswith(".codes"):
            # A cuquant.nn.Linear put in by hand does not know that it stands for [in, out].
            return act_order.viewed(entry, _as_in_out)
        if self._keeps_its_shape(entry):
            return entry
        return act_order.viewed(entry, lambda weight: weight.mT)

    def out_in(self, name: str, tensor: Tensor) -> Tensor:
        """A weight that has the model's shape as [out, in], with blocks along its last axis."""
        if not self.unpacks_in_out(name):
            return tensor
        if (turned := transposed(tensor)) is None:
            raise ValueError(f"{name} is packed transposed, and cannot be left as it is")
        return turned


def _as_in_out(q: Any) -> QuantizedArray:
    return q.mT if q.axis == -1 else q


def transposed(tensor: Tensor) -> Tensor | None:
    """A weight that is [in, out] as [out, in], with any blocks along its last axis.

    None if it is quantized, and its blocks run along its outputs.
    """
    if isinstance(tensor, np.ndarray) or tensor.axis == tensor.ndim - 2:
        return tensor.mT
    if tensor.data.shape != tensor.shape or tensor.groups is not None:
        return None
    block, scales = tensor.block, tensor.scales
    if isinstance(block, tuple) and tensor.format in scaled.BYTE_FORMATS.values():
        block, scales = (block[1], block[0]), np.ascontiguousarray(scales.mT)
    elif block != "tensor":
        return None
    codes = np.ascontiguousarray(tensor.data.mT)
    return QuantizedArray(codes, scales, tensor.format, dtype=tensor.dtype, block=block)
