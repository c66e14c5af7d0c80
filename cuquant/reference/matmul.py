"""Products with quantized weights on the host: in float64, a tile at a time, rounded once.

float64 holds every weight exactly, even those that an MX scale takes past float32's range.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64, UINT8, DType, Shape
from cuquant.core.formats import FORMATS, INT4_ZERO, Element, Scheme
from cuquant.core.options import Decoding, Product, Recipe
from cuquant.reference import elements, quantization, scales
from cuquant.reference.slabs import Box, LazyResults, remembering_last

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


def _cut(part: np.ndarray | None, key: Any) -> Any:
    """A part that is 0-d belongs to every row."""
    return part[key] if part is not None and part.ndim else part


class Packed(NamedTuple):
    """A matrix or a stack of them, such as experts, quantized along the last axis."""

    scheme: Scheme
    data: np.ndarray
    scales: np.ndarray
    tensor_scale: np.ndarray | None
    zero_points: np.ndarray | None

    @property
    def shape(self) -> tuple[int, ...]:
        per_byte = 8 // FORMATS[self.scheme.format].element.bits
        return (*self.data.shape[:-1], self.data.shape[-1] * per_byte)

    def expert(self, number: int) -> "Packed":
        return Packed(self.scheme, *[_cut(part, number) for part in self[1:]])

    def tile(self, rows: slice, columns: slice) -> np.ndarray:
        """The values of part of a matrix."""
        return self.values((np.arange(rows.start, rows.stop),), columns)

    def values(self, rows: Rows, columns: slice) -> np.ndarray:
        """Some columns of some rows, as a matrix. The columns must fill whole bytes."""
        format, block = FORMATS[self.scheme.format], self.scheme.block
        table = _elements_of_each_byte(format.element)
        per_byte = table.shape[1]
        codes = self.data[(*rows, slice(columns.start // per_byte, columns.stop // per_byte))]
        values = table.take(codes.view(UINT8), axis=0, mode="wrap")  # which checks no bounds

        # A run is the longest piece of a row that lies within both the columns and a block.
        if isinstance(block, str):
            block = self.shape[-1]
        block_rows, block_columns = block if isinstance(block, tuple) else (1, block)
        run = gcd(block_columns, columns.start, columns.stop)
        runs = values.reshape(len(codes), -1, run)
        *matrices, row = (index[:, None] for index in rows)
        column = np.arange(columns.start, columns.stop, run) // block_columns
        block_of_each_run = (*matrices, row // block_rows, column)

        if self.zero_points is not None:
            zeros = self.zero_points[block_of_each_run].astype(FLOAT64)
            runs -= zeros[..., None] - INT4_ZERO  # the elements are already less the usual zero
        stored = self.scales[block_of_each_run] if self.scales.ndim else self.scales.reshape(1, 1)
        factors = scales.decode(format, stored).astype(FLOAT64)
        if self.tensor_scale is not None:
            factors *= self.tensor_scale[rows] if self.scheme.row_scaled else self.tensor_scale
        runs *= factors[..., None]
        return runs.reshape(len(codes), -1)


@dataclass(frozen=True)
class QuantizedInput:
    """x as codes, which `multiply` reads as it reads an array."""

    codes: Packed
    shape: Shape
    dtype: DType
    first: int = 0  # row of `codes`

    def __getitem__(self, key: Rows) -> np.ndarray:
        tokens, *slots, columns = key
        # Only the last of an odd number of columns shares its byte with no other.
        stop = self.codes.shape[-1] if columns.stop == self.shape[-1] else columns.stop
        values = self.codes.values((self.first + tokens, *slots), slice(columns.start, stop))
        return values[:, : columns.stop - columns.start]

    def rows(self, tokens: slice) -> "QuantizedInput":
        """Some rows of a whole matrix."""
        return replace(self, shape=(tokens.stop - tokens.start, self.shape[1]), first=tokens.start)


Input: TypeAlias = np.ndarray | QuantizedInput


def input_of(decoding: Decoding, *parts: Any) -> Input:
    """x from its data, scales, tensor_scale and zero_points. A vector becomes one row."""
    scheme, shape, dtype = decoding
    if scheme.axis != -1:
        data, stored, tensor_scale, zero_points = parts
        (lazy,) = quantization.dequantize(decoding, data, stored, tensor_scale, None, zero_points)
        values = np.empty(shape, FLOAT32)
        lazy.write(values)
        return values
    if len(shape) == 1:
        shape, parts = (1, *shape), tuple(_cut(part, None) for part in parts)
    return QuantizedInput(Packed(scheme, *parts), shape, dtype)


def quantized(recipe: Recipe, x: np.ndarray, *arrays: np.ndarray | None) -> Input:
    """`arrays` are the quantizer's, if it has any."""
    specs = recipe.scheme.parts(x.shape, None, x.dtype)
    parts = [spec and np.empty(*spec) for spec in specs]
    quantization.quantize(recipe, x, *arrays).write(*parts)
    data, stored, tensor_scale, _, zero_points = parts
    decoding = Decoding(recipe.scheme, x.shape, x.dtype)
    return input_of(decoding, data, stored, tensor_scale, zero_points)


def multiply(
    options: Product,
    x: Input,
    sources: Rows,
    weight: Packed,
    bias: np.ndarray | None,
    y: np.ndarray,
    targets: Rows,
) -> None:
    """Store the products of at most TILE_TOKENS rows of `x` with a matrix, as rows of `y`."""
    sides, transpose = (TILE_ROWS, TILE_COLUMNS), options.transpose
    output_step, input_step = reversed(sides) if transpose else sides

    @remembering_last
    def widened(columns: Box) -> np.ndarray:
        return x[(*sources, *columns)].astype(FLOAT64, copy=False)

    for outputs in spans(y.shape[-1], output_step):
        sums = np.zeros((len(targets[0]), outputs.stop - outputs.start))
        for inputs in spans(x.shape[-1], input_step):
            tile = weight.tile(inputs, outputs) if transpose else weight.tile(outputs, inputs).T
            rows = widened((inputs,))
            # BLAS orders its sums by the shape, so each token is then a product of its own.
            sums += (rows[:, None] @ tile)[:, 0] if options.batch_invariant else rows @ tile
        if bias is not None:
            sums += bias[outputs].astype(FLOAT64)
        y[(*targets, outputs)] = elements.round_once(sums, y.dtype)


def linear(options: Product, x: Input, *operands: Any) -> tuple[LazyResults]:
    *parts, bias = operands
    weight = Packed(options.weight, *parts)
    x = np.atleast_2d(x) if isinstance(x, np.ndarray) else x

    def write(y: np.ndarray) -> None:
        for tokens in spans(prod(x.shape[:-1]), TILE_TOKENS):
            rows = np.unravel_index(np.arange(tokens.start, tokens.stop), x.shape[:-1])
            multiply(options, x, rows, weight, bias, np.atleast_2d(y), rows)

    return (LazyResults(1, write),)
