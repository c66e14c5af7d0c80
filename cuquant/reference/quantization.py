"""quantize and its relatives on the host, a slab at a time.

Slabs are boxes of the values' own shape. Their contents are handled with the blocked axis last.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cuquant.core.arrays import FLOAT32, UINT8, DType, ceil_div
from cuquant.core.formats import (
    FORMATS,
    INT4_SCALING,
    INT4_ZERO,
    INTEGER4,
    INTEGER8,
    PART_NAMES,
    Parts,
)
from cuquant.core.options import Decoding, Recipe
from cuquant.reference import elements, k_quants, scales
from cuquant.reference.blocks import Blocks, PartLayout, Slab
from cuquant.reference.slabs import (
    SLAB_VALUES,
    Box,
    LazyArray,
    LazyResults,
    remembering_last,
    shape_of,
    slabs,
    whole,
    within,
)

SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4


class Operands(NamedTuple):
    """A quantizer's arrays."""

    scale: np.ndarray | None = None
    seed: np.ndarray | None = None
    groups: np.ndarray | None = None
    delayed_multiplier: np.ndarray | None = None
    history: np.ndarray | None = None


class Scaled(NamedTuple):
    """A slab's values in units of their element, ready to round to nearest, and their scales."""

    slab: Slab
    values: np.ndarray
    scales: np.ndarray
    tensor_scale: np.ndarray | None
    zero_points: np.ndarray | None
    decoded_scales: np.ndarray  # broadcasts against `values`


def quantize(recipe: Recipe, x: np.ndarray | LazyArray, *arrays: Any) -> LazyResults:
    element, operands = FORMATS[recipe.scheme.format].element, Operands(*arrays)

    def write(*outs: np.ndarray | None) -> None:
        parts = Parts(*outs)
        for scaled in _scaled_slabs(recipe, x, operands):
            codes = elements.encode(element, scaled.values)
            codes[np.broadcast_to(np.isnan(scaled.decoded_scales), codes.shape)] = 0
            data = elements.pack(element, codes)
            own = Parts(data, scaled.scales, scaled.tensor_scale, None, scaled.zero_points)
            for view, part in zip(scaled.slab.views(parts), own, strict=True):
                if view is not None:
                    view[...] = part
        if parts.groups is not None:
            parts.groups[...] = operands.groups

    return LazyResults(len(PART_NAMES), write)


def fake_quantize(recipe: Recipe, x: np.ndarray, *arrays: Any) -> tuple[LazyResults]:
    element = FORMATS[recipe.scheme.format].element

    def write(y: np.ndarray) -> None:
        for scaled in _scaled_slabs(recipe, x, Operands(*arrays)):
            slab = scaled.slab
            rounded = elements.nearest(element, scaled.values) - _offsets(slab, scaled.zero_points)
            slab.store(rounded * scaled.decoded_scales, y)

    return (LazyResults(1, write),)


def dequantize(decoding: Decoding, *arrays: np.ndarray | None) -> tuple[LazyResults]:
    parts, format = Parts(*arrays), FORMATS[decoding.scheme.format]
    element, layout = format.element, PartLayout(decoding.scheme, decoding.shape, parts.groups)

    def write(y: np.ndarray) -> None:
        for box in slabs(whole(layout.shape), layout.units):
            slab = Slab(layout, box)
            if format.is_k_quant:
                *rows, columns = layout.moved(box)
                slab.store(k_quants.values(format, parts.data, parts.scales, rows, columns), y)
                continue
            own = slab.views(parts)
            codes = elements.unpack(element, own.data, slab.shape[-1])
            values = elements.decode(element, codes).astype(FLOAT32)
            values -= _offsets(slab, own.zero_points)
            values *= _decoded_scales(slab, own.scales, own.tensor_scale)
            slab.store(slab.without_padding(values), y)

    return (LazyResults(1, write),)


def to_parts(recipe: Recipe, x: np.ndarray, *arrays: Any) -> Parts:
    """`quantize` without groups, into new arrays."""
    parts = Parts(
        *[spec and np.empty(*spec) for spec in recipe.scheme.parts(x.shape, None, x.dtype)]
    )
    quantize(recipe, x, *arrays).write(*parts)
    return parts


def to_values(decoding: Decoding, *arrays: np.ndarray | None) -> np.ndarray:
    """`dequantize` into a new array."""
    values = np.empty(decoding.shape, decoding.dtype)
    dequantize(decoding, *arrays)[0].write(values)
    return values


def _scaled_slabs(
    recipe: Recipe, x: np.ndarray | LazyArray, operands: Operands
) -> Iterator[Scaled]:
    """Where a scale spans several slabs, they are all measured before the first is scaled."""
    source = x if isinstance(x, LazyArray) else LazyArray.of(x)
    layout = PartLayout(recipe.scheme, source.shape, operands.groups)
    is_computed = operands.scale is None and operands.delayed_multiplier is None
    # The "mse" rule pads each row to a whole block.
    width = min(max(layout.shape[layout.axis], 1), scales.NVFP4_BLOCK)
    size = SLAB_VALUES * width // scales.NVFP4_BLOCK

    @remembering_last
    def values_in(box: Box) -> np.ndarray:
        values = np.moveaxis(source.read(box), layout.axis, -1).astype(FLOAT32, order="C")
        return Slab(layout, box).without_padding(values)

    def scaled_within(span: Box) -> Iterator[Scaled]:
        extremes = np.zeros((2, *Slab(layout, span).widest.scales_shape), FLOAT32)

        def slabs_and_their_extremes() -> Iterator[tuple[Slab, np.ndarray]]:
            for box in slabs(span, layout.units, source.axis, size):
                slab = Slab(layout, box)
                index = slab.widest.scales_index(layout.moved(within(box, span)))
                yield slab, extremes[(slice(None), *index)]

        if is_computed:
            for slab, own in slabs_and_their_extremes():
                np.maximum(own, _measure(recipe, slab.widest, values_in(slab.box)), out=own)
        for slab, own in slabs_and_their_extremes():
            yield _scale(recipe, slab, values_in(slab.box), own, source.dtype, operands)

    for span in layout.spans(source.axis, size):
        yield from scaled_within(span)


def _measure(recipe: Recipe, blocks: Blocks, values: np.ndarray) -> np.ndarray:
    """How far each block reaches above zero and below it. Without zero points, the farther."""
    if recipe.scheme.symmetric:
        return blocks.amaxes(values)
    return np.stack([blocks.amaxes(np.maximum(side, 0)) for side in (values, -values)])


def _scale(
    recipe: Recipe,
    slab: Slab,
    values: np.ndarray,
    extremes: np.ndarray,
    dtype: DType,
    operands: Operands,
) -> Scaled:
    format, widest = FORMATS[recipe.scheme.format], slab.widest
    scale, seed, _, delayed_multiplier, history = operands

    # The widest scale comes first: the only one, except in nvfp4.
    multiplier = tensor_scale = zero_points = None
    if delayed_multiplier is not None and history is not None:
        history[0] = np.abs(values).max(where=np.isfinite(values), initial=history[0])
        stored, multiplier = scales.ONE / delayed_multiplier, delayed_multiplier
    elif scale is not None:
        stored = np.full(widest.scales_shape, scale, FLOAT32)
    elif format.scaling is INT4_SCALING:
        above, below = extremes
        stored, zero_points = scales.int4_scales(above, below, dtype, recipe.scheme.symmetric)
    else:
        stored, multiplier = scales.from_amaxes(recipe, extremes[0, ...])

    if format.scaling.has_tensor_scale:
        tensor_scale = stored
        multiplier = scales.ONE / stored if multiplier is None else multiplier
        stored = scales.nvfp4_codes(recipe, values, *map(widest.spread, (stored, multiplier)))

    decoded = _decoded_scales(slab, stored, tensor_scale)
    if format.scaling.has_tensor_scale:
        values = values * scales.capped_quotient(1, decoded)
    elif multiplier is None:
        values = values / decoded
    else:
        values = values * widest.spread(multiplier)

    if seed is not None:
        values = elements.round_at_random(format.element, values, seed, slab.indices())
    if format.element is INTEGER8:
        values = np.clip(values, recipe.qmin, recipe.qmax)
    elif format.element is INTEGER4:
        shifted = np.rint(values) + _offsets(slab, zero_points)
        values = np.clip(shifted, -INT4_ZERO, INTEGER4.largest)
    return Scaled(slab, values, stored, tensor_scale, zero_points, decoded)


def _offsets(slab: Slab, zero_points: np.ndarray | None) -> Any:
    """The element that stands for zero, made to broadcast against the values."""
    if zero_points is None:
        return np.float32(0)
    return slab.blocks.spread(zero_points.astype(FLOAT32) - INT4_ZERO)


def _decoded_scales(slab: Slab, stored: np.ndarray, tensor_scale: np.ndarray | None) -> np.ndarray:
    decoded = slab.blocks.spread(scales.decode(FORMATS[slab.layout.scheme.format], stored))
    return decoded if tensor_scale is None else decoded * slab.widest.spread(tensor_scale)


def swizzle_scales(options: None, stored: np.ndarray) -> tuple[LazyResults]:
    rows, columns = stored.shape
    down, across = ceil_div(rows, SWIZZLE_ROWS), ceil_div(columns, SWIZZLE_COLUMNS)

    def write(flat: np.ndarray) -> None:
        tiles = flat.reshape(down, across, 32, 4, SWIZZLE_COLUMNS)
        for box in slabs(whole((down, across)), size=SLAB_VALUES // SWIZZLE_ROWS):
            (height, width), (top, left) = shape_of(box), (side.start for side in box)
            padded = np.zeros((height * SWIZZLE_ROWS, width * SWIZZLE_COLUMNS), UINT8)
            real = stored[top * SWIZZLE_ROWS :, left * SWIZZLE_COLUMNS :][whole(padded.shape)]
            padded[whole(real.shape)] = real
            by_tile = padded.reshape(height, 4, 32, width, SWIZZLE_COLUMNS)
            tiles[box] = by_tile.transpose(0, 3, 2, 1, 4)

    return (LazyResults(1, write),)
