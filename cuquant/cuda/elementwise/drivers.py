"""Plans the drivers: the kernels that carry pieces from a source to a sink."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from cuquant.core.arrays import (
    INT64,
    UINT32,
    DType,
    Shape,
    Spec,
    ceil_div,
    next_power_of_two,
    round_up,
)
from cuquant.cuda.elementwise import slots
from cuquant.cuda.runtime.params import (
    Buffer,
    Derived,
    Struct,
    TemplateArgument,
    divider,
    instance,
    struct,
)
from cuquant.cuda.runtime.plan import WARP, Device, Kernel, Plan, matrix_of

VECTOR = 8  # values in a fragment
WARP_VALUES = WARP * VECTOR
PATCH_ROWS = 128
PATCH_BYTES = 256  # across a transposed patch

STREAM_THREADS = 256
STREAM_WORDS = 16  # that a thread has in flight
STREAM_UNROLL = 4  # at most
NARROW_INDICES = 2**32  # values; 64-bit arithmetic slows ragged rows
CHUNK_WORDS = 2  # that `stacked` reads at a time
LAYER_ROWS = 8  # kLayerRows in stacked.cu
REST_UNROLL = 2  # kRestUnroll
STACKED_ROWS = 128  # more than this, so that few are left over after the stacks
LONG_ROW = 512  # values; the ends of shorter rows are too many to take a value to a lane
TEAM_THREADS = 256  # preferred, so that several blocks overlap on a multiprocessor
MAX_THREADS = 512  # more would leave a thread 64 registers, and it would spill
MAX_CLUSTER = 8  # blocks that a larger team is spread over
HELD_WORDS = 32  # that a thread holds of a row
HELD_FRAGMENTS = 8  # at most


@dataclass(frozen=True)
class Source:
    """A source struct, and what a driver must know of it."""

    struct: Struct
    spec: Spec  # of the values that it yields
    words: int  # the registers that one fragment takes, loaded or yielded, whichever is more
    flat: bool = False  # its rows may be joined
    pointwise: bool = False  # each value stands alone, so its rows may also be cut
    aligned: bool = True  # it can keep its own accesses whole when the width allows
    pieces: int = 1  # a fragment yields this many pieces, so drivers walk a narrower matrix
    run_length: int = 0  # with several runs: a scale block within a warp must divide this
    lanes: int = 1  # it sums over this many neighbouring lanes, which must lie in one row
    header: str = ""  # where the struct is defined, if not in sources.cuh
    array: Buffer | None = None  # the array, if it does nothing but load one

    @property
    def matrix(self) -> tuple[int, int]:
        """The rows and width that drivers walk."""
        rows, width = matrix_of(self.spec)
        return rows, width // self.pieces

    @property
    def is_aligned(self) -> bool:
        return self.aligned and self.matrix[1] % VECTOR == 0

    def kernel(self, driver: str, sink: Struct, *arguments: TemplateArgument) -> Kernel:
        files = (f"drivers/{driver}.cu", self.header) if self.header else (f"drivers/{driver}.cu",)
        return Kernel(files, instance(driver, self.struct, sink, *arguments))


def vector_words(dtype: DType) -> int:
    return VECTOR * dtype.itemsize // 4


def load(buffer: Buffer) -> Source:
    loader = struct("Load", buffer.dtype, array=buffer)
    words = vector_words(buffer.dtype)
    return Source(loader, buffer.spec, words, flat=True, pointwise=True, array=buffer)


def is_long_and_ragged(rows: int, width: int) -> bool:
    return rows > 0 and width > LONG_ROW and width % VECTOR != 0


def store(buffer: Buffer) -> Struct:
    return struct("Store", buffer.dtype, array=buffer)


def padded(source: Source, end: Derived) -> Source:
    """`source` with zeros from the row that `end` points to."""
    wrapper = struct("Padded", source.struct, source=source.struct, end=end)
    return replace(source, struct=wrapper, flat=False, pointwise=False, array=None)


def _unroll(source: Source) -> int:
    return min(max(STREAM_WORDS // source.words, 1), STREAM_UNROLL)


def stream(
    plan: Plan,
    source: Source,
    sink: Struct,
    *,
    flat: bool = True,
    lanes: int = 1,
    backwards: bool = False,
    by_index: bool = False,
    threads: int = STREAM_THREADS,
) -> None:
    """`flat` says that the sink does not mind rows being joined. A scale block spans `lanes`.

    `by_index` says that it takes single values, and fragments that start at any column.
    """
    rows, width = source.matrix
    flat = flat and source.flat
    if flat:
        rows, width = 1, rows * width
    if by_index and source.array is not None and is_long_and_ragged(rows, width):
        return across_rows(plan, source, sink, flat=flat, backwards=backwards)
    per_row = round_up(ceil_div(width, VECTOR), max(lanes, source.lanes))
    aligned = source.aligned and width % VECTOR == 0
    unroll = _unroll(source)
    # One block runs even with no values: a sink may have scales to store.
    blocks = max(ceil_div(rows * per_row, threads * unroll), 1)
    shape = struct(
        "StreamShape", rows=rows, width=width, per_row=divider(per_row), backwards=backwards
    )
    spanned = (blocks * threads * unroll + per_row) * VECTOR
    index = UINT32 if spanned < NARROW_INDICES else INT64
    stacks = source.array is not None and rows > STACKED_ROWS and is_long_and_ragged(rows, width)
    if stacks and index == UINT32 and not backwards:
        return _stacked(plan, source, sink, per_row)
    kernel = source.kernel("stream", sink, flat, aligned, threads, unroll, index)
    return plan.launch(kernel, blocks, threads, source.struct, sink, shape)


def _stacked(plan: Plan, source: Source, sink: Struct, per_row: int) -> None:
    """`stream`, for a plain load of ragged rows that are each cut into `per_row` fragments."""
    (rows, width), unroll = source.matrix, _unroll(source)
    stacks = (rows - 1) // (LAYER_ROWS * unroll)  # their loads run on into the next row
    stacked_rows = stacks * LAYER_ROWS * unroll
    stack_blocks = ceil_div(stacks * LAYER_ROWS * per_row, STREAM_THREADS)
    rest_blocks = ceil_div((rows - stacked_rows) * per_row, STREAM_THREADS * REST_UNROLL)
    shape = struct(
        "StackedShape",
        per_row=divider(per_row),
        rows=np.uint32(rows),
        width=np.uint32(width),
        stacked_rows=np.uint32(stacked_rows),
        stack_blocks=np.uint32(stack_blocks),
    )
    kernel = source.kernel("stacked", sink, CHUNK_WORDS, STREAM_THREADS, unroll)
    plan.launch(kernel, stack_blocks + rest_blocks, STREAM_THREADS, source.struct, sink, shape)


def across_rows(
    plan: Plan, source: Source, sink: Struct, *, flat: bool = False, backwards: bool = False
) -> None:
    """`stream`, for a source and a sink that take single values and fragments at any column."""
    size, unroll = source.spec.size, _unroll(source)
    per_block = STREAM_THREADS * unroll * VECTOR
    blocks = ceil_div(size, per_block)
    width = divider(size if flat else source.matrix[1])
    shape = struct("AcrossRowsShape", size=size, width=width, backwards=backwards)
    index = UINT32 if (blocks + 1) * per_block < NARROW_INDICES // 2 else INT64
    kernel = source.kernel("across_rows", sink, flat, STREAM_THREADS, unroll, index)
    plan.launch(kernel, blocks, STREAM_THREADS, source.struct, sink, shape)


def _is_trimmed(source: Source, by_index: bool) -> bool:
    """Whether `rows` takes the ends of each row apart, so that all between them is aligned."""
    return by_index and source.array is not None and is_long_and_ragged(*source.matrix)


def _most_held(source: Source, by_index: bool) -> int:
    aligned = source.is_aligned or _is_trimmed(source, by_index)
    loads = 1 if aligned else 2  # ragged rows take up to a register for each value
    return min(max(HELD_WORDS // next_power_of_two(loads * source.words), 1), HELD_FRAGMENTS)


def longest_held_row(device: Device, source: Source, by_index: bool = False) -> int:
    """The most yielded values that `rows` can hold under one scale."""
    blocks = min(device.largest_cluster, MAX_CLUSTER)
    return blocks * MAX_THREADS * _most_held(source, by_index) * VECTOR * source.pieces


def rows(
    plan: Plan, source: Source, sink: Struct, length: int | None = None, *, by_index: bool = False
) -> None:
    """Hold each row, or each run of `length` in it, on chip while its amax is found.

    `by_index` is as in `stream`, and for whole rows only.
    """
    count, width = source.matrix
    length = min(length or width, width)
    trimmed, most_held = _is_trimmed(source, by_index), _most_held(source, by_index)
    aligned = source.is_aligned or trimmed
    fragments = length // VECTOR if trimmed else ceil_div(length, VECTOR)
    held = min(4 if fragments > 2 * WARP else 2, most_held)
    while held * 2 <= most_held and fragments > held * TEAM_THREADS:
        held *= 2
    threads = ceil_div(fragments, held)
    cluster = min(ceil_div(threads, TEAM_THREADS), plan.device.largest_cluster, MAX_CLUSTER)
    team = round_up(ceil_div(threads, cluster), WARP)
    teams = max(TEAM_THREADS // team, 1) if cluster == 1 else 1
    per_row = ceil_div(width, length)
    shape = struct(
        "RowsShape",
        rows=count,
        width=width,
        per_row=divider(per_row),
        length=np.int32(length),
        cluster=np.uint32(cluster),
    )
    limit = TEAM_THREADS if team <= TEAM_THREADS else MAX_THREADS
    plan.launch(
        source.kernel("rows", sink, aligned, held, limit, cluster > 1, trimmed),
        ceil_div(count * per_row, teams) * cluster,
        (team, teams),
        *(source.struct, sink, shape),
        shared_bytes=4 * cluster * team // WARP if cluster > 1 else 0,
        cluster=cluster,
    )


def _patches(batch: Shape, columns: int) -> tuple[int, Struct]:
    *matrices, height, width = batch
    down, across = ceil_div(height, PATCH_ROWS), ceil_div(width, columns)
    shape = struct(
        "BatchShape", rows=height, width=width, across=divider(across), down=divider(down)
    )
    return prod(matrices) * down * across, shape


def tiles(plan: Plan, source: Source, sink: Struct, tile: tuple[int, int]) -> None:
    batch = source.spec.shape
    blocks, shape = _patches(batch, PATCH_ROWS)
    kernel = source.kernel("tiles", sink, source.aligned and batch[-1] % VECTOR == 0)
    threads = (PATCH_ROWS // VECTOR) ** 2
    plan.launch(kernel, blocks, threads, source.struct, sink, shape, slots.of_block(tile, batch))


def transpose(
    plan: Plan, source: Source, sink: Struct, split: tuple[int, int], *, returns: bool = False
) -> None:
    """Swap the source's axes from `split[0]` with those from `split[1]`, on the way to the sink.

    Unless the source is flat, `split[1]` must be its last axis.
    """
    axes, (first, second) = source.spec.shape, split
    batch = (prod(axes[:first]), prod(axes[first:second]), prod(axes[second:]))
    columns = PATCH_BYTES // source.spec.dtype.itemsize
    blocks, shape = _patches(batch, columns)
    aligned = source.aligned and batch[1] % VECTOR == batch[2] % VECTOR == 0
    threads = PATCH_ROWS * columns // VECTOR**2
    kernel = source.kernel("transpose", sink, aligned, returns)
    plan.launch(kernel, blocks, threads, source.struct, sink, shape)
