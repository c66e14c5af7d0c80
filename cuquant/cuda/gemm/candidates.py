"""The tilings that the GEMM kernel can run a problem with, and the splits of K that each allows."""

from collections.abc import Iterator
from dataclasses import replace

from cuquant.core.arrays import FLOAT16, ceil_div
from cuquant.core.formats import E2M1, MX_BLOCK, NF4
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import (
    CHUNK_BYTES,
    E4M3_TABLES_BYTES,
    HOPPER,
    MMA_ROWS,
    NF4_TABLE_BYTES,
    WARPGROUP_WARPS,
    GemmTiling,
    shared_bytes_per_cta,
)
from cuquant.cuda.runtime.plan import WARP, Device

_FEWEST_STAGES = 2  # a consumer may release a stage only once it has begun the next
_USUAL_STAGES = 3
_MAX_SPLIT_K = 6  # in a cluster
_MAX_PARTIALS = 12  # the same through global memory, without clusters

# The "forward" and "swapped" tables are for x W^T. `_adapted` fits each tiling to a problem's
# formats, and to the device's shared memory.
HOPPER_FORWARD = (
    GemmTiling(block_m=16, consumers=1, ctas_per_sm=3, reorders_x=True),
    GemmTiling(block_m=16, consumers=2, reorders_x=True),
    GemmTiling(block_m=16, consumers=4, reorders_x=True),
    GemmTiling(block_m=32, consumers=1, ctas_per_sm=2, reorders_x=True),
    GemmTiling(block_m=32, consumers=3, reorders_x=True),
    GemmTiling(block_m=48, consumers=3, reorders_x=True),
    GemmTiling(block_m=64, consumers=1, ctas_per_sm=2),
    GemmTiling(block_m=64, consumers=2, reorders_x=True),
    GemmTiling(block_m=64, consumers=3, reorders_x=True),
    GemmTiling(block_m=64, consumers=2, mma_tiles=2, reorders_x=True),
    GemmTiling(block_m=96, consumers=2),
    GemmTiling(block_m=128, consumers=1),
    GemmTiling(block_m=128, consumers=2),
    GemmTiling(block_m=128, consumers=3),
    GemmTiling(block_m=192, consumers=2, steps=2),
    GemmTiling(block_m=192, consumers=3, steps=2),
    GemmTiling(block_m=256, consumers=2, steps=2),
)
HOPPER_SWAPPED = (
    GemmTiling(block_m=64, consumers=1, mma_tiles=2, stages=9, ctas_per_sm=2, swapped=True),
    GemmTiling(block_m=64, consumers=2, mma_tiles=8, swapped=True),
    GemmTiling(block_m=128, consumers=2, mma_tiles=4, swapped=True),
    GemmTiling(block_m=128, consumers=2, mma_tiles=8, swapped=True),
    GemmTiling(block_m=256, consumers=2, mma_tiles=8, swapped=True),
)
# "Portable" is every GPU but Hopper: the kernel then uses mma.sync and cp.async.
PORTABLE_FORWARD = (
    GemmTiling(block_m=16, consumers=1, ctas_per_sm=2, reorders_x=True),
    GemmTiling(block_m=16, consumers=2, mma_tiles=2, reorders_x=True),
    GemmTiling(block_m=32, consumers=1, ctas_per_sm=2),
    GemmTiling(block_m=32, consumers=1, mma_tiles=2, ctas_per_sm=2, reorders_x=True),
    GemmTiling(block_m=32, consumers=2, mma_tiles=2, reorders_x=True),
    GemmTiling(block_m=64, consumers=1, ctas_per_sm=2),
    GemmTiling(block_m=64, consumers=2),
    GemmTiling(block_m=64, consumers=2, mma_tiles=2, reorders_x=True),
    GemmTiling(block_m=128, consumers=2, mma_tiles=2),
)
# For x W, where a warp takes one 16-byte chunk of each row of W. The key is the number of
# 16-channel MMA tiles that a chunk fills: 2 for 4-bit weights, and 1 for 8-bit ones.
HOPPER_TRANSPOSED = {
    2: (
        GemmTiling(block_m=16, consumers=1, mma_tiles=2, ctas_per_sm=2),
        GemmTiling(block_m=64, consumers=2, mma_tiles=2),
        GemmTiling(block_m=128, consumers=1, mma_tiles=2),
        GemmTiling(block_m=128, consumers=2, mma_tiles=2),
    ),
    1: (
        GemmTiling(block_m=16, consumers=2),
        GemmTiling(block_m=64, consumers=2),
        GemmTiling(block_m=128, consumers=2),
        GemmTiling(block_m=256, consumers=2, steps=2),
    ),
}
PORTABLE_TRANSPOSED = {
    2: (
        GemmTiling(block_m=16, consumers=1, mma_tiles=2, stages=6),
        GemmTiling(block_m=64, consumers=2, mma_tiles=2, steps=2),
        GemmTiling(block_m=128, consumers=2, mma_tiles=2, steps=2),
    ),
    1: (
        GemmTiling(block_m=16, consumers=2, stages=6),
        GemmTiling(block_m=64, consumers=2, steps=2),
    ),
}
# For x W with unquantized weights. A row of W in a stage has at most 128 bytes, or 64 weights of 16
# bits. That is the N of one consumer warpgroup, so these tilings have only one.
HOPPER_PLAIN_TRANSPOSED = (
    GemmTiling(block_m=16, consumers=1, ctas_per_sm=2),
    GemmTiling(block_m=64, consumers=1, ctas_per_sm=2),
    GemmTiling(block_m=128, consumers=1, steps=2, ctas_per_sm=2),
)
PORTABLE_PLAIN_TRANSPOSED = (
    GemmTiling(block_m=16, consumers=1, steps=2, ctas_per_sm=2),
    GemmTiling(block_m=64, consumers=1, steps=2, ctas_per_sm=2),
)


def candidates(device: Device, problem: Problem) -> list[GemmTiling]:
    """Every tiling that can run the problem. The list does not depend on m, n or k."""
    is_hopper = device.architecture == HOPPER
    table: tuple[GemmTiling, ...]
    if problem.transpose and problem.weight.is_plain:
        table = HOPPER_PLAIN_TRANSPOSED if is_hopper else PORTABLE_PLAIN_TRANSPOSED
    elif problem.transpose:
        chunk_tiles = ceil_div(8 * CHUNK_BYTES // problem.weight.chunk_bits, MMA_ROWS)
        table = (HOPPER_TRANSPOSED if is_hopper else PORTABLE_TRANSPOSED)[chunk_tiles]
    elif is_hopper:
        table = HOPPER_FORWARD + (HOPPER_SWAPPED if _can_swap(problem) else ())
    else:
        table = PORTABLE_FORWARD
    fitting = (tiling for tiling in table if _fits_in_registers(device, problem, tiling))
    adapted = dict.fromkeys(_adapted(device, problem, tiling) for tiling in fitting)
    return [tiling for tiling in adapted if tiling.stages >= _FEWEST_STAGES]


def _can_swap(problem: Problem) -> bool:
    """The preconditions of gemm/mainloop_swapped.cuh."""
    weight = problem.weight
    shares_scales = not weight.has_row_scales or weight.has_interleaved_128x128_scales
    return bool(problem.inputs) and not weight.converts_to_e4m3 and shares_scales


def _fits_in_registers(device: Device, problem: Problem, tiling: GemmTiling) -> bool:
    """Rules out the kernels that ptxas spills in. A large tile's accumulators leave little room."""
    weight, inputs, is_hopper = problem.weight, problem.inputs, device.architecture == HOPPER
    if tiling.swapped:
        return True
    if inputs:  # these also hold partial sums, and the scales that promote them
        has_routed_groups = inputs.has_groups and problem.experts is not None
        if tiling.consumers >= 3 or not is_hopper:
            return tiling.block_m <= (32 if has_routed_groups and not is_hopper else 64)
        if has_routed_groups:
            return tiling.block_m <= 128
        # mxfp4's row scales are folded into its E4M3 values.
        has_two_scales = inputs.has_groups and weight.has_row_scales and weight.element is not E2M1
        return tiling.block_m <= 192 or not has_two_scales
    if not is_hopper and tiling.mma_tiles == 2 and tiling.block_m == 128 and weight.is_sub_byte:
        # Off Hopper, NF4's table is in registers. Blackwell's compiler needs a few more for all.
        # mxfp4 fits only in a schedule that is slower than the tile of 64 tokens.
        is_slower = weight.element is NF4 or (weight.element is E2M1 and weight.span == MX_BLOCK)
        return not (is_slower or problem.invariant) and device.architecture < HOPPER
    # The TF32 fallback (mma/tf32.cuh), for scales outside the 16-bit type's range, needs the most
    # registers under batch invariance, and with float scales in float16.
    has_float_scales = weight.span and weight.scale_bytes > 1
    has_large_fallback = problem.invariant or (has_float_scales and problem.dtype == FLOAT16)
    return tiling.consumers < 3 or tiling.block_m <= 128 or not has_large_fallback


def _adapted(device: Device, problem: Problem, tiling: GemmTiling) -> GemmTiling:
    """`tiling` in the form that the formats allow, with as many of its stages as fit."""
    decoder = problem.weight.decoder
    if problem.inputs:  # a K block is then one group of 128
        mma_tiles = tiling.mma_tiles if tiling.swapped else 1
        tiling = replace(tiling, mma_tiles=mma_tiles, steps=4, reorders_x=False)
        if problem.experts is not None and tiling.consumers == 3 and tiling.block_m <= 48:
            # These are bound by DRAM, which is faster when an SM streams fewer rows at once.
            tiling = replace(tiling, consumers=2)
    else:
        # Reordering x changes the order of accumulation, so batch invariance rules it out.
        reorders_x = tiling.reorders_x and decoder.can_reorder_x and not problem.invariant
        mma_tiles = min(tiling.mma_tiles, decoder.max_mma_tiles)
        if problem.invariant and not problem.transpose and device.architecture != HOPPER:
            mma_tiles = 1  # its fallback would spill with two
        tiling = replace(tiling, mma_tiles=mma_tiles, reorders_x=reorders_x)
        if problem.weight.is_plain and not problem.transpose:
            tiling = replace(tiling, steps=2)  # a row of a stage has at most 128 bytes
        if problem.invariant and problem.weight.is_sub_byte and tiling.ctas_per_sm > 2:
            # Invariance rules out split-K, so a small batch has fewer CTAs than the GPU has SMs.
            # Each is then bound by latency, and is faster with long K blocks.
            tiling = replace(tiling, steps=8, ctas_per_sm=1)
    if problem.weight.element is NF4 and device.architecture != HOPPER and tiling.block_m >= 64:
        tiling = replace(
            tiling, steps=2 if tiling.mma_tiles == 2 else tiling.steps, reorders_x=False
        )
    # Only Hopper has enough shared memory for NF4's lookup table. Lookups in it gain nothing from a
    # reordered x.
    has_room_for_table = device.architecture == HOPPER and tiling.ctas_per_sm <= 2
    if decoder.shared_table_instructions and has_room_for_table:
        tiling = replace(tiling, shared_table=True, reorders_x=False)
    fitted = _with_stages_that_fit(device, problem, tiling)
    if fitted.stages < _USUAL_STAGES and device.architecture != HOPPER and not problem.inputs:
        # Shorter K blocks keep more of them in flight in a small shared memory.
        return _with_stages_that_fit(device, problem, replace(tiling, steps=2, reorders_x=False))
    return fitted


def _with_stages_that_fit(device: Device, problem: Problem, tiling: GemmTiling) -> GemmTiling:
    room = shared_bytes_per_cta(device, tiling.ctas_per_sm) - tiling.shared_table * NF4_TABLE_BYTES
    room -= E4M3_TABLES_BYTES * bool(problem.inputs and problem.weight.converts_to_e4m3)
    while tiling.shared_bytes(problem) > room:
        tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def for_many_waves(device: Device, problem: Problem, tiling: GemmTiling) -> GemmTiling | None:
    """The variant of a largest tiling in which one tile's stores overlap the next tile.

    Two CTAs also share each tile of x, which saves power. W4A8 is bound by latency instead, and
    would only lose by making two CTAs wait for each other.
    """
    if tiling.block_m < 256 or device.largest_cluster < 2:
        return None
    buffered = replace(tiling, result_row_bytes=problem.result_bytes * tiling.block_n)
    buffered = _with_stages_that_fit(device, problem, buffered)
    is_w4a8 = problem.inputs and problem.weight.converts_to_e4m3
    # With a 16-bit x a consumer holds two stages, and 8-bit weights need two more in flight.
    is_w8a16 = not problem.inputs and problem.weight.element.bits == 8
    chosen = buffered if buffered.stages >= _USUAL_STAGES + is_w8a16 else tiling
    return replace(chosen, multicast=1 if is_w4a8 else 2)


def can_split_k(device: Device, problem: Problem, tiling: GemmTiling) -> bool:
    """With clusters, gemm/split_k.cuh reduces in the memory of the stages, and needs room there."""
    # Each thread's vectors of four accumulators are rounded up to a multiple of the split.
    padding = (_MAX_SPLIT_K - 1) * 4 * tiling.consumers * WARPGROUP_WARPS * WARP
    has_room = tiling.ring_bytes(problem) >= 4 * (tiling.block_m * tiling.block_n + padding)
    return (
        problem.experts is None
        and (has_room or not device.has_clusters)
        and not (problem.invariant or tiling.swapped)
    )


def with_split_k(device: Device, problem: Problem, tiling: GemmTiling) -> Iterator[GemmTiling]:
    """`tiling` itself, and then with each split of K whose CTAs would all run in one wave."""
    yield tiling
    if can_split_k(device, problem, tiling):
        most = min(_MAX_SPLIT_K, device.largest_cluster) if device.has_clusters else _MAX_PARTIALS
        for split_k in range(2, min(most, problem.k // (2 * tiling.block_k)) + 1):
            if tiling.tile_count(problem) <= clusters_per_wave(device, tiling.ctas_per_sm, split_k):
                yield replace(tiling, split_k=split_k)


def clusters_per_wave(device: Device, ctas_per_sm: int, size: int) -> int:
    """How many clusters of `size` CTAs can run at once.

    A cluster must fit in one GPC, and GPCs differ in size from chip to chip. This assumes GPCs of
    16 SMs, and that one SM in eleven is left over, where no cluster can use it.
    """
    if size <= 2 or not device.has_clusters:
        return device.sms * ctas_per_sm // size
    gpcs, rest = divmod(device.sms * 10 // 11, 16)
    return gpcs * (16 * ctas_per_sm // size) + rest * ctas_per_sm // size
