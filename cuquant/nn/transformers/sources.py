"""Reads one weight of a model from a checkpoint's entries, packed or as values, on to a device.

On the meta device a read gives the weight's layout, and copies no codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cuquant.checkpoints.files.stored import Entry
from cuquant.checkpoints.layouts import act_order, native
from cuquant.checkpoints.model.orientation import transposed
from cuquant.core.arrays import VALUE_DTYPES, Shape
from cuquant.interop.torch.arrays import TENSORS, numpy_dtype
from cuquant.nn.packed import as_tensor
from cuquant.nn.packing import Quantize, sharing_global_scale
from cuquant.ops.joining import concatenate, stack
from cuquant.ops.quantization import quantize
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.quantizer import Quantizer

META = torch.device("meta")


class CannotPack(Exception):
    """Why a weight that can be read cannot be multiplied packed."""


class Packed(NamedTuple):
    weight: QuantizedArray  # [..., out, in]
    columns: torch.Tensor | None = None  # if it is in act-order, the input that each multiplies

    def in_order(self) -> QuantizedArray:
        if self.columns is not None:
            raise CannotPack("in act-order, which only a linear layer takes")
        return self.weight

    def part(self, name: str) -> Any:
        return self.columns if name == native.COLUMNS else getattr(self.weight, name)


@dataclass(frozen=True)
class Whole:
    """One entry, which reads in the shape that the model has the weight in."""

    entry: Entry
    is_in_out: bool = False

    @property
    def is_packed(self) -> bool:
        return self.entry.layout is not None

    def values(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """`dtype` and `device` are for decoding. A plain tensor comes as it is, on the host."""
        tensor = self.entry.load()
        if isinstance(tensor, np.ndarray):
            return as_tensor(tensor)
        return tensor.map(partial(TENSORS.copy_of, device=device)).astype(numpy_dtype(dtype))

    def packed(
        self, quantizer: Quantizer | None, device: torch.device, fused: Quantize | None = None
    ) -> Packed:
        """Scales for the whole weight may be left on the host.

        `fused` stands in for `quantizer`, for a weight that shares a global scale with others.
        """
        if device == META and self.entry.sample_row:
            return Packed(_outline(self.entry.sample_row(), self.entry.shape))
        tensor, columns = act_order.load_sorted(self.entry)
        if isinstance(tensor, np.ndarray):
            if quantizer is None or tensor.dtype not in VALUE_DTYPES:
                layout = self.entry.layout
                raise CannotPack(f"no format holds {layout}" if layout else "only partly packed")
            values = TENSORS.copy_of(tensor, device)
            values = values.mT if self.is_in_out else values
            return Packed(fused(values) if fused else quantize(values, quantizer))
        q = transposed(tensor) if self.is_in_out else tensor
        if not isinstance(q, QuantizedArray) or q.axis != -1 or q.groups is not None:
            raise CannotPack("not quantized along its inputs alone")
        q = q.map(lambda part: TENSORS.copy_of(part, device) if part.ndim else as_tensor(part))
        return Packed(q, None if columns is None else TENSORS.copy_of(columns, device))


@dataclass(frozen=True)
class ByExpert:
    """A stack that is stored as linear layers: for each expert, its gate and up, or its down."""

    experts: Sequence[Sequence[Whole]]
    is_in_out: bool

    @property
    def is_packed(self) -> bool:
        return any(piece.is_packed for pieces in self.experts for piece in pieces)

    def values(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        matrices = [
            torch.cat([piece.values(dtype, device).to(device, dtype) for piece in pieces])
            for pieces in self.experts
        ]
        return torch.stack([matrix.T if self.is_in_out else matrix for matrix in matrices])

    def packed(self, quantizer: Quantizer | None, device: torch.device) -> Packed:
        experts = []
        for pieces in self.experts:
            fused = fused_quantizer(quantizer, pieces, device) if len(pieces) > 1 else None
            experts.append([piece.packed(quantizer, device, fused).in_order() for piece in pieces])
        kinds = {(q.format, q.dtype) for pieces in experts for q in pieces}
        if len(kinds) > 1:
            raise CannotPack("experts in several formats")
        return Packed(stack([concatenate(experts.pop(0)) for _ in self.experts]))


def fused_quantizer(
    quantizer: Quantizer | None, sources: Sequence[Whole], device: torch.device
) -> Quantize | None:
    """For those of `sources` that are stored as values, so that they share a global scale."""
    if quantizer is None or device == META:
        return None
    plain = (each.entry for each in sources if each.entry.first.dtype in VALUE_DTYPES)
    return sharing_global_scale(
        quantizer, (TENSORS.copy_of(np.asarray(each.load()), device) for each in plain)
    )


def _outline(row: QuantizedArray, shape: Shape) -> QuantizedArray:
    parts = [p if p is None else TENSORS.copy_of(p, META).repeat(*shape[:-1], 1) for p in row.parts]
    return QuantizedArray.from_parts(parts, row.scheme, (shape, row.dtype))
