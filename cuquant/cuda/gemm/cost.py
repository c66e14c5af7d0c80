"""A cost model of the GEMM kernel: its time, from its bytes, its MMAs and its decoding."""

from functools import partial
from typing import NamedTuple

from cuquant.core.arrays import ceil_div
from cuquant.cuda.gemm.candidates import clusters_per_wave
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import HOPPER, STEP_K, GemmTiling
from cuquant.cuda.runtime.plan import Device


class Rates(NamedTuple):
    """Nanoseconds on an H100, as `python -m bench.tuning.fit_tilings` fits them.

    The fields up to `decoding_power` are for one K step of 32. A "wgmma tile" is 64 channels, and
    "for each instruction" means times the number of instructions that decode two weights.
    """

    # Throughput, which the CTAs on an SM share.
    mma: float = 0.558  # tensor core time, for each token and wgmma tile
    decoding: float = 8.41  # issue time, for each instruction and wgmma tile
    reordering: float = 0.428  # issue time to permute x, for each token
    scale: float = 0.13  # issue time in the producer, for each byte of scales and zero points
    x_fragments: float = 1.0  # mma.sync's loads from shared memory, for each token and warpgroup
    # Latency: the part of a step that one warpgroup cannot overlap with its next step.
    latency: float = 21.0
    decoding_latency: float = 6.24  # added for each instruction
    token_latency: float = 0.227  # added for each token
    # With an 8-bit x, these replace `mma`, `latency` and `token_latency`.
    a8_mma: float = 0.349
    a8_latency: float = 22.7
    a8_token_latency: float = 0.241
    a8_group_scales: float = 0.105  # added to `a8_mma` if x has per-group scales
    swapped_mma: float = 0.345  # replaces `a8_mma` in swapped tilings
    # A large GEMM is limited by power: the clock falls to about 1.6 GHz. These are like `mma` and
    # `decoding`, but apply to the average SM rather than the busiest, since all share that limit.
    mma_power: float = 0.392
    decoding_power: float = 4.5
    weight_megabyte: float = 368.0  # from DRAM
    cached_weight_megabyte: float = 99.1  # from L2
    cached_x_megabyte: float = 33.8
    tile: float = 2510.0  # a tile's prologue and epilogue
    split_k: float = 438.0  # a cluster's reduction
    split_k_value: float = 0.107  # added for each value of the tile


FITTED = Rates()
# For the mma.sync path, as timed on a Hopper card. Elsewhere they only have to rank the tilings.
PORTABLE = Rates(
    mma=1.21,
    decoding=12.2,
    reordering=0.0169,
    scale=0.001,
    x_fragments=0.814,
    latency=32.2,
    decoding_latency=4.84,
    token_latency=0.299,
    mma_power=0.88,
    decoding_power=0.001,
    weight_megabyte=350.0,
    cached_weight_megabyte=132.0,
    cached_x_megabyte=105.0,
    tile=4730.0,
    split_k=1950.0,
    split_k_value=0.0973,
)


def rates_of(device: Device) -> Rates:
    return FITTED if device.architecture == HOPPER else PORTABLE


# Instructions for two weights with an 8-bit x: converting them to E4M3, or only loading them.
_CONVERT_INSTRUCTIONS, _LOAD_INSTRUCTIONS = 3.0, 0.25


def _instructions(problem: Problem, tiling: GemmTiling) -> float:
    """The number of instructions that turn two weight codes into MMA operands."""
    weight, decoder = problem.weight, problem.weight.decoder
    if problem.inputs:
        return _CONVERT_INSTRUCTIONS if weight.converts_to_e4m3 else _LOAD_INSTRUCTIONS
    scaling = weight.span is not None
    if tiling.shared_table and decoder.shared_table_instructions:
        return decoder.shared_table_instructions + scaling
    is_cheapest = tiling.reorders_x or problem.transpose
    return (decoder.cheapest_instructions if is_cheapest else decoder.instructions) + scaling


def _overlapped(*times: float) -> float:
    """The time of concurrent work: a soft maximum, since the overlap is never perfect."""
    return sum(time**3 for time in times) ** (1 / 3)


def _step_time(
    device: Device, rates: Rates, problem: Problem, tiling: GemmTiling, ctas: int
) -> float:
    """The time of one K step, where `ctas` CTAs share an SM."""
    weight, tiles = problem.weight, tiling.wgmma_tiles
    instructions = _instructions(problem, tiling)
    scale_bytes = tiling.block_n * STEP_K * (weight.bytes_per_value - weight.chunk_bits / 8)
    issuing = (
        tiles * instructions * rates.decoding
        + tiling.reorders_x * tiling.block_m * rates.reordering
        + scale_bytes * rates.scale
    )
    if tiling.swapped:
        mma, latency, token_latency = rates.swapped_mma, 0.0, 0.0
    elif problem.inputs:
        mma, latency, token_latency = rates.a8_mma, rates.a8_latency, rates.a8_token_latency
        mma += problem.inputs.has_groups * rates.a8_group_scales
    else:
        mma, latency, token_latency = rates.mma, rates.latency, rates.token_latency
    per_tile = instructions * rates.decoding_latency + tiling.block_m * token_latency
    latency += tiles / tiling.consumers * per_tile
    loading = (
        (device.architecture != HOPPER) * tiling.consumers * tiling.block_m * rates.x_fragments
    )
    return _overlapped(ctas * tiles * tiling.block_m * mma, ctas * issuing, ctas * loading, latency)


def _jobs_of_busiest_sm(device: Device, problem: Problem, tiling: GemmTiling) -> int:
    """A job is one CTA's share of a tile. Large clusters leave SMs idle, and crowd the others."""
    tiles = tiling.tile_count(problem)
    jobs = ceil_div(tiles * tiling.split_k, device.sms)
    return jobs + (tiles > clusters_per_wave(device, jobs, tiling.split_k))


def buffered_share(problem: Problem, tiling: GemmTiling) -> float:
    """The share of the estimated time that is left with buffered stores, as timed on an H100.

    Other tilings leave the gated activation of a long batch to a kernel of its own.
    """
    if not tiling.result_row_bytes:
        return 1.0
    return (0.94 if tiling.swapped else 0.98) * (0.93 if problem.is_gated else 1.0)


def estimate(device: Device, problem: Problem, tiling: GemmTiling, rates: Rates) -> float:
    """The estimated time of the GEMM kernel, in nanoseconds."""
    all_jobs = tiling.tile_count(problem) * tiling.split_k
    jobs = _jobs_of_busiest_sm(device, problem, tiling)
    full_waves, rest = divmod(jobs, tiling.ctas_per_sm)
    step_time = partial(_step_time, device, rates, problem, tiling)
    steps = ceil_div(problem.k, tiling.block_k * tiling.split_k) * tiling.steps
    compute = steps * (full_waves * step_time(tiling.ctas_per_sm) + (rest and step_time(rest)))

    megabytes_per_weight = problem.weight.bytes_per_value / 1e6
    weights = min(problem.experts or 1, problem.m) * problem.n * problem.k
    dram = weights * megabytes_per_weight * rates.weight_megabyte
    cached_x = tiling.block_m * problem.input_bytes / 1e6 * rates.cached_x_megabyte
    cached_weights = tiling.block_n * megabytes_per_weight * rates.cached_weight_megabyte
    l2 = all_jobs * steps * STEP_K * (cached_x + cached_weights)

    energy = tiling.block_m * problem.input_bytes / 2 * rates.mma_power
    energy += _instructions(problem, tiling) * rates.decoding_power
    power = all_jobs * steps * tiling.wgmma_tiles * energy / device.sms
    overhead = ceil_div(jobs, tiling.ctas_per_sm) * rates.tile
    reduction = rates.split_k + tiling.block_m * tiling.block_n * rates.split_k_value
    return _overlapped(compute, power, dram, l2) + overhead + (tiling.split_k > 1) * reduction
