"""Chooses the GEMV or the GEMM kernel, and its tiling, from the problem and the device alone.

GEMV tilings come from rules, whose thresholds were measured on an H100. GEMM tilings come from the
cost model.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from math import log, sqrt

from cuquant.core.arrays import BFLOAT16, FLOAT16, ceil_div, next_power_of_two, round_up
from cuquant.core.formats import Q5_K
from cuquant.cuda.gemm import cost
from cuquant.cuda.gemm.candidates import candidates, for_many_waves, with_split_k
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import HOPPER, MMA_ROWS, GemmTiling, GemvTiling
from cuquant.cuda.runtime.plan import TURING, Device

MAX_UNSORTED_ASSIGNMENTS = 128  # UnsortedAssignments::kMax in experts/buckets.cuh
MAX_KERNELS = 10  # for one weight matrix, over all batch sizes
_IDLE_PENALTY = 1.5  # for a tiling that leaves over a third of the SMs idle
_SAMPLED_M = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)


def choose(device: Device, problem: Problem, min_m: int | None = None) -> GemvTiling | GemmTiling:
    """With experts, `min_m` asks for a GEMM tiling whose `block_m` is at least that."""
    if problem.experts is not None:
        gemv = None if min_m else _moe_gemv(device, problem, problem.experts)
        return gemv or _moe_gemm(device, problem, problem.experts, min_m)
    return _gemv(device, problem) or _gemm(device, problem)


def _leaves_sms_idle(device: Device, ctas: int) -> bool:
    """Whether so few CTAs leave over a third of the SMs with none."""
    return 3 * ctas < 2 * device.sms


def _first_that_fits(
    device: Device, problem: Problem, tilings: Iterable[GemvTiling]
) -> GemvTiling | None:
    """The first of `tilings` that fits in shared memory.

    NF4 decodes faster with its lookup table in shared memory, so that variant is tried first.
    """
    if device.architecture != HOPPER:
        tilings = (_with_more_registers(device, problem, tiling) for tiling in tilings)
    tables = (True, False) if problem.weight.decoder.shared_table_instructions else (False,)
    variants = (replace(tiling, shared_table=table) for tiling in tilings for table in tables)
    return next((tiling for tiling in variants if tiling.fits(device, problem)), None)


def _with_more_registers(device: Device, problem: Problem, tiling: GemvTiling) -> GemvTiling:
    """GEMV tilings are tuned to Hopper's compiler. For other GPUs, some weights would spill."""
    weight = problem.weight
    loads_many_scales = weight.has_zero_points or weight.scale_bytes > 1 or weight.has_2d_groups
    if weight.span == 16 and loads_many_scales:
        return replace(tiling, mma_tiles=1, ctas_per_sm=min(tiling.ctas_per_sm, 3))
    has_fallback = problem.dtype == FLOAT16 and weight.span and weight.scale_bytes > 1
    holds_more = tiling.block_m == 8 or problem.experts or not weight.is_sub_byte
    if holds_more and (has_fallback or device.architecture > HOPPER):
        if tiling.ctas_per_sm > 3:
            return replace(tiling, ctas_per_sm=tiling.ctas_per_sm * 3 // 4)
        if tiling.warps * tiling.ctas_per_sm == 16 and tiling.mma_tiles == 2:
            return replace(tiling, warps=tiling.warps * 3 // 4)
    return tiling


def _gemv(device: Device, problem: Problem) -> GemvTiling | None:
    if (
        problem.transpose
        or problem.invariant
        or problem.m > (16 if device.architecture == HOPPER else 32)
    ):
        return None
    return _first_that_fits(device, problem, _gemv_tilings(device, problem))


def _gemv_tilings(device: Device, problem: Problem) -> Iterator[GemvTiling]:
    """Yields GEMV tilings, the best first, or none if the GEMM kernel is faster.

    The aim is to split K over as many warps as possible, while all CTAs still run in one wave.
    """
    block_m, weight = max(next_power_of_two(problem.m), 4), problem.weight
    tiles = ceil_div(ceil_div(problem.n, MMA_ROWS), device.sms)  # MMA tiles for each SM
    is_sub_byte = weight.is_sub_byte
    tiling = partial(GemvTiling, block_m=block_m)
    if device.architecture != HOPPER:
        yield from _portable_gemv_tilings(device, problem, block_m, tiles)
    if block_m > 16:
        return
    if weight.is_plain:
        yield from _plain_gemv_tilings(problem, tiles)
        return
    if weight.is_k_quant and (weight.decoder.high_bits or block_m == 16):
        yield from _k_quant_gemv_tilings(device, problem, block_m, tiles)
        return
    # Every CTA reads all of x. With 16 tokens and a long K, that costs more than split-K does in
    # the GEMM kernel.
    is_x_too_large = block_m == 16 and problem.k > 8192
    if tiles <= 3 and block_m >= 8 and not is_x_too_large and device.architecture != TURING:
        warps = 16 if tiles <= (1 if is_sub_byte else 2) else 12
        yield tiling(warps=warps, mma_tiles=tiles, ctas_per_sm=1, staged=True)
    if block_m == 16:
        # In W8A8 each CTA converts x again, which costs more than the GEMM kernel's prologue.
        if is_x_too_large or (problem.inputs and not is_sub_byte):
            return
        # On Hopper the GEMM kernel takes NF4 instead, since it has room for the lookup table in
        # shared memory.
        if weight.decoder.shared_table_instructions and device.architecture == HOPPER:
            return
        if tiles == 4:
            yield tiling(warps=8, mma_tiles=2, ctas_per_sm=2, staged=True)
        elif 4 < tiles <= 8 and is_sub_byte:
            yield tiling(warps=4, mma_tiles=4, ctas_per_sm=2, staged=True)
        elif 6 < tiles <= 8:
            yield tiling(warps=4, mma_tiles=2, ctas_per_sm=4, staged=True)
    elif tiles <= 2 and problem.k >= (2048 if tiles == 1 else 3584):
        has_few_steps = tiles == 2 and problem.k <= 4096 and is_sub_byte
        yield tiling(warps=12 if has_few_steps else 16, mma_tiles=tiles, ctas_per_sm=1)
    elif block_m == 4 and not is_sub_byte and 4 < tiles <= 7 and weight.has_128x128_scales:
        yield tiling(warps=4, mma_tiles=1, ctas_per_sm=7)
    elif block_m == 4 and (tiles <= 3 or not is_sub_byte):
        yield tiling(warps=8, mma_tiles=1, ctas_per_sm=3 if is_sub_byte else 4)
    elif tiles <= 4:
        yield tiling(warps=8, mma_tiles=2, ctas_per_sm=2)
    else:
        yield tiling(warps=4, mma_tiles=2, ctas_per_sm=4)


def _portable_gemv_tilings(
    device: Device, problem: Problem, block_m: int, tiles: int
) -> Iterator[GemvTiling]:
    """Those that come first without wgmma, where the GEMM kernel has less to offer.

    Its split-K costs a second launch on most of these GPUs, so narrow layers stay with the GEMV
    kernel for longer. Fewer warps follow each tiling, for GPUs with little shared memory.
    """
    tiling, weight = partial(GemvTiling, block_m=block_m), problem.weight
    if tiles > 3 or (problem.inputs and not weight.is_sub_byte):
        return
    if tiles > 1 and _leaves_sms_idle(device, ceil_div(problem.n, tiles * MMA_ROWS)):
        # Narrower CTAs fill them, two to an SM.
        is_staged = block_m >= 16
        block_m = max(block_m, 8) if weight.is_plain else block_m
        yield GemvTiling(
            block_m=block_m,
            warps=4 if is_staged else 8,
            mma_tiles=1,
            ctas_per_sm=2,
            staged=is_staged,
        )
    elif block_m == 16 or (block_m == 32 and tiles > 1):
        for warps in (16, 8, 4) if tiles == 1 else (8, 4):
            yield tiling(warps=warps, mma_tiles=tiles, ctas_per_sm=1, staged=True)


def _k_quant_gemv_tilings(
    device: Device, problem: Problem, block_m: int, tiles: int
) -> Iterator[GemvTiling]:
    """High bits and headers take the registers that x would be loaded into, so x is staged."""
    # Only q5_k, and only on Hopper, has registers left for these two unstaged tilings.
    if problem.weight.element is Q5_K and device.architecture == HOPPER:
        if block_m <= 8 and tiles > 4:
            yield GemvTiling(block_m=8, warps=4, mma_tiles=2, ctas_per_sm=4)
        elif block_m == 4 and tiles == 3:
            yield GemvTiling(block_m=4, warps=8, mma_tiles=1, ctas_per_sm=3)
    block_m = max(block_m, 8)
    tiling = partial(GemvTiling, block_m=block_m, staged=True)
    if tiles <= 2:
        yield tiling(warps=16 if block_m == 8 else 12, mma_tiles=tiles, ctas_per_sm=1)
    elif block_m == 8:
        yield tiling(warps=8 if tiles <= 4 else 4, mma_tiles=2, ctas_per_sm=2 if tiles <= 4 else 4)
    elif device.architecture != HOPPER:
        return  # four MMA tiles would spill
    elif tiles <= 4:
        yield tiling(warps=8, mma_tiles=tiles, ctas_per_sm=1)
    elif tiles <= 16:
        yield tiling(warps=4, mma_tiles=4, ctas_per_sm=2)
    if block_m == 8:  # if that does not fit in shared memory
        yield GemvTiling(block_m=8, warps=4, mma_tiles=1, ctas_per_sm=4)


def _plain_gemv_tilings(problem: Problem, tiles: int) -> Iterator[GemvTiling]:
    """The GEMV tilings for unquantized weights, with `tiles` MMA tiles for each SM.

    `block_m` is at least 8. With 4, gemv/mainloop.cuh would cut each 16-byte chunk of weights in
    two, and a chunk of 16-bit weights is too short for that.
    """
    tiling = partial(GemvTiling, block_m=max(next_power_of_two(problem.m), 8), staged=problem.m > 8)
    if tiles <= 2:
        yield tiling(warps=16, mma_tiles=tiles, ctas_per_sm=1)
    elif problem.m <= 8:
        yield tiling(warps=8, mma_tiles=1, ctas_per_sm=4)


def _needs_few_registers(problem: Problem) -> bool:
    """Whether six GEMV CTAs fit on an SM without spills.

    They do not in float16, where each scale's range must be checked (formats/factors.cuh), nor with
    zero points or 16 x 16 groups.
    """
    weight = problem.weight
    loads_more = weight.has_zero_points or (weight.has_2d_groups and weight.span == 16)
    return bool(problem.inputs) or (problem.dtype == BFLOAT16 and not loads_more)


def _moe_gemv(device: Device, problem: Problem, experts: int) -> GemvTiling | None:
    # Where experts have over two tokens each, the sort and the GEMM kernel pay off sooner.
    is_crowded = problem.m > max(2 * experts, 8)
    max_m = MAX_UNSORTED_ASSIGNMENTS // (2 if is_crowded else 1)
    if problem.transpose or problem.invariant or problem.m > max_m:
        return None
    if problem.weight.decoder.high_bits:  # which leave registers for only one MMA tile
        tiling = GemvTiling(block_m=8 if is_crowded else 4, warps=4, mma_tiles=1, ctas_per_sm=4)
    elif is_crowded:
        tiling = GemvTiling(block_m=8, warps=4, mma_tiles=2, ctas_per_sm=3)
    elif problem.m > 8:
        tiling = GemvTiling(block_m=4, warps=4, mma_tiles=2, ctas_per_sm=4)
    elif device.architecture == HOPPER and _needs_few_registers(problem):
        tiling = GemvTiling(block_m=4, warps=4, mma_tiles=1, ctas_per_sm=6)
    else:
        tiling = GemvTiling(block_m=4, warps=4, mma_tiles=2, ctas_per_sm=3)
    return _first_that_fits(device, problem, [tiling])


def _best_split(device: Device, problem: Problem, tiling: GemmTiling) -> tuple[float, GemmTiling]:
    """The estimated time of `tiling` with its best split-K, and that tiling."""

    def time_of(split: GemmTiling) -> float:
        # The rates were fitted on a Hopper card. Where they are only a guess, filling the GPU is
        # the safer choice.
        leaves_idle = _leaves_sms_idle(device, split.tile_count(problem) * split.split_k)
        penalty = _IDLE_PENALTY if leaves_idle and device.architecture != HOPPER else 1
        return penalty * cost.estimate(device, problem, split, cost.rates_of(device))

    return min((time_of(split), split) for split in with_split_k(device, problem, tiling))


@lru_cache(maxsize=256)
def shortlist(device: Device, layer: Problem) -> tuple[GemmTiling, ...]:
    """The few tilings that together serve one weight matrix best, over all batch sizes.

    Each tiling is a kernel that a user waits to compile, so candidates are dropped greedily until
    MAX_KERNELS are left. `layer` is a problem whose m is ignored.
    """
    problems = [layer._replace(m=m) for m in _SAMPLED_M]
    gemv_tilings = {_gemv(device, problem) for problem in problems} - {None}
    problems = [problem for problem in problems if not _gemv(device, problem)]
    times = {
        tiling: [_best_split(device, problem, tiling)[0] for problem in problems]
        for tiling in candidates(device, layer)
    }
    least = [min(column) for column in zip(*times.values(), strict=True)]

    def loss_without(dropped: GemmTiling) -> float:
        """The sum, over batch sizes, of the squared log of the slowdown without `dropped`.

        It is squared so that no batch size is sacrificed for small gains at the others.
        """
        kept = zip(*(row for tiling, row in times.items() if tiling != dropped), strict=True)
        return sum(log(min(column) / best) ** 2 for column, best in zip(kept, least, strict=True))

    # One place is reserved for the largest tiling's variant for many waves.
    while len(times) > MAX_KERNELS - len(gemv_tilings) - 1:
        del times[min(times, key=loss_without)]
    return tuple(times)


def every_gemm_tiling(device: Device, layer: Problem) -> set[GemmTiling]:
    """The shortlist and its variants: every GEMM kernel that some batch size may take."""
    unicast = shortlist(device, layer)
    variants = (for_many_waves(device, layer, each) for each in unicast)
    return {*unicast, *filter(None, variants)}


def _gemm(device: Device, problem: Problem) -> GemmTiling:
    def timed(tiling: GemmTiling) -> tuple[float, GemmTiling]:
        time, split = _best_split(device, problem, tiling)
        variant = for_many_waves(device, problem, tiling)
        if variant and _has_many_waves(device, problem, variant):
            return time * cost.buffered_share(problem, variant), variant
        return time, split

    return min(map(timed, shortlist(device, problem._replace(m=0))))[1]


def _has_many_waves(device: Device, problem: Problem, variant: GemmTiling) -> bool:
    """Multicast rounds the tiles along N up to an even number, and that must not add a wave."""
    m_tiles, n_tiles = problem.m_tiles(variant.block_m), ceil_div(problem.n, variant.block_n)
    waves, rounded = (
        ceil_div(m_tiles * each, device.sms)
        for each in (n_tiles, round_up(n_tiles, variant.multicast))
    )
    # Where all of W comes from DRAM, the stages that the buffer replaces are missed more.
    fewest = 3 if m_tiles == 1 and not problem.is_gated else 2
    return fewest <= waves == rounded


def moe_candidates(device: Device, problem: Problem) -> list[GemmTiling]:
    """The candidate tilings for a grouped GEMM over experts.

    Hopper's largest tiles are left out: each CTA would get few, and the load would be uneven.
    """
    return [
        tiling
        for tiling in candidates(device, problem)
        if problem.transpose
        or device.architecture != HOPPER
        or (tiling.swapped and tiling.wgmma_tiles == 2)
        or (tiling.mma_tiles == 1 and (tiling.consumers <= 2 or tiling.block_m <= 128))
    ]


def _moe_gemm(device: Device, problem: Problem, experts: int, min_m: int | None) -> GemmTiling:
    offered = moe_candidates(device, problem)
    sizes = sorted({tiling.block_m for tiling in offered})
    # Under uniform routing, an expert's token count has a standard deviation of about sqrt(mean). A
    # `block_m` of the mean plus two of those lets most experts fit in a single tile.
    mean = problem.m / max(experts, 1)
    least = min_m or min(mean + 2 * sqrt(mean), sizes[-1])
    block_m = next(size for size in sizes if size >= least)
    return min(_best_split(device, problem, each) for each in offered if each.block_m == block_m)[1]
