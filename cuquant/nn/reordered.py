"""A linear layer for an act-order weight, which is packed with its columns in another order."""

from typing import Any, NamedTuple

import torch

from cuquant.checkpoints.layouts import native
from cuquant.core.arrays import DType, Shape
from cuquant.core.compiling import is_compiling
from cuquant.nn.decoded import DecodedWeight, decode
from cuquant.nn.modules import Linear
from cuquant.quantized.array import QuantizedArray


class ReorderedLinear(Linear):
    """Column j of `quantized` multiplies input ``columns[j]``. `weight` has the model's order."""

    def __init__(
        self, weight: QuantizedArray, bias: Any, *, columns: torch.Tensor, **options: Any
    ) -> None:
        super().__init__(weight, bias, **options)
        self.columns = torch.nn.Parameter(columns, requires_grad=False)

    def part_names(self, prefix: str) -> dict[str, str]:
        return super().part_names(prefix) | {native.COLUMNS: "columns"}

    @property
    def weight(self) -> torch.Tensor:
        values: Any = _InModelOrder(self.quantized, self.columns)
        return (decode if is_compiling() else DecodedWeight)(values, self.value_dtype)

    def reorder(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(-1, self.columns)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[-1] != self.in_features:  # gathering would hide a wider input
            raise ValueError(f"the layer takes {self.in_features} inputs, not {input.shape[-1]}")
        return super().forward(self.reorder(input))


class _InModelOrder(NamedTuple):
    """As much of a `QuantizedArray` as decoding needs."""

    weight: QuantizedArray
    columns: torch.Tensor

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    @property
    def device(self) -> torch.device:
        return self.columns.device

    def astype(self, dtype: DType) -> torch.Tensor:
        return self.weight.astype(dtype).index_select(-1, self.columns.argsort())
