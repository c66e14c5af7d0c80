"""All that the choice of a kernel depends on: a product's shape, and its kind of weight."""

from typing import NamedTuple

from cuquant.core.arrays import BFLOAT16, DType, ceil_div
from cuquant.core.formats import Element


class WeightKind(NamedTuple):
    element: Element
    span: int | None  # values of a row for which a kernel fetches a scale; None if it fetches none
    scale_bytes: int = 1
    has_zero_points: bool = False

    @property
    def bytes_per_value(self) -> float:
        scales = (self.scale_bytes + self.has_zero_points) / self.span if self.span else 0
        return self.element.bits / 8 + scales


class Problem(NamedTuple):
    """Outputs run along a row of y, and depth along a row of x."""

    weight: WeightKind
    tokens: int  # with experts, pairs of a token and a slot
    outputs: int
    depth: int
    transpose: bool = False
    experts: int | None = None
    dtype: DType = BFLOAT16

    def token_tiles(self, width: int) -> int:
        """With experts, a guess: routing is known only on the device."""
        tiles = ceil_div(self.tokens, width)
        return tiles if self.experts is None else min(self.tokens, max(self.experts, tiles))
