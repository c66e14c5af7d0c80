"""Plans hadamard. The length of a run, its axis and any quantizer pick the kernel."""

from dataclasses import replace

from cuquant.core.arrays import next_power_of_two
from cuquant.core.checks import axis_index
from cuquant.core.options import HadamardOptions
from cuquant.cuda.elementwise import drivers, fusion, sinks, slots
from cuquant.cuda.elementwise.drivers import PATCH_BYTES, PATCH_ROWS, VECTOR, WARP_VALUES, Source
from cuquant.cuda.elementwise.fusion import Target
from cuquant.cuda.elementwise.sinks import Quantization
from cuquant.cuda.hadamard import tiles as hadamard_tiles
from cuquant.cuda.hadamard.factors import Factors, constant, plan_signs
from cuquant.cuda.hadamard.tiles import Runs
from cuquant.cuda.on_chip import around_axis, fused_sink, quantized_axis
from cuquant.cuda.runtime.params import Buffer, Struct, struct
from cuquant.cuda.runtime.plan import Plan

_SHORT = "hadamard/short.cuh"


def hadamard(
    plan: Plan,
    options: HadamardOptions,
    x: Buffer,
    signs: Buffer | None,
    scale: Buffer | None,
    target: Target,
) -> None:
    if not x.size:
        return fusion.emit(plan, drivers.load(x), target)
    outer, whole, inner = around_axis(x.shape, options.axis)
    length = options.block or whole
    runs = Runs(outer * whole // length, length, inner)
    factors = Factors(
        plan_signs(plan, signs, next_power_of_two(length)),
        options.transpose and signs is not None,
        constant(options.scale) if scale is None else plan.scalar(scale),
    )
    axis = axis_index(options.axis, len(x.shape)) - max(len(x.shape), 1)
    if isinstance(target, Quantization) and _fuse(plan, runs, factors, x, target, axis):
        return None
    with fusion.dense_values(plan, target) as y:
        return _transform(plan, runs, factors, x, y)


def _transform(plan: Plan, runs: Runs, factors: Factors, x: Buffer, y: Buffer) -> None:
    if _fits_a_warp(runs):
        fusion.emit(plan, _source(runs, factors, x), y)
    elif tiling := _tiling(plan, runs):
        hadamard_tiles.in_one_pass(plan, tiling, factors, x, drivers.store(y))
    elif runs.inner == 1:
        hadamard_tiles.in_two_passes(plan, runs, factors, x, y)
    else:  # columns too long for a tile become rows, and then columns again
        columns = drivers.load(x.reshape(*runs))
        rows = plan.scratch((runs.number, runs.inner, runs.length), x.dtype)
        drivers.transpose(plan, columns, drivers.store(rows), (1, 2))
        _transform(plan, Runs(runs.number * runs.inner, runs.length, 1), factors, rows, rows)
        drivers.transpose(plan, drivers.load(rows), drivers.store(y), (1, 2))


def _fits_a_warp(runs: Runs) -> bool:
    return runs.inner == 1 and runs.length <= WARP_VALUES and not runs.is_padded


def _source(runs: Runs, factors: Factors, x: Buffer) -> Source:
    fields = struct("Hadamard", x.dtype, runs.bits, factors.struct, array=x, factors=factors.struct)
    return Source(fields, x.spec, drivers.vector_words(x.dtype), flat=True, header=_SHORT)


def _tiling(plan: Plan, runs: Runs) -> hadamard_tiles.Tiling | None:
    along = hadamard_tiles.along_rows if runs.inner == 1 else hadamard_tiles.along_columns
    return along(plan.device, runs)


def _fuse(
    plan: Plan, runs: Runs, factors: Factors, x: Buffer, target: Quantization, axis: int
) -> bool:
    """Transform straight into the quantizer, if some kernel can. `axis` counts from the end."""
    if runs.inner > 1 and quantized_axis(target) == axis:
        return _fuse_down_columns(plan, runs, factors, x, target, len(x.shape) + axis)
    # Sinks must see the array's own rows.
    if axis != (-1 if runs.inner == 1 else -2):
        return False
    if _fits_a_warp(runs):
        if fits := _drivers_keep_runs(runs.length, target):
            fusion.emit(plan, _source(runs, factors, x), target)
        return fits
    is_flat = runs.inner == 1 and not runs.is_padded
    tiling = _tiling(plan, runs)
    if tiling is None or (is_flat and not target.recipe.scheme.joins_rows(target.width)):
        return False
    if sink := fused_sink(plan, target, tiling.span):
        hadamard_tiles.in_one_pass(plan, tiling, factors, x, sink)
    return sink is not None


def _drivers_keep_runs(length: int, target: Quantization) -> bool:
    """Whether a run stays within neighbouring lanes, whichever driver the quantizer takes."""
    if quantized_axis(target) != -1:
        return target.width > 1 and length <= PATCH_BYTES // target.spec.dtype.itemsize
    return length <= PATCH_ROWS or not isinstance(target.recipe.scheme.block, tuple)


def _fuse_down_columns(
    plan: Plan, runs: Runs, factors: Factors, x: Buffer, target: Quantization, axis: int
) -> bool:
    """The transposing driver lays columns across lanes, where the sink transforms them."""
    if runs.is_padded or runs.length > PATCH_ROWS:
        return False

    def transpose_into(sink: Struct) -> None:
        own = factors.struct
        outer = struct("HadamardInto", sink, runs.bits, own, sink=sink, factors=own)
        drivers.transpose(plan, replace(drivers.load(x), header=_SHORT), outer, (axis, axis + 1))

    found = fusion.warp_sink(plan, target)
    if found and found[1] * VECTOR <= PATCH_ROWS:
        transpose_into(found[0])
        return True
    if target.widest_block != "tensor" or isinstance(target.recipe.scheme.block, tuple):
        return False
    measure, scaler = sinks.two_passes(plan, target, 1, slots.of_block("tensor", x.shape))
    transpose_into(measure)
    transpose_into(sinks.sink(plan, target, scaler))
    return True
