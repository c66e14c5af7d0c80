"""Products with quantized weights on the host: in float64, a tile at a time, rounded once.

float64 holds every weight exactly, even those that an MX scale takes past float32's range.
"""

from collections.abc import Iterator
from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuquant.core.arrays import FLOAT64, UINT8
from cuquant.core.formats import FORMATS, INT4_ZERO, Element, Scheme
from cuquant.core.options import Product
from cuquant.reference import elements, scales
from cuquant.reference.slabs import LazyResults

# A tile of weights is 2 MiB in float64, so it is still cached when BLAS reads it.
TILE_ROWS, TILE_COLUMNS = 256, 1024
TILE_TOKENS = 1024  # enough that decoding a tile costs far less than multiplying by it

Rows: TypeAlias = tuple[Any, ...]  # an index array for each axis but the last


def spans(length: int, step: int) -> Iterator[slice]:
    for start in range(0, length, step):
        yield slice(start, min(start + step, length))


@cache
def _elements_of_each_byte(element: Element) -> np.ndarray:
    """``[256, 1]``, or ``[256, 2]`` for 4-bit elements."""
    every_byte = np.arange(256, dtype=UINT8)[:, None]
    codes = elements.unpack(element, every_byte, 8 // element.bits)
    return elements.decode(element, codes).astype(FLOAT64)


class Weight(NamedTuple):
    """A matrix ``[N, K]``, or experts ``[E, N, K]``, quantized along the last axis."""

    scheme: Scheme
    data: np.ndarray
    scales: np.ndarray
    tensor_scale: np.ndarray | None
    zero_points: np.ndarray | None

    @property
    def shape(self) -> tuple[int, ...]:
        per_byte = 8 // FORMATS[self.scheme.format].element.bits
        return (*self.data.shape[:-1], self.data.shape[-1] * per_byte)

    def expert(self, number: int) -> "Weight":
        """One of the experts, which share any part that is 0-d."""
        own = [part[number] if part is not None and part.ndim else part for part in self[1:]]
        return Weight._make([self.scheme, *own])

    def tile(self, rows: slice, columns: slice) -> np.ndarray:
        """The values of part of a matrix."""
        format, block = FORMATS[self.scheme.format], self.scheme.block
        table = _elements_of_each_byte(format.element)
        per_byte = table.shape[1]
        codes = self.data[rows, columns.start // per_byte : columns.stop // per_byte]
        values = table.take(codes.view(UINT8), axis=0, mode="wrap")  # which checks no bounds

        # A run is the longest piece of a row that lies within both the tile and a block.
        if isinstance(block, str):
            block = (self.shape[0] if block == "tensor" else 1, self.shape[1])
        block_rows, block_columns = block if isinstance(block, tuple) else (1, block)
        run = gcd(block_columns, columns.start, columns.stop)
        runs = values.reshape(len(codes), -1, run)
        block_of_each_run = np.ix_(
            np.arange(rows.start, rows.stop) // block_rows,
            np.arange(columns.start, columns.stop, run) // block_columns,
        )

        if self.zero_points is not None:
            zeros = self.zero_points[block_of_each_run].astype(FLOAT64)
            runs -= zeros[..., None] - INT4_ZERO  # the elements are already less the usual zero
        stored = np.atleast_2d(self.scales)[block_of_each_run]
        factors = scales.decode(format, stored).astype(FLOAT64)
        if self.tensor_scale is not None:
            factors *= self.tensor_scale[rows] if self.scheme.row_scaled else self.tensor_scale
        runs *= factors[..., None]
        return runs.reshape(len(codes), -1)


def multiply(
    x: np.ndarray,
    sources: Rows,
    weight: Weight,
    bias: np.ndarray | None,
    transpose: bool,
    y: np.ndarray,
    targets: Rows,
) -> None:
    """Store the products of at most TILE_TOKENS rows of `x` with a matrix, as rows of `y`."""
    sides = (TILE_ROWS, TILE_COLUMNS)
    output_step, input_step = reversed(sides) if transpose else sides
    for outputs in spans(y.shape[-1], output_step):
        sums = np.zeros((len(targets[0]), outputs.stop - outputs.start))
        for inputs in spans(x.shape[-1], input_step):
            tile = weight.tile(inputs, outputs) if transpose else weight.tile(outputs, inputs).T
            sums += x[(*sources, inputs)].astype(FLOAT64) @ tile
        if bias is not None:
            sums += bias[outputs].astype(FLOAT64)
        y[(*targets, outputs)] = elements.round_once(sums, y.dtype)


def linear(options: Product, x: np.ndarray, *operands: Any) -> tuple[LazyResults]:
    *parts, bias = operands
    weight, x = Weight(options.weight, *parts), np.atleast_2d(x)

    def write(y: np.ndarray) -> None:
        for tokens in spans(prod(x.shape[:-1]), TILE_TOKENS):
            rows = np.unravel_index(np.arange(tokens.start, tokens.stop), x.shape[:-1])
            multiply(x, rows, weight, bias, options.transpose, np.atleast_2d(y), rows)

    return (LazyResults(1, write),)
