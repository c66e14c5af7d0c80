"""Takes whole rows or experts from a quantized array's parts, along its first axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuquant.core.arrays import Array, Shape, ceil_div
from cuquant.core.formats import FORMATS, Scheme
from cuquant.interop import to_host
from cuquant.reference.blocks import group_ends


def take(
    parts: Sequence[Array], scheme: Scheme, shape: Shape, key: Any
) -> tuple[Sequence[Array], Scheme, Shape]:
    if not shape:
        raise IndexError("a 0-d QuantizedArray has no axis to index")
    if isinstance(key, slice):
        rows = range(shape[0])[key]
        return _slice(parts, scheme, shape, rows), scheme, (len(rows), *shape[1:])
    if isinstance(key, bool) or not isinstance(key, int | np.integer):
        raise TypeError("the index must be one integer or one slice, for the first axis")
    if not -shape[0] <= key < shape[0]:
        raise IndexError(f"index {key} is out of range for a first axis of length {shape[0]}")
    if _blocks_run_along_first_axis(scheme, shape) or _tile_rows(scheme, shape) > 1:
        raise ValueError(f"this would cut the blocks, {scheme.block!r}, that span the first axis")

    row = int(key) % shape[0]
    *scaled, groups = _slice(parts, scheme, shape, range(row, row + 1))
    if groups is not None and not len(groups):
        raise ValueError(f"row {row} is padding, which belongs to no group")
    taken = [part if part is None or not part.ndim else part[0, ...] for part in scaled]
    return (*taken, None), with_axis(scheme, max(scheme.axis - 1, -1)), shape[1:]


def with_axis(scheme: Scheme, axis: int) -> Scheme:
    # torch 2.11 cannot return what `_replace` made from a compiled function.
    return Scheme(scheme.format, scheme.block, axis, scheme.row_scaled)


def _blocks_run_along_first_axis(scheme: Scheme, shape: Shape) -> bool:
    return scheme.axis == 0 or len(shape) == 1


def _tile_rows(scheme: Scheme, shape: Shape) -> int:
    return scheme.block[0] if isinstance(scheme.block, tuple) and len(shape) == 2 else 1


def _slice(parts: Sequence[Array], scheme: Scheme, shape: Shape, rows: range) -> Sequence[Array]:
    data, scales, tensor_scale, groups = parts
    length, block = shape[0], scheme.block

    if _blocks_run_along_first_axis(scheme, shape):
        data = data[..., _units(rows, length, 8 // FORMATS[scheme.format].element.bits, "byte")]
        if block not in ("tensor", "row"):
            unit = block[1] if isinstance(block, tuple) else int(block)
            scales = scales[..., _units(rows, length, unit, "block")]
        elif block == "row" and rows != range(length):
            raise ValueError(f"this would cut a block of {length}")
        return data, scales, tensor_scale, groups

    each_row = _units(rows, length, 1, "row")
    whole: Any = ... if groups is None else _whole_groups(groups, rows, length)
    each_block = _units(rows, length, _tile_rows(scheme, shape), "tile")
    if tensor_scale is not None:
        tensor_scale = tensor_scale[each_row if scheme.row_scaled else whole]
    scales = scales[whole if block == "tensor" else each_block]
    return data[each_row], scales, tensor_scale, None if groups is None else groups[whole]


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
