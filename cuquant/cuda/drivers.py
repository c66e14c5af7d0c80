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
from cuquant.cuda import slots
from cuquant.cuda.params import Buffer, Derived, Struct, TemplateArgument, divider, instance, struct
from cuquant.cuda.plan import WARP, Device, Kernel, Plan, matrix_of

VECTOR = 8  # values in a fragment
WARP_VALUES = WARP * VECTOR
PATCH_ROWS = 128
PATCH_BYTES = 256  # across a transposed patch

STREAM_THREADS = 256
STREAM_WORDS = 16  # that a thread has in flight
STREAM_UNROLL = 4  # at most
NARROW_INDICES = 2**32  # values; 64-bit arithmetic slows ragged rows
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
    runs: int = 1  # a fragment yields this many pieces, so drivers walk a narrower matrix
    run_length: int = 0  # with several runs: a scale block within a warp must divide this
    lanes: int = 1  # it sums over this many neighbouring lanes, which must lie in one row
    header: str = ""  # where the struct is defined, if not in sources.cuh

    @property
    def matrix(self) -> tuple[int, int]:
        """The rows and width that drivers walk."""
        rows, width = matrix_of(self.spec)
        return rows, width // self.runs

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
    return Source(loader, buffer.spec, vector_words(buffer.dtype), flat=True, pointwise=True)


def store(buffer: Buffer) -> Struct:
    return struct("Store", buffer.dtype, array=buffer)


def padded(source: Source, end: Derived) -> Source:
    """`source` with zeros from the row that `end` points to."""
    wrapper = struct("Padded", source.struct, source=source.struct, end=end)
    return replace(source, struct=wrapper, flat=False, pointwise=False)


def stream(
    plan: Plan,
    source: Source,
    sink: Struct,
    *,
    flat: bool = True,
    lanes: int = 1,
    backwards: bool = False,
) -> None:
    """`flat` says that the sink does not mind rows being joined. A scale block spans `lanes`."""
    rows, width = source.matrix
    flat = flat and source.flat
    if flat:
        rows, width = 1, rows * width
    per_row = round_up(ceil_div(width, VECTOR), max(lanes, source.lanes))
    aligned = source.aligned and width % VECTOR == 0
    unroll = min(max(STREAM_WORDS // source.words, 1), STREAM_UNROLL)
    # One block runs even with no values: a sink may have scales to store.
    blocks = max(ceil_div(rows * per_row, STREAM_THREADS * unroll), 1)
    shape = struct(
        "StreamShape", rows=rows, width=width, per_row=divider(per_row), backwards=backwards
    )
    spanned = (blocks * STREAM_THREADS * unroll + per_row) * VECTOR
    index = UINT32 if spanned < NARROW_INDICES else INT64
    kernel = source.kernel("stream", sink, flat, aligned, STREAM_THREADS, unroll, index)
    plan.launch(kernel, blocks, STREAM_THREADS, source.struct, sink, shape)


def _most_held(source: Source) -> int:
    loads = 1 if source.is_aligned else 2  # ragged rows are loaded a value to a register
    return min(max(HELD_WORDS // next_power_of_two(loads * source.words), 1), HELD_FRAGMENTS)


def longest_held_row(device: Device, source: Source) -> int:
    """The most yielded values that `rows` can hold under one scale."""
    blocks = min(device.largest_cluster, MAX_CLUSTER)
    return blocks * MAX_THREADS * _most_held(source) * VECTOR * source.runs


def rows(plan: Plan, source: Source, sink: Struct, length: int | None = None) -> None:
    """Hold each row, or each run of `length` in it, on chip while its peak is found."""
    count, width = source.matrix
    length = min(length or width, width)
    fragments = ceil_div(length, VECTOR)
    held = min(4 if fragments > 2 * WARP else 2, _most_held(source))
    while held * 2 <= _most_held(source) and fragments > held * TEAM_THREADS:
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
        source.kernel("rows", sink, source.is_aligned, held, limit, cluster > 1),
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
