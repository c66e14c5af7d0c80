"""quantize and its relatives on the host."""

from typing import Any, NamedTuple

import numpy as np

from cuquant.core.arrays import FLOAT32, UINT8, DType, Shape, ceil_div
from cuquant.core.checks import axis_index
from cuquant.core.formats import FORMATS, INT4_SCALING, INT4_ZERO, INTEGER4, INTEGER8, Parts, Scheme
from cuquant.core.options import Decoding, Recipe
from cuquant.reference import elements, scales
from cuquant.reference.blocks import Blocks, group_ends


class Scaled(NamedTuple):
    """Values in units of their element, with the blocked axis last, ready to round to nearest."""

    values: np.ndarray
    scales: np.ndarray
    tensor_scale: np.ndarray | None
    zero_points: np.ndarray | None
    offsets: np.ndarray | np.float32  # the element that stands for zero
    decoded_scales: np.ndarray  # broadcasts against `values`


def quantize(recipe: Recipe, x: np.ndarray, *operands: Any) -> Parts:
    element = FORMATS[recipe.scheme.format].element
    _, _, groups, _, _ = operands
    scaled = _scale(recipe, x, *operands)
    codes = elements.encode(element, scaled.values)
    codes[np.broadcast_to(np.isnan(scaled.decoded_scales), codes.shape)] = 0
    counts = None if groups is None else groups.copy()
    data = elements.pack(element, codes)
    return Parts(data, scaled.scales, scaled.tensor_scale, counts, scaled.zero_points)


def fake_quantize(recipe: Recipe, x: np.ndarray, *operands: Any) -> tuple[np.ndarray]:
    scaled = _scale(recipe, x, *operands)
    rounded = elements.nearest(FORMATS[recipe.scheme.format].element, scaled.values)
    return (
        _restore(
            (rounded - scaled.offsets) * scaled.decoded_scales, recipe.scheme, x.shape, x.dtype
        ),
    )


def dequantize(
    decoding: Decoding,
    data: np.ndarray,
    stored: np.ndarray,
    tensor_scale: np.ndarray | None,
    groups: np.ndarray | None,
    zero_points: np.ndarray | None,
) -> tuple[np.ndarray]:
    scheme, shape, dtype = decoding
    element, moved = FORMATS[scheme.format].element, scheme.moved(shape)
    ends = None if groups is None else group_ends(groups, moved[0])
    codes = elements.unpack(element, np.atleast_1d(data), moved[-1])
    values = elements.decode(element, codes).astype(FLOAT32)
    values -= _offsets(scheme, moved, zero_points)
    values *= _decoded_scales(scheme, moved, ends, stored, tensor_scale)
    if ends is not None:
        values[ends.max(initial=0) :] = 0
    return (_restore(values, scheme, shape, dtype),)


def _scale(
    recipe: Recipe,
    x: np.ndarray,
    scale: np.ndarray | None,
    seed: np.ndarray | None,
    groups: np.ndarray | None,
    delayed_multiplier: np.ndarray | None,
    history: np.ndarray | None,
) -> Scaled:
    scheme, format = recipe.scheme, FORMATS[recipe.scheme.format]
    values = np.moveaxis(np.atleast_1d(x), scheme.axis, -1).astype(FLOAT32, order="C")
    ends = None if groups is None else group_ends(groups, len(values))
    if ends is not None:
        values[ends.max(initial=0) :] = 0

    # The widest scale comes first: the only one, except in nvfp4.
    blocks, zero_points = _widest_blocks(scheme, values.shape, ends), None
    if delayed_multiplier is not None and history is not None:
        history[0] = np.abs(values).max(where=np.isfinite(values), initial=history[0])
        stored, multiplier = scales.Scales(scales.ONE / delayed_multiplier, delayed_multiplier)
    elif scale is not None:
        stored, multiplier = np.full(() if ends is None else len(ends), scale, FLOAT32), None
    elif format.scaling is INT4_SCALING:
        above, below = (blocks.peaks(np.maximum(side, 0)) for side in (values, -values))
        stored, zero_points = scales.int4_scales(above, below, x.dtype, scheme.symmetric)
        multiplier = None
    else:
        stored, multiplier = scales.from_peaks(recipe, blocks.peaks(values))

    tensor_scale = None
    if format.scaling.has_tensor_scale:
        tensor_scale = stored
        multiplier = scales.ONE / stored if multiplier is None else multiplier
        stored = scales.nvfp4_codes(recipe, values, *map(blocks.spread, (stored, multiplier)))

    decoded = _decoded_scales(scheme, values.shape, ends, stored, tensor_scale)
    if format.scaling.has_tensor_scale:
        values *= scales.capped_quotient(1, decoded)
    elif multiplier is None:
        values /= decoded
    else:
        values *= blocks.spread(multiplier)

    if seed is not None:
        values = elements.disturb(format.element, values, seed)
    if format.element is INTEGER8:
        values = np.clip(values, recipe.qmin, recipe.qmax)
    offsets = _offsets(scheme, values.shape, zero_points)
    if format.element is INTEGER4:
        values = np.clip(np.rint(values) + offsets, -INT4_ZERO, INTEGER4.largest)
    return Scaled(values, stored, tensor_scale, zero_points, offsets, decoded)


def _offsets(scheme: Scheme, shape: Shape, zero_points: np.ndarray | None) -> Any:
    if zero_points is None:
        return np.float32(0)
    return Blocks(scheme.block, shape).spread(zero_points.astype(FLOAT32) - INT4_ZERO)


def _widest_blocks(scheme: Scheme, shape: Shape, ends: np.ndarray | None) -> Blocks:
    return Blocks(scheme.widest_block, shape, ends)


def _decoded_scales(
    scheme: Scheme,
    shape: Shape,
    ends: np.ndarray | None,
    stored: np.ndarray,
    tensor_scale: np.ndarray | None,
) -> np.ndarray:
    decoded = Blocks(scheme.block, shape, ends).spread(
        scales.decode(FORMATS[scheme.format], stored)
    )
    if tensor_scale is None:
        return decoded
    return decoded * _widest_blocks(scheme, shape, ends).spread(tensor_scale)


def _restore(values: np.ndarray, scheme: Scheme, shape: Shape, dtype: DType) -> np.ndarray:
    axis = axis_index(scheme.axis, len(shape))
    return np.moveaxis(elements.round_once(values, dtype), -1, axis).reshape(shape)


def swizzle_scales(options: None, stored: np.ndarray) -> tuple[np.ndarray]:
    rows, columns = stored.shape
    down, across = ceil_div(rows, 128), ceil_div(columns, 4)
    padded = np.zeros((down * 128, across * 4), UINT8)
    padded[:rows, :columns] = stored
    return (padded.reshape(down, 4, 32, across, 4).transpose(0, 3, 2, 1, 4).ravel(),)
