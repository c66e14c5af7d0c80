"""Chooses how attention.cu divides its work: rows over warps, and keys over warps and CTAs."""

from typing import NamedTuple

from cuquant.core.arrays import VECTOR_BYTES, ceil_div, round_up
from cuquant.cuda.attention.operands import Cache
from cuquant.cuda.on_chip import ctas_per_sm
from cuquant.cuda.runtime.plan import WARP, Device

PARTIAL_BYTES = 48  # sizeof(Partial), which holds 8 values
RESERVED_BYTES = 1024  # of shared memory, which the driver keeps for each CTA
MOST_SCRATCH_BYTES = 2**23
MOST_CLUSTERED = 8  # CTAs; larger clusters do not all fit on the GPU in one wave
MERGE_LAUNCH_KEYS = 400  # a CTA reads this many keys in the time that a merge launch takes
LONG_KEYS_PER_SM = 512  # from this many keys for each SM, 8 warps in a CTA are faster than 4


class Problem(NamedTuple):
    kv_heads: int  # of all sequences together
    rows: int  # that share a KV head: its query heads, times the tokens
    head_dim: int
    span: int  # the most keys that one CTA's rows are expected to see
    keys: Cache
    values: Cache

    @property
    def is_plain(self) -> bool:
        return not (self.keys.scheme or self.values.scheme)

    @property
    def key_bytes(self) -> int:
        """The codes of one key and its value."""
        return self.keys.code_bytes + self.values.code_bytes


class Tiling(NamedTuple):
    """The arguments of AttentionConfig."""

    teams: int
    team_warps: int
    octets: int  # of rows, in a warp
    keys: int  # in a tile
    stages: int

    @property
    def threads(self) -> int:
        return self.teams * self.team_warps * WARP

    @property
    def rows(self) -> int:
        return self.team_warps * self.octets * 8

    def shared_bytes(self, problem: Problem) -> int:
        """sizeof(Shared), which the kernel asserts."""
        stage = self._tile_bytes(problem.keys) + self._tile_bytes(problem.values)
        q = max(self.rows, 16) * (2 * problem.head_dim + VECTOR_BYTES)
        results = self.teams * self.rows * (problem.head_dim + 4) * 4
        union = round_up(max(self.teams * self.stages * stage + q, results), 128)
        return round_up(union + 12 * self.rows + 8, 128)

    def _tile_bytes(self, cache: Cache) -> int:
        scales = cache.scales.shape[-1] if cache.scales else 0
        scale_bytes = scales * (6 if cache.zero_points else 4)
        return round_up(self.keys * cache.code_bytes + (self.keys + 8) * scale_bytes, 128)

    def ctas_per_sm(self, device: Device, problem: Problem) -> int:
        by_memory = (device.shared_bytes + RESERVED_BYTES) // (
            self.shared_bytes(problem) + RESERVED_BYTES
        )
        return min(by_memory, ctas_per_sm(self.threads, self._registers(problem)))

    def _registers(self, problem: Problem) -> int:
        """An estimate with room to spare: the accumulators, the scores, and all else."""
        accumulators = self.octets * problem.head_dim // 4
        scores = max(self.octets, 2) * self.keys // 4
        caches = problem.keys, problem.values
        pending = sum(
            ceil_div(self.keys * part.shape[-1], self.team_warps * WARP)
            for cache in caches
            for part in (cache.scales, cache.zero_points)
            if part
        )
        return min(round_up(accumulators + scores + 2 * pending + 72, 8), 256)


class Schedule(NamedTuple):
    tiling: Tiling
    splits: int  # CTAs that share the keys of a tile of rows
    is_cluster: bool  # or else, with several splits, a second launch merges them
    prefetched_tiles: int

    def inbox_bytes(self, problem: Problem) -> int:
        vectors = min(problem.rows, self.tiling.rows) * problem.head_dim // 8
        return self.is_cluster * round_up(vectors, self.splits) * PARTIAL_BYTES


def choose(device: Device, problem: Problem) -> Schedule:
    tilings = _tilings(device, problem)
    tiling = next(each for each in tilings if each.shared_bytes(problem) <= device.shared_bytes)
    row_tiles = problem.kv_heads * ceil_div(problem.rows, tiling.rows)
    # Decode has enough loads in flight with one CTA on an SM.
    per_sm = 1 if tiling.team_warps == 1 else min(tiling.ctas_per_sm(device, problem), 2)
    scratch_per_split = problem.kv_heads * problem.rows * problem.head_dim // 8 * PARTIAL_BYTES
    splits = min(
        device.sms * per_sm // row_tiles,
        ceil_div(problem.span, max(tiling.teams * tiling.keys, 4 * tiling.rows)),
        MOST_SCRATCH_BYTES // scratch_per_split,
    )
    splits = max(splits, 1)
    apart = Schedule(tiling, splits, is_cluster=False, prefetched_tiles=1)
    clustered = Schedule(tiling, min(splits, device.largest_cluster, MOST_CLUSTERED), True, 1)
    fits = tiling.shared_bytes(problem) + clustered.inbox_bytes(problem) <= device.shared_bytes
    if tiling.team_warps > 1 or clustered.splits == 1 or not fits:
        return apart
    # A 16-bit cache needs no dequantizing, so under half of the SMs saturate the memory bandwidth.
    is_saturated = problem.is_plain and row_tiles * clustered.splits >= 0.45 * device.sms
    saved_keys = problem.span / clustered.splits - problem.span / splits
    return clustered if is_saturated or saved_keys <= MERGE_LAUNCH_KEYS else apart


def _tilings(device: Device, problem: Problem) -> list[Tiling]:
    """Best first. The later ones are for large heads on GPUs with little shared memory."""
    rows = problem.rows
    if rows <= 16:
        keys = 32 if problem.key_bytes <= 128 else 16
        is_long = problem.span * problem.kv_heads >= LONG_KEYS_PER_SM * device.sms
        teams = 8 if is_long and problem.kv_heads <= device.sms else 4
        rings = (teams, 3), (4, 3), (4, 2), (2, 2), (1, 2)
        return [Tiling(teams, 1, ceil_div(rows, 8), keys, stages) for teams, stages in rings]
    # From sm_100, the decoder of zero points leaves too few registers for the larger tile.
    widest = 64 if problem.keys.zero_points and device.architecture >= 100 else 128
    octets = 4 if rows > 64 and problem.head_dim <= widest else 2
    warps = 2 if rows <= 32 else 4
    longest = 64 if problem.is_plain and octets * problem.head_dim <= 256 else 32  # or it spills
    sizes = (warps, longest), (warps, longest // 2), (2, longest // 2)
    return [Tiling(1, warps, octets, keys, 2) for warps, keys in sizes]
