"""concatenate and stack, and the NumPy functions that take a `QuantizedArray`.

Joining copies codes as they are, and repeats scales until all the arrays have the same blocks.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cuquant.core.arrays import HOST, Array, Shape, ceil_div, device_name
from cuquant.core.checks import axis_index, blame, integer
from cuquant.core.formats import FORMATS, INT4_ZERO, PART_NAMES, Block, Parts, Scheme
from cuquant.interop import find_kind, kind_of, spec_of, to_host
from cuquant.interop.kind import TRACED
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.operators import implements


@implements("concatenate")
def concatenate(arrays: Iterable[QuantizedArray], axis: int = 0) -> QuantizedArray:
    """Join quantized arrays along an axis. No value changes. `numpy.concatenate` calls this.

    Per-tensor scales that differ become per-row scales, and tiles that would not line up become
    1-D blocks. Scales on a GPU are not read, so there they differ unless they are the same array.

    Parameters
    ----------
    arrays : QuantizedArrays
        Of one format, dtype and device, quantized along the same axis, without `groups`.
    axis : int
        If it is the quantized axis, each array but the last must end on a whole scale block, and
        all must have the same per-row or per-tensor scales, if any.

    Examples
    --------
    >>> from cuquant import dequantize, quantize
    >>> q = concatenate([quantize([[127.0, 1.0]], "int8"), quantize([[254.0, 2.0]], "int8")])
    >>> q.block, dequantize(q).tolist()
    ('row', [[127.0, 1.0], [254.0, 2.0]])
    """
    axis = integer("concatenate", "axis", axis)
    with blame("concatenate"):
        pieces = _checked(arrays)
        axis = axis_index(axis, pieces[0].ndim)
        _check_shapes(pieces, axis)
        return _join(pieces, axis)


@implements("stack")
def stack(arrays: Iterable[QuantizedArray], axis: int = 0) -> QuantizedArray:
    """Join quantized arrays of one shape along a new axis, as `concatenate` would.

    Parameters
    ----------
    arrays : QuantizedArrays
        Of one format, dtype and device, quantized along the same axis, without `groups`.
    axis : int
        The position of the new axis in the result.
    """
    axis = integer("stack", "axis", axis)
    with blame("stack"):
        pieces = _checked(arrays)
        _check_shapes(pieces, None)
        axis = axis_index(axis, pieces[0].ndim + 1)
        return _join([_with_new_axis(q, axis) for q in pieces], axis)


@implements("array_equal")
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Compares dequantized values, on the host."""
    return np.array_equal(_host_values(a1), _host_values(a2), equal_nan)


def _host_values(value: Any) -> Any:
    value = value.astype(value.dtype) if isinstance(value, QuantizedArray) else value
    return value if find_kind(value) is None else to_host(value)


implements("array_equiv")(lambda a1, a2: np.array_equiv(_host_values(a1), _host_values(a2)))
implements("copy")(QuantizedArray.copy)
implements("reshape")(lambda q, shape: q.reshape(shape))


def _checked(arrays: Iterable[QuantizedArray]) -> list[QuantizedArray]:
    pieces = list(arrays)
    if not pieces:
        raise ValueError("needs at least one array")
    first = pieces[0]
    for index, q in enumerate(pieces):
        name = f"arrays[{index}]"
        if not isinstance(q, QuantizedArray):
            raise TypeError(f"{name} must be a QuantizedArray, not {type(q).__name__}")
        if not q.ndim or q.groups is not None:
            raise ValueError(f"{name} must have at least one axis, and no groups: {q!r}")
        if q.axis != first.axis:
            raise ValueError(f"{name} is quantized along axis {q.axis}, and arrays[0] {first.axis}")
        if (q.format, q.dtype.num) != (first.format, first.dtype.num):
            raise ValueError(
                f"arrays must have one format and dtype, but arrays[0] is {first.format} of "
                f"{first.dtype} and {name} is {q.format} of {q.dtype}"
            )
        for part in q.parts:
            if part is not None and not _is_host_scalar(part):
                _check_beside(first.data, part, name)
    return pieces


def _check_shapes(arrays: list[QuantizedArray], free_axis: int | None) -> None:
    first = arrays[0]
    for q in arrays:
        pairs = enumerate(zip(first.shape, q.shape, strict=False))
        if q.ndim != first.ndim or any(a != b and axis != free_axis for axis, (a, b) in pairs):
            raise ValueError(f"shapes {list(first.shape)} and {list(q.shape)} do not fit together")


def _is_host_scalar(part: Array) -> bool:
    return not part.ndim and kind_of(part).device(part) == HOST


def _check_beside(data: Array, part: Array, name: str) -> None:
    kind = kind_of(data)
    if kind_of(part) is not kind:
        raise TypeError(
            f"parts must be of one kind, but arrays[0] has {type(data)} and {name} has "
            f"{type(part)}; convert them with .map"
        )
    ours, theirs = kind.device(data), kind.device(part)
    if ours != theirs and TRACED not in (ours, theirs):
        raise ValueError(
            f"arrays[0] is on {device_name(ours)} and a part of {name} is on "
            f"{device_name(theirs)}; they must be on one device"
        )


def _with_new_axis(q: QuantizedArray, axis: int) -> QuantizedArray:
    if isinstance(q.block, tuple):
        quantized_axis = axis_index(q.axis, q.ndim)
        if axis - (axis > quantized_axis) == q.ndim - 1:  # the new axis would part a tile's rows
            scheme = Scheme(q.format, q.block[1], q.axis)
            with kind_of(q.data).namespace(q.data) as xp:
                parts = _parts_under(xp, q, scheme, widens=False)
            q = QuantizedArray.from_parts(parts, scheme, (q.shape, q.dtype))
    return q[(*[slice(None)] * axis, None)]


def _join(arrays: list[QuantizedArray], axis: int) -> QuantizedArray:
    first, quantized_axis = arrays[0], axis_index(arrays[0].axis, arrays[0].ndim)
    # The parts have the quantized axis last.
    part_axis = first.ndim - 1 if axis == quantized_axis else axis - (axis > quantized_axis)
    scheme = _common_scheme(arrays, part_axis)
    with kind_of(first.data).namespace(first.data) as xp:
        widens = any(spec_of(q.scales).dtype.num != spec_of(first.scales).dtype.num for q in arrays)
        pieces = [_parts_under(xp, q, scheme, widens) for q in arrays]
        shared = _check_columns_join(arrays, scheme) if axis == quantized_axis else []
        parts = [
            _joined(
                xp, [piece[slot] for piece in pieces[: 1 if name in shared else None]], part_axis
            )
            for slot, name in enumerate(PART_NAMES)
        ]
    length = sum([q.shape[axis] for q in arrays])
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return QuantizedArray.from_parts(parts, scheme, (shape, first.dtype))


def _joined(xp: Any, parts: list[Array], axis: int) -> Array | None:
    if parts[0] is None:
        return None
    if not parts[0].ndim:  # they are all equal
        return kind_of(parts[0]).copy(parts[0])
    return xp.concatenate(parts, axis)


def _common_scheme(arrays: list[QuantizedArray], part_axis: int) -> Scheme:
    """The largest blocks that can hold every array's scales."""
    first = arrays[0]
    row_scaled = first.tensor_scale is not None and (
        first.scheme.row_scaled or not _are_same([q.tensor_scale for q in arrays])
    )
    block: Block = first.block
    keeps_block = all(q.block == block for q in arrays)
    if keeps_block and block == "tensor":
        keeps_block = _are_same([q.scales for q in arrays])
    elif keeps_block and isinstance(block, tuple):
        heights = [q.data.shape[-2] for q in arrays[:-1] if part_axis == first.ndim - 2]
        keeps_block = all(height % block[0] == 0 for height in heights) and not row_scaled
    if not keeps_block:
        sizes = [_block_length(q.block) for q in arrays if not isinstance(q.block, str)]
        block = min(sizes) if sizes else "row"
    symmetric = all(q.zero_points is None for q in arrays)
    return Scheme(first.format, block, first.axis, row_scaled, symmetric)


def _block_length(block: Block) -> int:
    return block[1] if isinstance(block, tuple) else int(block)


def _are_same(parts: list[Array | None]) -> bool:
    """Whether they hold the same values, as far as is known without waiting for a GPU."""
    if all(part is parts[0] for part in parts):
        return True
    if any(part is None or kind_of(part).device(part) != HOST for part in parts):
        return False
    return len({(spec_of(part), to_host(part).tobytes()) for part in parts}) == 1


def _check_columns_join(arrays: list[QuantizedArray], scheme: Scheme) -> list[str]:
    """For a join along the quantized axis. Returns the per-row parts, which all arrays share."""
    shared = ["tensor_scale"] if scheme.row_scaled else []
    shared += ["scales", "zero_points"] if scheme.block == "row" else []
    if not all(_are_same([getattr(q, name) for q in arrays]) for name in shared):
        raise ValueError(
            "arrays with per-row or per-tensor scales of their own cannot be joined along their "
            "quantized axis"
        )
    per_byte = 8 // FORMATS[scheme.format].element.bits
    unit = per_byte if isinstance(scheme.block, str) else _block_length(scheme.block)
    for q in arrays[:-1]:
        if q.shape[q.axis] % unit:
            raise ValueError(
                "along the quantized axis, each array but the last must end on a whole scale "
                f"block and byte, and {q.shape[q.axis]} is not a multiple of {unit}"
            )
    return shared


def _parts_under(xp: Any, q: QuantizedArray, scheme: Scheme, widens: bool) -> Parts:
    """The parts of `q` as `scheme` lays them out. If it `widens`, scales become float32."""
    scales, tensor_scale, zero_points = _beside(xp, q.scales, q.data), None, None
    shape = q.scheme.moved(q.shape)
    if widens:
        scales = xp.asarray(scales, dtype=xp.float32)
    scales = _refined(xp, scales, shape, q.block, scheme.block)
    if q.tensor_scale is not None:
        tensor_scale = _beside(xp, q.tensor_scale, q.data)
        if scheme.row_scaled:
            tensor_scale = xp.broadcast_to(tensor_scale, (*shape[:-1], 1))
    if q.zero_points is not None:
        zero_points = _refined(xp, q.zero_points, shape, q.block, scheme.block)
    elif not scheme.symmetric:
        zero_points = xp.full_like(scales, INT4_ZERO, dtype=xp.uint8)
    return Parts(q.data, scales, tensor_scale, None, zero_points)


def _beside(xp: Any, scale: Array, data: Array) -> Array:
    """`scale` of the kind and on the device of `data`, if it is a number kept on the host."""
    kind = kind_of(data)
    if not _is_host_scalar(scale) or (kind_of(scale) is kind and kind.device(data) == HOST):
        return scale
    zero_on_device = data[..., :0].sum()
    return xp.full_like(zero_on_device, float(scale), dtype=xp.float32)


def _refined(xp: Any, scales: Array, shape: Shape, block: Block, finer: Block) -> Array:
    """One scale for each `block`, repeated to one for each `finer` row or run."""
    if block == finer:
        return scales
    columns = 1 if finer == "row" else ceil_div(shape[-1], _block_length(finer))
    if isinstance(block, tuple):
        scales = _repeat(xp, scales, len(shape) - 2, block[0], shape[-2])
    if not isinstance(block, str):
        times = _block_length(block) // _block_length(finer)
        scales = _repeat(xp, scales, len(shape) - 1, times, columns)
    return xp.broadcast_to(scales, (*shape[:-1], columns))


def _repeat(xp: Any, array: Array, axis: int, times: int, length: int) -> Array:
    """The first `length` along `axis` of NumPy's `repeat`, which torch has under another name."""
    before, count, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    column = array.reshape(*before, count, 1, *after)
    repeated = xp.broadcast_to(column, (*before, count, times, *after))
    return repeated.reshape(*before, count * times, *after)[
        (slice(None),) * axis + (slice(length),)
    ]
