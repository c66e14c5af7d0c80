"""An expert layer with low-rank updates to its packed weights, which are never expanded.

Every expert's factors go through one dense GEMM, and a mask keeps each slot's own. That is more
arithmetic than a grouped GEMM, by the count of experts. But it needs no sort and no count on the
host, and it takes any rank, dtype and device.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from cuquant.core.arrays import FLOAT32
from cuquant.ops.activations import forward as activations
from cuquant.ops.gemm.moe import moe_linear
from cuquant.quantized.array import QuantizedArray


class Update(NamedTuple):
    """Adds ``scale * second[:, e] @ first[e]`` to the matrix of each expert ``e``."""

    first: torch.Tensor  # [E, rank, in]
    second: torch.Tensor  # [out, E, rank]
    scale: float

    def matrices(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """``[E * rank, in]`` and ``[out, E * rank]``."""
        dense = {"dtype": dtype, "memory_format": torch.contiguous_format}
        return self.first.to(**dense).flatten(0, 1), self.second.to(**dense).flatten(1)


class Stack(NamedTuple):
    """One of the two GEMMs of the experts."""

    weight: QuantizedArray
    bias: torch.Tensor | None
    updates: Sequence[Update]


def updated_moe(
    x: torch.Tensor,
    indices: torch.Tensor,
    routing_weights: torch.Tensor,
    gate_up: Stack,
    down: Stack,
    *,
    activation: str = "swiglu",
    interleave: int = 0,
    activation_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> torch.Tensor:
    """Rounds where `moe` does, so updates of zero leave its result. `options` are for the GEMMs."""
    if routing_weights.shape != indices.shape:
        raise ValueError(
            f"Experts: routing_weights must be {list(indices.shape)}, as indices is, "
            f"not {list(routing_weights.shape)}"
        )
    both_sides = moe_linear(x, indices, gate_up.weight, gate_up.bias, **options)
    experts = torch.arange(len(down.weight), device=x.device)
    chosen = (indices.long()[..., None] == experts)[..., None]  # [T, topk, E, 1]
    for update in gate_up.updates:
        first, second = update.matrices(x.dtype)
        by_expert = linear(x, first).unflatten(-1, update.first.shape[:2])
        by_slot = torch.where(chosen, by_expert[:, None], 0).flatten(2).flatten(0, 1)
        both_sides = both_sides.flatten(0, 1).addmm(by_slot, second.T, alpha=update.scale)
        both_sides = both_sides.unflatten(0, indices.shape)

    gated = getattr(activations, activation)
    hidden = gated(both_sides, interleave=interleave, **(activation_options or {}))
    slots = moe_linear(hidden, indices, down.weight, down.bias, dtype=FLOAT32, **options)
    shares = torch.where(chosen, routing_weights[..., None, None], 0)  # a slot with no expert: 0
    y = (slots * shares.sum(2)).sum(1)
    for update in down.updates:
        first, second = update.matrices(x.dtype)
        by_slot = linear(hidden, first).unflatten(-1, update.first.shape[:2])
        by_expert = (by_slot * shares.to(x.dtype)).sum(1, dtype=x.dtype)
        y = y.add(linear(by_expert.flatten(1), second), alpha=update.scale)
    return y.to(x.dtype)
