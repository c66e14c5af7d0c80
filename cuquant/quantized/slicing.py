"""Takes whole rows or experts from a quantized array's parts, along its first axis."""

from typing import Any

import numpy as np

from cuquant.core.arrays import Array, Shape, ceil_div
from cuquant.core.formats import FORMATS, Parts, Scheme
from cuquant.interop import to_host
from cuquant.reference.blocks import group_ends


def take(parts: Parts, scheme: Scheme, shape: Shape, key: Any) -> tuple[Parts, Scheme, Shape]:
    if not shape:
        raise IndexError("a 0-d QuantizedArray has no axis to index")
    if isinstance(key, slice):
        rows = range(shape[0])[key]
        if _is_stacked(parts, scheme):
            return Parts(*[_cut(part, key) for part in parts]), scheme, (len(rows), *shape[1:])
        return _slice(parts, scheme, shape, rows), scheme, (len(rows), *shape[1:])
    if isinstance(key, bool) or not isinstance(key, int | np.integer):
        raise TypeError("the index must be one integer or one slice, for the first axis")
    if not -shape[0] <= key < shape[0]:
        raise IndexError(f"index {key} is out of range for a first axis of length {shape[0]}")
    if _blocks_run_along_first_axis(scheme, shape) or _tile_rows(scheme, shape) > 1:
        raise ValueError(f"this would cut the blocks, {scheme.block!r}, that span the first axis")

    row, lower = int(key) % shape[0], with_axis(scheme, max(scheme.axis - 1, -1))
    if _is_stacked(parts, scheme):
        return Parts(*[_cut(part, row) for part in parts]), lower, shape[1:]
    data, scales, tensor_scale, groups, zero_points = _slice(
        parts, scheme, shape, range(row, row + 1)
    )
    if groups is not None and not len(groups):
        raise ValueError(f"row {row} is padding, which belongs to no group")
    taken = Parts(_first(data), _first(scales), _first(tensor_scale), None, _first(zero_points))
    return taken, lower, shape[1:]


def _is_stacked(parts: Parts, scheme: Scheme) -> bool:
    """Whether JAX has given every part a new first axis, even those that are one for a tensor."""
    if parts.groups is not None:
        return parts.groups.ndim > 1
    widest = parts.scales if parts.tensor_scale is None else parts.tensor_scale
    return scheme.widest_block == "tensor" and widest.ndim > 0


def _first(part: Array | None) -> Array | None:
    return part if part is None or not part.ndim else part[0, ...]


def _cut(part: Array | None, key: Any) -> Array | None:
    """A 0-d scale stays the same object, by which joining knows it without reading it."""
    return part if part is None or not part.ndim else part[key]


def with_axis(scheme: Scheme, axis: int) -> Scheme:
    # torch 2.11 cannot return what `_replace` made from a compiled function.
    return Scheme(scheme.format, scheme.block, axis, scheme.row_scaled, scheme.symmetric)


def _blocks_run_along_first_axis(scheme: Scheme, shape: Shape) -> bool:
    return scheme.axis == 0 or len(shape) == 1


def _tile_rows(scheme: Scheme, shape: Shape) -> int:
    return scheme.block[0] if isinstance(scheme.block, tuple) and len(shape) == 2 else 1


def _slice(parts: Parts, scheme: Scheme, shape: Shape, rows: range) -> Parts:
    data, scales, tensor_scale, groups, zero_points = parts
    length, block = shape[0], scheme.block

    if _blocks_run_along_first_axis(scheme, shape):
        data = data[..., _units(rows, length, 8 // FORMATS[scheme.format].element.bits, "byte")]
        if block not in ("tensor", "row"):
            unit = block[1] if isinstance(block, tuple) else int(block)
            blocks = (..., _units(rows, length, unit, "block"))
            scales, zero_points = scales[blocks], _cut(zero_points, blocks)
        elif block == "row" and rows != range(length):
            raise ValueError(f"this would cut a block of {length}")
        return Parts(data, scales, tensor_scale, groups, zero_points)

    each_row = _units(rows, length, 1, "row")
    whole: Any = ... if groups is None else _whole_groups(groups, rows, length)
    each_block = _units(rows, length, _tile_rows(scheme, shape), "tile")
    return Parts(
        data=data[each_row],
        scales=_cut(scales, whole if block == "tensor" else each_block),
        tensor_scale=_cut(tensor_scale, each_row if scheme.row_scaled else whole),
        groups=_cut(groups, whole),
        zero_points=_cut(zero_points, each_block),
    )


def _units(rows: range, length: int, unit: int, name: str) -> slice:
    """`rows` counted in runs of `unit`, of which the last may be short."""
    if not rows:
        return slice(0, 0)
    if unit == 1:
        return slice(rows.start, rows.stop if rows.stop >= 0 else None, rows.step)
    if rows.step != 1 or rows.start % unit or (rows.stop % unit and rows.stop != length):
        raise ValueError(f"this would cut a {name} of {unit}")
    return slice(rows.start // unit, ceil_div(rows.stop, unit))


def _whole_groups(groups: Array, rows: range, length: int) -> slice:
    """The groups that `rows` cover, without empty ones at either end."""
    bounds = np.concatenate([[0], group_ends(to_host(groups), length)])
    start, stop = min(rows.start, bounds[-1]), min(rows.stop, bounds[-1])
    if rows.step != 1 or start not in bounds or stop not in bounds:
        raise ValueError(f"this would cut a group: groups end at rows {bounds[1:].tolist()}")
    first = int(np.searchsorted(bounds, start, "right")) - 1
    return slice(first, max(int(np.searchsorted(bounds, stop)), first))
