"""Takes a source to its target. The scope of the target's scale picks the driver.

Whatever no driver can fuse takes the general path: the values go to scratch memory first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import TypeAlias

import numpy as np

from cuquant.core.arrays import Spec, ceil_div, next_power_of_two
from cuquant.core.checks import axis_index
from cuquant.core.formats import RUN_LENGTHS
from cuquant.cuda.elementwise import copy, drivers, sinks, slots
from cuquant.cuda.elementwise.drivers import PATCH_ROWS, VECTOR, WARP_VALUES, Source
from cuquant.cuda.elementwise.sinks import Quantization
from cuquant.cuda.runtime.params import Buffer, Struct, divider, instance, struct
from cuquant.cuda.runtime.plan import WARP, Kernel, Plan, matrix_of

Target: TypeAlias = Buffer | Quantization

RUN_WARPS = 8  # in a block of runs_with_zeros
ONE_BLOCK_VALUES = 8192  # up to here, one block finds a tensor's scale and encodes in one launch


def emit(plan: Plan, source: Source, target: Target) -> None:
    """Add the launches that store what `source` yields, or quantize it."""
    if isinstance(target, Buffer):
        if target.size:
            drivers.stream(plan, source, drivers.store(target))
        return None
    shape = target.spec.shape
    axis = axis_index(target.recipe.scheme.axis, len(shape))
    moved = target.recipe.scheme.moved(shape)
    if not target.spec.size or target.width == 1 or prod(shape[axis + 1 :]) == 1:
        cuts_rows = target.width < matrix_of(target.spec)[1]
        if moved != shape and not (source.pointwise if cuts_rows else source.flat):
            return _emit_unfused(plan, source, target)
        return _along_rows(plan, replace(source, spec=Spec(moved, source.spec.dtype)), target)
    return _along_columns(plan, source, target, axis)


@contextmanager
def dense_values(plan: Plan, target: Target) -> Iterator[Buffer]:
    """The general path: a buffer for an op to fill, which is then quantized if need be."""
    if isinstance(target, Buffer):
        yield target
    else:
        values = plan.scratch(*target.spec)
        yield values
        emit(plan, drivers.load(values), target)


def warp_sink(plan: Plan, target: Quantization) -> tuple[Struct, int] | None:
    """A sink that needs no first pass and no more than a warp, and the lanes that its blocks span.

    Fragments must then stand in lanes as their columns do in a block. Groups are not looked at.
    """
    block = target.recipe.scheme.block
    if isinstance(block, tuple) or (target.format.scaling.has_tensor_scale and target.is_computed):
        return None
    if not target.is_computed:
        lanes = block // VECTOR if isinstance(block, int) else 1
        return sinks.sink(plan, target, sinks.known_scaler(plan, target)), lanes
    if block == "tensor" or not target.width:
        return None
    length = target.width if isinstance(block, str) else min(block, target.width)
    if isinstance(block, int) and block <= WARP_VALUES:
        length = block
    if length > WARP_VALUES:
        return None
    lanes = next_power_of_two(ceil_div(length, VECTOR))
    scaler = sinks.scaler_in_lanes(target, lanes, ceil_div(target.width, length))
    return sinks.sink(plan, target, scaler), lanes


def _emit_unfused(plan: Plan, source: Source, target: Quantization) -> None:
    with dense_values(plan, target) as values:
        emit(plan, source, values)


def _runs_fit(source: Source, target: Quantization) -> bool:
    """Whether each scale block lies within one of a source's runs, or covers them all."""
    block = target.recipe.scheme.block
    if source.pieces == 1 or block == "tensor":
        return True
    if block == "row":
        return target.width > WARP_VALUES
    return isinstance(block, int) and block <= WARP_VALUES and source.run_length % block == 0


def _along_rows(plan: Plan, source: Source, target: Quantization) -> None:
    if not _runs_fit(source, target):
        return _emit_unfused(plan, source, target)
    groups = None
    if target.groups is not None:
        counts = plan.on_device(target.groups)
        groups = slots.find_groups(plan, counts, source.matrix[0])
        source = drivers.padded(source, groups.end)
        if target.parts.groups is not None:
            copy.copy(plan, counts, target.parts.groups)

    block, widest = target.recipe.scheme.block, target.widest_block
    flat, by_index = target.recipe.scheme.joins_rows(target.width), target.is_by_index
    if found := warp_sink(plan, target):
        sink, lanes = found
        flat = flat or (widest == "row" and target.width == lanes * VECTOR)
        by_index = by_index and not target.is_computed  # a computed scale needs its row's lanes
        return drivers.stream(plan, source, sink, flat=flat, lanes=lanes, by_index=by_index)

    if not target.recipe.scheme.symmetric:
        return _long_runs_with_zeros(plan, source, target, flat)

    on_chip = sinks.local_scaler(target, sinks.FROM_DRIVER)
    if isinstance(block, tuple) and source.spec.size:
        scaler = on_chip if widest == block else _wide_scaler(plan, source, target, groups)
        return drivers.tiles(plan, source, sinks.sink(plan, target, scaler), block)
    if not isinstance(widest, str):
        if isinstance(widest, int) and source.spec.size:
            drivers.rows(plan, source, sinks.sink(plan, target, on_chip), widest)
        return None
    if widest == "row" and 0 < target.width <= drivers.longest_held_row(
        plan.device, source, by_index
    ):
        return drivers.rows(plan, source, sinks.sink(plan, target, on_chip), by_index=by_index)
    if widest == "tensor" and flat and source.flat and 0 < source.spec.size <= ONE_BLOCK_VALUES:
        one_row = replace(source, spec=Spec((source.spec.size,), source.spec.dtype))
        if source.spec.size <= drivers.longest_held_row(plan.device, one_row, by_index):
            return drivers.rows(plan, one_row, sinks.sink(plan, target, on_chip), by_index=by_index)

    sink = sinks.sink(plan, target, _wide_scaler(plan, source, target, groups))
    lanes = block // VECTOR if isinstance(block, int) else 1
    return drivers.stream(plan, source, sink, flat=flat, lanes=lanes, by_index=by_index)


def _long_runs_with_zeros(plan: Plan, source: Source, target: Quantization, flat: bool) -> None:
    """`drivers.rows` finds only an amax, and a zero point needs the extreme on each side."""
    block, (rows, width) = target.recipe.scheme.block, source.matrix
    length = min(block, width) if isinstance(block, int) else width
    if source.pieces > 1 or not source.spec.size or length > max(RUN_LENGTHS):
        sink = sinks.sink(plan, target, _wide_scaler(plan, source, target))
        return drivers.stream(plan, source, sink, flat=flat)

    sink = sinks.sink(plan, target, sinks.zeros_from_driver(target))
    per_row = ceil_div(width, length)
    shape = struct(
        "RunsShape", rows=rows, width=width, per_row=divider(per_row), length=np.int32(length)
    )
    files = ("quantize/runs_with_zeros.cu", *filter(None, [source.header]))
    name = instance("runs_with_zeros", source.struct, sink, source.is_aligned, WARP * RUN_WARPS)
    blocks = ceil_div(rows * per_row, RUN_WARPS)
    return plan.launch(Kernel(files, name), blocks, (WARP, RUN_WARPS), source.struct, sink, shape)


def _wide_scaler(
    plan: Plan,
    source: Source,
    target: Quantization,
    groups: slots.Groups | None = None,
    split: tuple[int, int] | None = None,
) -> Struct:
    """The scaler of a scale whose values are never all on chip. A computed one costs a first pass.

    `split` is that of the transpose between the source and the scales' blocks, if there is one.
    """
    if not target.is_computed:
        return sinks.known_scaler(plan, target)
    shape, scheme, widest = target.spec.shape, target.recipe.scheme, target.widest_block
    parts = scheme.parts(shape, target.groups.spec if target.groups else None, target.spec.dtype)
    count = (parts.tensor_scale or parts.scales).size
    each = slots.of_block(widest, scheme.moved(shape), groups)
    measure, scaler = sinks.two_passes(plan, target, count, each)
    if split is None or widest == "tensor":
        flat = widest == "tensor"
        drivers.stream(plan, source, measure, flat=flat, backwards=True, by_index=flat)
    else:
        drivers.transpose(plan, source, measure, split)
    return scaler


def _may_take_two_passes(target: Quantization) -> bool:
    """A first pass finds float scales. Scale bytes need their whole block on chip."""
    scaling = target.format.scaling
    if scaling.has_tensor_scale:
        return not isinstance(target.recipe.scheme.block, tuple)
    return scaling.byte_type is None


def _along_columns(plan: Plan, source: Source, target: Quantization, axis: int) -> None:
    shape, scheme = target.spec.shape, target.recipe.scheme
    if source.pieces > 1 or not (source.flat or axis == len(shape) - 2):
        return _emit_unfused(plan, source, target)
    split, returns = (axis, axis + 1), target.round_trip is not None

    found = warp_sink(plan, target)
    if found and found[1] * VECTOR <= PATCH_ROWS:
        return drivers.transpose(plan, source, found[0], split, returns=returns)
    # Only a plain load is sure to yield zeros past the matrix's edge, where no amax has a slot.
    if _may_take_two_passes(target) and (source.pointwise or target.widest_block == "tensor"):
        sink = sinks.sink(plan, target, _wide_scaler(plan, source, target, split=split))
        return drivers.transpose(plan, source, sink, split, returns=returns)

    turned = plan.scratch(scheme.moved(shape), target.spec.dtype)
    drivers.transpose(plan, source, drivers.store(turned), split)
    if target.round_trip is None:
        return _along_rows(plan, drivers.load(turned), target)
    _along_rows(plan, drivers.load(turned), replace(target, round_trip=turned))
    back = (axis, len(shape) - 1)
    return drivers.transpose(plan, drivers.load(turned), drivers.store(target.round_trip), back)
