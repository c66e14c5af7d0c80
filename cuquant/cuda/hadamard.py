"""Plans hadamard. The length of a run, and its axis, pick the kernel."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from cuquant.arrays import FLOAT32, UINT32, DType, ceil_div, next_power_of_two
from cuquant.checks import axis_index
from cuquant.cuda import drivers, routing, sinks, slots
from cuquant.cuda.drivers import PATCH_BYTES, PATCH_ROWS, VECTOR, WARP_VALUES, Source
from cuquant.cuda.hadamard_factors import NO_SIGNS, constant, factors, plan_signs
from cuquant.cuda.lookahead import NO_LOOKAHEAD, lookahead
from cuquant.cuda.params import Buffer, Field, Struct, divider, offset_pointer, struct
from cuquant.cuda.plan import Device, Plan, kernel
from cuquant.cuda.routing import Target
from cuquant.cuda.sinks import Quantization
from cuquant.cuda.softmax import REGISTERS, around_axis

if TYPE_CHECKING:
    from cuquant.ops.hadamard import HadamardOptions

# Sizes are in bits of an index, as in tiles.cu.
VECTOR_BITS = 3
LINE_BITS = 6  # the lowest place
WARP_BITS = 8  # the highest first place
THREAD_BITS = 7  # a block has at least this many
HELD_BITS = 3  # at most
BLOCK_BITS = 15  # at most
OVERLAPPING_BITS = 14  # a block of up to this many shares its multiprocessor
NARROWEST_BAND_BITS = 4
SPARE_WORDS = 40  # the registers that a thread needs beside its values
CHUNK_VALUES = 2**22  # that wait in float32 between two passes, few enough to stay in L2
LOOKAHEAD_BYTES = 2**23  # about what the multiprocessors hold at once


class Tile(NamedTuple):
    """The template arguments of `Tile` in tiles.cu."""

    first: int
    end: int
    place: int
    held_bits: int
    block_bits: int
    cluster_bits: int = 0

    @property
    def bits(self) -> int:
        return self.block_bits + self.cluster_bits

    @property
    def shared_bytes(self) -> int:
        return FLOAT32.itemsize << self.block_bits if self.end > self.place + self.held_bits else 0


@dataclass(frozen=True)
class Transform:
    """`runs` runs of `length` positions, each position `inner` values wide."""

    runs: int
    length: int
    inner: int
    signs: Struct
    transposed: bool
    scale: Struct

    @property
    def bits(self) -> int:
        return (self.length - 1).bit_length()

    @property
    def is_padded(self) -> bool:
        return self.length != 1 << self.bits

    @property
    def factors(self) -> Struct:
        return factors(self.signs, self.transposed, self.scale)


def hadamard(
    plan: Plan,
    options: "HadamardOptions",
    x: Buffer,
    signs: Buffer | None,
    scale: Buffer | None,
    target: Target,
) -> None:
    if not x.size:
        return routing.emit(plan, drivers.load(x), target)
    outer, whole, inner = around_axis(x.shape, options.axis)
    length = options.block or whole
    transform = Transform(
        outer * whole // length,
        length,
        inner,
        plan_signs(plan, signs, next_power_of_two(length)),
        options.transpose and signs is not None,
        constant(options.scale) if scale is None else plan.scalar(scale),
    )
    axis = axis_index(options.axis, len(x.shape))
    if inner == 1:
        return _along_rows(plan, transform, x, target, axis >= len(x.shape) - 1)
    return _along_columns(plan, transform, x, target, axis)


def _quantized_axis(target: Quantization) -> int:
    return axis_index(target.recipe.scheme.axis, len(target.spec.shape))


def _is_along_rows(target: Quantization) -> bool:
    return _quantized_axis(target) >= len(target.spec.shape) - 1


def _along_rows(plan: Plan, transform: Transform, x: Buffer, target: Target, is_last: bool) -> None:
    is_short = transform.length <= WARP_VALUES and not transform.is_padded
    if isinstance(target, Quantization) and not (
        is_last and (not is_short or _drivers_keep_runs(transform.length, target))
    ):
        with routing.dense_values(plan, target) as values:
            return _along_rows(plan, transform, x, values, is_last)

    if is_short:
        own = transform.factors
        fields = struct("Hadamard", x.dtype, transform.bits, own, array=x, factors=own)
        words = drivers.vector_words(x.dtype)
        source = Source(fields, x.spec, words, flat=True, header="hadamard/short.cuh")
        return routing.emit(plan, source, target)

    bits = max(transform.bits, VECTOR_BITS)
    tile = row_tile(plan.device, bits, x.dtype)
    if tile is None:
        with routing.dense_values(plan, target) as values:
            return _in_two_passes(plan, transform, x, values)
    layout = _rows_layout(transform, transform.runs, 0, 0, tile.bits)
    tiles = ceil_div(transform.runs << bits, 1 << tile.bits)
    fuses = isinstance(target, Quantization) and (
        transform.length % VECTOR == 0
        if transform.is_padded
        else target.recipe.scheme.joins_rows(target.width)
    )
    band_bits = min(bits, tile.place) if fuses else None
    return _one_pass(plan, transform, x, target, tile, tiles, layout, band_bits)


def _drivers_keep_runs(length: int, target: Quantization) -> bool:
    """Whether a run stays within neighbouring lanes, whichever driver the quantizer takes."""
    if not _is_along_rows(target):
        return target.width > 1 and length <= PATCH_BYTES // target.spec.dtype.itemsize
    return length <= PATCH_ROWS or not isinstance(target.recipe.scheme.block, tuple)


def _along_columns(plan: Plan, transform: Transform, x: Buffer, target: Target, axis: int) -> None:
    if isinstance(target, Quantization) and _fuse_columns(plan, transform, x, target, axis):
        return
    bits, inner = transform.bits, transform.inner
    found = column_tile(plan.device, bits, inner)
    if found is None:
        with routing.dense_values(plan, target) as values:
            _by_transposing(plan, transform, x, values)
        return
    bands = ceil_div(inner, 1 << found.first)
    row_bits = found.bits - found.first
    layout = struct(
        "AlongColumns",
        *(bits, row_bits, found.first, inner % VECTOR == 0),
        runs=transform.runs,
        length=transform.length,
        width=inner,
        bands=divider(bands),
    )
    tiles = ceil_div(transform.runs << bits, 1 << row_bits) * bands
    band_bits = (
        min(found.first, found.place) if x.shape[-1] == inner and inner % VECTOR == 0 else None
    )
    _one_pass(plan, transform, x, target, found, tiles, layout, band_bits)


def _fuse_columns(
    plan: Plan, transform: Transform, x: Buffer, target: Quantization, axis: int
) -> bool:
    """Transform and quantize down the same columns as the driver transposes them, if that fits."""
    if _quantized_axis(target) != axis or transform.is_padded or transform.length > PATCH_ROWS:
        return False
    own = transform.factors

    def transpose_into(sink: Struct) -> None:
        outer = struct("HadamardInto", sink, transform.bits, own, sink=sink, factors=own)
        source = replace(drivers.load(x), header="hadamard/short.cuh")
        drivers.transpose(plan, source, outer, (axis, axis + 1))

    found = routing.warp_sink(plan, target)
    if found and found[1] * VECTOR <= PATCH_ROWS:
        transpose_into(found[0])
        return True
    if target.widest_block != "tensor" or isinstance(target.recipe.scheme.block, tuple):
        return False
    peaks, whole = plan.zeros((2,), UINT32), slots.of_block("tensor", x.shape)
    transpose_into(struct("Measure", whole, peaks=peaks, slots=whole))
    transpose_into(sinks.sink(plan, target, sinks.measured_scaler(target, peaks, whole)))
    return True


def _largest_block_bits(device: Device) -> int:
    return min((device.shared_bytes // FLOAT32.itemsize).bit_length() - 1, BLOCK_BITS)


def _tile(first: int, end: int, cluster_bits: int = 0) -> Tile:
    """Small tiles hide their shuffles behind other blocks. Large ones do better with moves."""
    block_bits = end - cluster_bits
    held_bits = HELD_BITS if block_bits >= OVERLAPPING_BITS else HELD_BITS - 1
    highest = LINE_BITS if held_bits == HELD_BITS else WARP_BITS
    place = max(min(end - held_bits, highest), first, LINE_BITS)
    least = VECTOR_BITS + held_bits + THREAD_BITS
    return Tile(first, end, place, held_bits, max(block_bits, least), cluster_bits)


def row_tile(device: Device, bits: int, dtype: DType) -> Tile | None:
    """A tile that holds whole runs of 2^bits, if the chip has room for one."""
    largest = _largest_block_bits(device)
    if bits <= largest:
        return _tile(0, bits)
    if not device.has_clusters or bits > largest + HELD_BITS:
        return None
    return _tile(0, bits, min(bits - OVERLAPPING_BITS, HELD_BITS))


def column_tile(device: Device, bits: int, inner: int) -> Tile | None:
    """As `row_tile`. Its first stage is the number of bits in its band of columns."""
    needed = max((inner - 1).bit_length(), VECTOR_BITS)
    preferred = min(max(WARP_BITS + 2 - bits, LINE_BITS), WARP_BITS, needed)
    band = min(preferred, max(OVERLAPPING_BITS - bits, NARROWEST_BAND_BITS))
    return _tile(band, band + bits) if band + bits <= _largest_block_bits(device) else None


def _rows_layout(
    transform: Transform,
    runs: int,
    row_bits: int,
    band_bits: int,
    column_bits: int,
    lengths: tuple[int, int] | None = None,
) -> Struct:
    input_length, output_length = lengths or (transform.length, transform.length)
    return struct(
        "AlongRows",
        *(max(transform.bits, VECTOR_BITS), row_bits, band_bits, column_bits),
        *(transform.is_padded, transform.length % VECTOR == 0),
        runs=runs,
        input_length=input_length,
        output_length=output_length,
    )


def _one_pass(
    plan: Plan,
    transform: Transform,
    x: Buffer,
    target: Target,
    tile: Tile,
    tiles: int,
    layout: Struct,
    band_bits: int | None,
) -> None:
    """A quantizer is fused if its blocks fit in 2^band_bits, which lanes hold side by side."""
    ahead = NO_LOOKAHEAD
    if transform.inner == 1 and tile.bits > OVERLAPPING_BITS and x.dtype != FLOAT32:
        ahead = lookahead(x, tiles << tile.cluster_bits, LOOKAHEAD_BYTES)
    arguments = (tile, tiles, layout, transform.factors, x, x.dtype, x.dtype)
    if isinstance(target, Quantization) and band_bits and not tile.cluster_bits:
        found = routing.warp_sink(plan, target)
        is_plain = target.groups is None and _is_along_rows(target)
        if found and is_plain and found[1] * VECTOR <= 1 << band_bits:
            return _launch(plan, *arguments, found[0], ahead)
    with routing.dense_values(plan, target) as values:
        return _launch(plan, *arguments, drivers.store(values), ahead)


def _in_two_passes(plan: Plan, transform: Transform, x: Buffer, y: Buffer) -> None:
    """The low stages of a chunk of runs go to scratch memory, and the high ones come from there."""
    bits, length = transform.bits, transform.length
    low_bits = max(bits - 2 * HELD_BITS, 12)
    high_bits = bits - low_bits
    low = _tile(0, low_bits)
    band = WARP_BITS if high_bits <= HELD_BITS else LINE_BITS
    high = _tile(band, band + high_bits)
    signs = transform.signs
    before = factors(NO_SIGNS if transform.transposed else signs, False, constant(1.0))
    after = factors(signs if transform.transposed else NO_SIGNS, True, transform.scale)

    # A chunk stays small beside the operands.
    per_chunk = max(min(CHUNK_VALUES, x.size // 32 + CHUNK_VALUES // 2) >> bits, 1)
    per_chunk = min(per_chunk, transform.runs)
    sums = plan.scratch((per_chunk, 1 << bits), FLOAT32)
    for first in range(0, transform.runs, per_chunk):
        runs = min(per_chunk, transform.runs - first)
        layout = _rows_layout(transform, runs, 0, 0, low.bits, (length, 1 << bits))
        source, tiles = offset_pointer(x, first * length), runs << (bits - low.bits)
        _launch(plan, low, tiles, layout, before, source, x.dtype, FLOAT32, drivers.store(sums))

        row_bits, band_bits = high.bits - band, low_bits - band
        layout = _rows_layout(transform, runs, row_bits, band_bits, band, (1 << bits, length))
        sink = struct("Store", y.dtype, array=offset_pointer(y, first * length))
        tiles = ceil_div(runs << high_bits, 1 << row_bits) << band_bits
        _launch(plan, high, tiles, layout, after, sums, FLOAT32, y.dtype, sink)


def _by_transposing(plan: Plan, transform: Transform, x: Buffer, y: Buffer) -> None:
    """Columns too long for a tile become rows, and then columns again."""
    runs, length, inner = transform.runs, transform.length, transform.inner
    rows = plan.scratch((runs, inner, length), x.dtype)
    columns = drivers.load(x.reshape(runs, length, inner))
    drivers.transpose(plan, columns, drivers.store(rows), (1, 2))
    _along_rows(plan, replace(transform, runs=runs * inner, inner=1), rows, rows, True)
    drivers.transpose(plan, drivers.load(rows), drivers.store(y), (1, 2))


def _launch(
    plan: Plan,
    tile: Tile,
    tiles: int,
    layout: Struct,
    own: Struct,
    source: Field,
    source_type: DType,
    result_type: DType,
    sink: Struct,
    ahead: Struct = NO_LOOKAHEAD,
) -> None:
    threads = 1 << (tile.block_bits - tile.held_bits - VECTOR_BITS)
    resident = max(REGISTERS // threads // ((VECTOR << tile.held_bits) + SPARE_WORDS), 1)
    types = (source_type, result_type, struct("Tile", *tile), layout, own, sink)
    plan.launch(
        kernel("hadamard/tiles.cu", "hadamard_tiles", *types, resident),
        tiles << tile.cluster_bits,
        threads,
        *(source, layout, own, sink, ahead),
        shared_bytes=tile.shared_bytes,
        cluster=1 << tile.cluster_bits,
    )
