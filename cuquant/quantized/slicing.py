"""NumPy's indexing and reshaping, applied to the parts of a quantized array.

Parts are laid out with the quantized axis last, whichever axis of the values that is. Their other
axes are the values' other axes, in order.
"""

from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import HOST, INT64, Array, Shape, ceil_div, device_name
from cuquant.core.compiling import is_compiling
from cuquant.core.formats import FORMATS, Parts, Scheme
from cuquant.interop import as_array, find_kind, kind_of, spec_of, to_host
from cuquant.interop.kind import TRACED
from cuquant.reference.blocks import group_ends


class View(NamedTuple):
    parts: Parts
    scheme: Scheme
    shape: Shape
    shares_scale: bool  # with values outside the view, so it must not be written

    @property
    def quantized_axis(self) -> int:
        return checks.axis_index(self.scheme.axis, len(self.shape))


def with_axis(scheme: Scheme, axis: int) -> Scheme:
    # Not `_replace`: torch 2.11 cannot return its result from a compiled function.
    return Scheme(scheme.format, scheme.block, axis, scheme.row_scaled, scheme.symmetric)


def index(view: View, key: Any) -> View:
    """``array[key]``. The result shares memory, unless `key` starts with an array."""
    entries = _expanded(key if isinstance(key, tuple) else (key,), len(view.shape))
    indices, axis = None, 0
    for position, entry in enumerate(entries):
        if entry is None:
            shape, old = (*view.shape[:axis], 1, *view.shape[axis:]), view.quantized_axis
            view = _with_shape(view, shape, old + (axis <= old))
        elif isinstance(entry, slice):
            if (kept := range(view.shape[axis])[entry]) != range(view.shape[axis]):
                view = _cut(view, axis, kept)
        elif isinstance(entry, int | np.integer) and not isinstance(entry, bool):
            check_indices(entry, view.shape[axis], from_end=True)
            view, axis = _cut(view, axis, int(entry) % view.shape[axis]), axis - 1
        elif position == 0 and (isinstance(entry, list | tuple | range) or find_kind(entry)):
            indices = entry
        else:
            raise TypeError(
                "an index must be an integer, a slice, ... or None, or an array for the first "
                f"axis, not {type(entry).__name__} at position {position}"
            )
        axis += 1
    return view if indices is None else _gather(view, indices)


def _expanded(entries: tuple[Any, ...], ndim: int) -> list[Any]:
    """The entries of a key, with whole slices in place of its ellipsis."""
    ellipses = [at for at, entry in enumerate(entries) if entry is ...]
    used = len([entry for entry in entries if entry is not None]) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis (...)")
    if used > ndim:
        raise IndexError(f"too many indices: {used} for a QuantizedArray of {ndim} dimensions")
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], *[slice(None)] * (ndim - used), *entries[at + 1 :]]


def check_indices(indices: Any, length: int, *, from_end: bool) -> None:
    """Raise IndexError for an integer, or a NumPy array of them, that does not fit `length`."""
    extremes = [indices]
    if isinstance(indices, np.ndarray):
        extremes = [int(indices.min()), int(indices.max())] if indices.size else []
    for extreme in extremes:
        if not -length * from_end <= extreme < length:
            raise IndexError(f"index {extreme} is out of range for an axis of length {length}")


def _at(part: Array | None, axis: int, key: Any) -> Array | None:
    """The trailing ellipsis makes NumPy give a 0-d view, where it would give a scalar."""
    return None if part is None else part[(*[slice(None)] * axis, key, ...)]


def _units(kept: int | range, length: int, unit: int, name: str, items: int = 1) -> int | slice:
    """The index of `kept` in a part with `items` for each `unit` values. The last may be short."""
    if isinstance(kept, range) and not kept:
        return slice(0, 0)
    if unit == 1:
        if isinstance(kept, range):
            return slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)
        return kept
    if isinstance(kept, range) and kept.step == 1:
        ends_on_a_unit = kept.stop % unit == 0 or kept.stop == length
        if kept.start % unit == 0 and ends_on_a_unit:
            return slice(kept.start // unit * items, ceil_div(kept.stop, unit) * items)
    raise ValueError(f"this would cut a {name} of {unit} values")


def _stacked_axes(view: View) -> int:
    """How many leading axes `jax.vmap` has added to every part, per-tensor scales included."""
    _, scales, tensor_scale, groups, _ = view.parts
    if groups is not None:
        return groups.ndim - 1
    widest = scales if tensor_scale is None else tensor_scale
    return widest.ndim if view.scheme.widest_block == "tensor" else 0


def _cut(view: View, axis: int, kept: int | range) -> View:
    """Keep a range of one axis, or one position, which removes the axis."""
    scheme, shape, quantized_axis = view.scheme, view.shape, view.quantized_axis
    if axis == quantized_axis:
        parts, shares_scale = _cut_columns(view, kept)
    else:
        parts, shares_scale = _cut_rows(view, axis - (axis > quantized_axis), shape[axis], kept)
    lengths = (len(kept),) if isinstance(kept, range) else ()
    if not lengths and axis <= scheme.axis:
        scheme = with_axis(scheme, -1 if axis == scheme.axis else scheme.axis - 1)
    shape = (*shape[:axis], *lengths, *shape[axis + 1 :])
    return View(parts, scheme, shape, view.shares_scale or shares_scale)


def _cut_columns(view: View, kept: int | range) -> tuple[Parts, bool]:
    """Cut the quantized axis. Also says whether a scale now reaches outside the view."""
    data, scales, tensor_scale, groups, zero_points = view.parts
    block, last, width = view.scheme.block, len(view.shape) - 1, view.shape[view.quantized_axis]
    format = FORMATS[view.scheme.format]
    if not isinstance(block, str):
        size = block[1] if isinstance(block, tuple) else block
        blocks = _units(kept, width, size, "scale block", format.scaling.per_block)
        scales, zero_points = _at(scales, last, blocks), _at(zero_points, last, blocks)
    common = gcd(8, format.element.bits)
    codes = _units(kept, width, 8 // common, "byte", format.element.bits // common)
    if not isinstance(kept, range) and last and (block == "row" or groups is not None):
        raise ValueError(
            f"this would cut the rows that the scales belong to; {kept}:{kept + 1} keeps the axis"
        )
    parts = Parts(_at(data, last, codes), scales, tensor_scale, groups, zero_points)
    is_whole = isinstance(kept, range) and len(kept) == width
    return parts, isinstance(view.scheme.widest_block, str) and not is_whole


def _cut_rows(view: View, axis: int, length: int, kept: int | range) -> tuple[Parts, bool]:
    """Cut another axis, which is `axis` of the parts. Says the same as `_cut_columns`."""
    data, scales, tensor_scale, groups, zero_points = view.parts
    scheme, rows = view.scheme, _units(kept, length, 1, "row")
    if axis < _stacked_axes(view):
        return Parts(*[_at(part, axis, rows) for part in view.parts]), False

    if scheme.block != "tensor":
        blocks = rows
        if isinstance(scheme.block, tuple) and axis == len(view.shape) - 2:
            blocks = _units(kept, length, scheme.block[0], "tile")
        scales, zero_points = _at(scales, axis, blocks), _at(zero_points, axis, blocks)
    if scheme.row_scaled:
        tensor_scale = _at(tensor_scale, axis, rows)
    # A per-tensor scale stays the same object, which tells joining that it is shared.
    parts = Parts(_at(data, axis, rows), scales, tensor_scale, groups, zero_points)
    if groups is not None:
        return _cut_row_groups(parts, scheme, length, kept), True
    is_whole = (len(kept) if isinstance(kept, range) else 1) == length
    return parts, scheme.widest_block == "tensor" and not is_whole


def _cut_row_groups(parts: Parts, scheme: Scheme, length: int, kept: int | range) -> Parts:
    """Keep the row groups that `kept` covers, without empty ones at either end."""
    data, scales, tensor_scale, groups, zero_points = parts
    if groups.ndim > 1:
        raise ValueError("take one layer from this stack before cutting its rows")
    rows = kept if isinstance(kept, range) else range(kept, kept + 1)
    bounds = np.concatenate([[0], group_ends(to_host(groups), length)])
    start, stop = min(rows.start, bounds[-1]), min(rows.stop, bounds[-1])
    if rows.step != 1 or start not in bounds or stop not in bounds:
        raise ValueError(f"this would cut a group: groups end at rows {bounds[1:].tolist()}")
    first = int(np.searchsorted(bounds, start, "right")) - 1
    key: int | slice = slice(first, max(int(np.searchsorted(bounds, stop)), first))
    if not isinstance(kept, range):
        if start == stop:
            raise ValueError(f"row {kept} is padding, which belongs to no group")
        key, groups = first, None
    if scheme.block == "tensor":
        scales = _at(scales, 0, key)
    elif scheme.widest_block == "tensor":
        tensor_scale = _at(tensor_scale, 0, key)
    return Parts(data, scales, tensor_scale, _at(groups, 0, key), zero_points)


def _gather(view: View, key: Any) -> View:
    """Copy the rows or experts that an array of integers, or a mask, selects."""
    (data, scales, tensor_scale, groups, zero_points), scheme, shape, _ = view
    if view.quantized_axis == 0:
        raise ValueError("an array cannot index the quantized axis: this would cut its scales")
    is_stacked = _stacked_axes(view) > 0
    if groups is not None and not is_stacked:
        raise ValueError("an array of indices would cut the groups of rows")
    indices = _checked_indices(key, data, shape[0])
    block, scale_rows = scheme.block, indices
    if isinstance(block, tuple) and len(shape) == 2:  # each row takes its tiles' scales with it
        tile_rows, block = block
        scale_rows = indices % max(shape[0], 1) // tile_rows

    def take(part: Array | None, rows: Array) -> Array | None:
        if part is None:
            return None
        return part[rows, ...] if part.ndim else kind_of(part).copy(part)

    parts = Parts(
        take(data, indices),
        take(scales, scale_rows),
        *[take(part, indices) for part in (tensor_scale, groups, zero_points)],
    )
    axis = -1 if scheme.axis == -1 else scheme.axis + indices.ndim - 1
    scheme = Scheme(scheme.format, block, axis, scheme.row_scaled, scheme.symmetric)
    return View(parts, scheme, (*indices.shape, *shape[1:]), False)


def _checked_indices(key: Any, data: Array, length: int) -> Array:
    """Integers that the library of `data` can index with. Those on the host are checked."""
    if isinstance(key, list | tuple | range):
        if is_compiling():
            with kind_of(data).namespace(data) as xp:
                key = xp.asarray(key, device=data.device)
        else:
            key = np.asarray(key, None if np.size(key) else INT64)
    indices = as_array("indexing", "indices", key)
    kind, dtype = kind_of(indices), spec_of(indices).dtype
    device, home = kind.device(indices), kind_of(data).device(data)
    if device == HOST and dtype.kind == "b" and tuple(indices.shape) == (length,):
        return np.flatnonzero(to_host(indices))
    if dtype.kind not in "iu":
        raise IndexError(
            f"an array index must hold integers, or be a mask [{length}] on the host, "
            f"not {spec_of(indices)}"
        )
    if device == HOST:
        check_indices(to_host(indices), length, from_end=True)
        return to_host(indices).astype(INT64)
    if TRACED not in (device, home) and (device != home or kind is not kind_of(data)):
        raise ValueError(
            f"indices on {device_name(device)} need parts of the same library and device, "
            f"not {type(data).__name__} on {device_name(home)}"
        )
    if dtype.itemsize >= 4 and dtype.kind == "i":
        return indices
    with kind.namespace(indices) as xp:  # torch refuses the other types, or takes them for masks
        return xp.asarray(indices, dtype=xp.int32)


def reshape(view: View, wanted: Shape) -> View:
    """As NumPy's: a view if the strides allow one, and otherwise a copy."""
    old, shape = view.shape, _resolved(wanted, prod(view.shape))
    if shape == old:
        return view
    before, after = prod(old[: view.quantized_axis]), prod(old[view.quantized_axis + 1 :])
    width = view.scheme.moved(old)[-1]
    axes = [
        axis
        for axis, length in enumerate(shape or (1,))
        if (prod(shape[:axis]), length, prod(shape[axis + 1 :])) == (before, width, after)
    ]
    if not axes:
        raise ValueError(
            f"the quantized axis, of length {width}, must stay whole, and {list(old)} to "
            f"{list(shape)} would cut or merge it"
        )
    return _with_shape(view, shape, axes[-1])


def _with_shape(view: View, shape: Shape, quantized_axis: int) -> View:
    if view.parts.groups is not None or _stacked_axes(view):
        raise ValueError("an array with groups of rows, or from jax.vmap, cannot be reshaped")
    scheme = with_axis(view.scheme, -1 if quantized_axis >= len(shape) - 1 else quantized_axis)
    if isinstance(scheme.block, tuple):
        old, new, side = view.scheme.moved(view.shape), scheme.moved(shape), scheme.block[0]
        if len(new) < 2 or (old[-2] != new[-2] and (old[-2] % side or new[-2] % side)):
            raise ValueError(f"{list(view.shape)} to {list(shape)} would cut a tile of {side} rows")

    specs = scheme.parts(shape, None, spec_of(view.parts.scales).dtype)
    parts = Parts(*[_reshaped(part, spec) for part, spec in zip(view.parts, specs, strict=True)])
    shared = shared_memory(view.parts, parts)
    if False in shared:  # a write must never reach some of the original's parts and not others
        return View(copied(parts) if True in shared else parts, scheme, shape, False)
    return View(parts, scheme, shape, view.shares_scale)


def _reshaped(part: Array | None, spec: Any) -> Array | None:
    return part if part is None or tuple(part.shape) == spec.shape else part.reshape(spec.shape)


def _resolved(shape: Shape, size: int) -> Shape:
    """`shape`, with its length in place of any -1."""
    known = prod([length for length in shape if length != -1])
    resolved = tuple([size // known if length == -1 and known else length for length in shape])
    if min([0, *resolved]) < 0 or prod(resolved) != size or shape.count(-1) > 1:
        raise ValueError(f"cannot reshape {size} values to {list(shape)}")
    return resolved


def copied(parts: Parts) -> Parts:
    return Parts(*[None if part is None else kind_of(part).copy(part) for part in parts])


def shared_memory(old: Parts, new: Parts) -> list[bool]:
    """For each part, whether the new one starts where the old one does. Traced ones count so."""
    pairs = [pair for pair in zip(old, new, strict=True) if pair[0] is not None]
    addresses = [[kind_of(part).address(part) for part in pair] for pair in pairs]
    return [first is None or second is None or first == second for first, second in addresses]
