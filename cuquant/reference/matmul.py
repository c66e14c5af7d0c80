"""GEMMs with quantized weights on the host: in float64, a tile at a time, rounded once.

float64 holds every weight exactly, even those that an MX scale takes past float32's range.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import gcd, prod
from typing import Any, TypeAlias

import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64, UINT8, DType, Shape
from cuquant.core.formats import INT4_ZERO, Element
from cuquant.core.options import Decoding, GatedProduct, Product, Recipe
from cuquant.core.packed import Packed
from cuquant.reference import activations, elements, k_quants, quantization, scales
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


def indexed(packed: Packed, key: int | None) -> Packed:
    """One matrix of a stack, or with None, a new first axis."""
    return Packed(packed.scheme, *[_cut(part, key) for part in packed.parts])


def _tile(weight: Packed, rows: slice, columns: slice) -> np.ndarray:
    if not weight.scheme:
        return weight.data[rows, columns].astype(FLOAT64)
    return _values(weight, (np.arange(rows.start, rows.stop),), columns)


def _values(packed: Packed, rows: Rows, columns: slice) -> np.ndarray:
    """Some columns of some rows, as a matrix. The columns must fill whole bytes."""
    format, block = packed.format, packed.scheme.block
    if format.is_k_quant:
        decoded = k_quants.values(format, packed.data, packed.scales, rows, columns)
        return decoded.astype(FLOAT64)
    table = _elements_of_each_byte(format.element)
    per_byte = table.shape[1]
    codes = packed.data[(*rows, slice(columns.start // per_byte, columns.stop // per_byte))]
    values = table.take(codes.view(UINT8), axis=0, mode="wrap")  # which checks no bounds

    # A run is the longest piece of a row that lies within both the columns and a block.
    if isinstance(block, str):
        block = packed.shape[-1]
    block_rows, block_columns = block if isinstance(block, tuple) else (1, block)
    run = gcd(block_columns, columns.start, columns.stop)
    runs = values.reshape(len(codes), -1, run)
    *matrices, row = (index[:, None] for index in rows)
    column = np.arange(columns.start, columns.stop, run) // block_columns
    block_of_each_run = (*matrices, row // block_rows, column)

    if packed.zero_points is not None:
        zeros = packed.zero_points[block_of_each_run].astype(FLOAT64)
        runs -= zeros[..., None] - INT4_ZERO  # the elements are already less the usual zero
    stored = packed.scales[block_of_each_run] if packed.scales.ndim else packed.scales.reshape(1, 1)
    factors = scales.decode(format, stored).astype(FLOAT64)
    if packed.tensor_scale is not None:
        factors *= packed.tensor_scale[rows] if packed.scheme.row_scaled else packed.tensor_scale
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
        values = _values(self.codes, (self.first + tokens, *slots), slice(columns.start, stop))
        return values[:, : columns.stop - columns.start]

    def rows(self, tokens: slice) -> "QuantizedInput":
        """Some rows of a whole matrix."""
        return replace(self, shape=(tokens.stop - tokens.start, self.shape[1]), first=tokens.start)


Input: TypeAlias = np.ndarray | QuantizedInput


def input_of(decoding: Decoding, codes: Packed) -> Input:
    """A quantized x. A vector becomes one row."""
    scheme, shape, dtype = decoding
    if scheme.axis != -1:
        _, data, stored, tensor_scale, zero_points = codes
        in_float32 = Decoding(scheme, shape, FLOAT32)
        return quantization.to_values(in_float32, data, stored, tensor_scale, None, zero_points)
    if len(shape) == 1:
        shape, codes = (1, *shape), indexed(codes, None)
    return QuantizedInput(codes, shape, dtype)


def quantized(recipe: Recipe, x: np.ndarray, *arrays: np.ndarray | None) -> Input:
    """`arrays` are the quantizer's, if it has any."""
    data, stored, tensor_scale, _, zero_points = quantization.to_parts(recipe, x, *arrays)
    decoding = Decoding(recipe.scheme, x.shape, x.dtype)
    return input_of(decoding, Packed(recipe.scheme, data, stored, tensor_scale, zero_points))


def multiply(
    options: Product,
    x: Input,
    sources: Rows,
    weight: Packed,
    bias: np.ndarray | None,
    y: np.ndarray,
    targets: Rows,
) -> None:
    """Multiplies the rows `sources` of `x`, at most TILE_TOKENS, into the rows `targets` of `y`."""
    sides, transpose = (TILE_ROWS, TILE_COLUMNS), options.transpose
    n_step, k_step = reversed(sides) if transpose else sides

    @remembering_last
    def widened(columns: Box) -> np.ndarray:
        return x[(*sources, *columns)].astype(FLOAT64, copy=False)

    for n in spans(y.shape[-1], n_step):
        accumulators = np.zeros((len(targets[0]), n.stop - n.start))
        for k in spans(x.shape[-1], k_step):
            tile = _tile(weight, k, n) if transpose else _tile(weight, n, k).T
            rows = widened((k,))
            # BLAS's order of summation depends on the shape, so invariance takes a GEMV a token.
            accumulators += (rows[:, None] @ tile)[:, 0] if options.batch_invariant else rows @ tile
        if bias is not None:
            accumulators += bias[n].astype(FLOAT64)
        y[(*targets, n)] = elements.round_once(accumulators, y.dtype)


def _slabs_of_tokens(x: Input) -> Iterator[Rows]:
    for tokens in spans(prod(x.shape[:-1]), TILE_TOKENS):
        yield np.unravel_index(np.arange(tokens.start, tokens.stop), x.shape[:-1])


def linear(
    options: Product, x: Input, weight: Packed, bias: np.ndarray | None
) -> tuple[LazyResults]:
    x = np.atleast_2d(x) if isinstance(x, np.ndarray) else x

    def write(y: np.ndarray) -> None:
        for rows in _slabs_of_tokens(x):
            multiply(options, x, rows, weight, bias, np.atleast_2d(y), rows)

    return (LazyResults(1, write),)


def gated_linear(
    options: GatedProduct, x: Input, weight: Packed, bias: np.ndarray | None
) -> tuple[LazyResults]:
    product, gate, recipe = options
    if isinstance(x, np.ndarray):
        x = quantized(recipe, x) if recipe else np.atleast_2d(x)

    def write(y: np.ndarray) -> None:
        for rows in _slabs_of_tokens(x):
            tokens, width = len(rows[0]), y.shape[-1]
            both_sides = np.empty((tokens, 2 * width), y.dtype)
            multiply(product, x, rows, weight, bias, both_sides, (np.arange(tokens),))
            gated = np.empty((tokens, width), y.dtype)
            activations.forward(gate, both_sides, None)[0].write(gated)
            np.atleast_2d(y)[rows] = gated

    return (LazyResults(1, write),)
