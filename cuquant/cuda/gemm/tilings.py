"""The tile configurations of the GEMV and GEMM kernels, and the shared memory that each needs.

The sizes here mirror C++ structs. tests/gemm/test_struct_sizes.py checks that they agree.
"""

from dataclasses import dataclass

from cuquant.core.arrays import ceil_div, round_up
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.runtime.plan import Device

HOPPER = 90
MMA_ROWS = 16  # rows of W in one warp's MMA tile
STEP_K = 32
WARPGROUP_WARPS = 4
CHUNK_BYTES = 16  # one vector load
NF4_TABLE_BYTES = 32 * 1024
E4M3_TABLES_BYTES = 1024  # with the padding that aligns the stages after them
BUCKETS_BYTES = 3584  # an upper bound on `Buckets`, in experts/buckets.cuh
_BARRIER_BYTES = 8
_RESERVED_BYTES = 1024  # of shared memory, which CUDA keeps for itself in each CTA
_MAX_STATIC_BYTES = 48 * 1024


def shared_bytes_per_cta(device: Device, ctas_per_sm: int) -> int:
    return (device.shared_bytes + _RESERVED_BYTES) // ctas_per_sm - _RESERVED_BYTES


@dataclass(frozen=True, kw_only=True, order=True)
class GemvTiling:
    """The template arguments of the kernels in gemv/."""

    block_m: int
    warps: int  # which split K
    mma_tiles: int  # along N
    ctas_per_sm: int
    staged: bool = False  # x comes through shared memory
    shared_table: bool = False  # the decoder's table is in shared memory

    @property
    def block_n(self) -> int:
        return MMA_ROWS * self.mma_tiles

    @property
    def accumulator_bytes(self) -> int:
        """The size of `CtaAccumulators`."""
        partial_sums = self.warps * self.block_m * (self.block_n + 4)  # with padded rows
        token_scales, biases, outer_scales = self.block_m, self.block_n, self.block_n
        return 4 * (partial_sums + token_scales + biases + outer_scales)

    def shared_bytes(self, problem: Problem) -> int:
        """Dynamic shared memory: `StagedShared`, which has two K steps of x for each warp."""
        step_k = 4 * CHUNK_BYTES * 8 // problem.weight.chunk_bits
        rings = 2 * self.warps * self.block_m * step_k * problem.input_bytes
        return rings + self.accumulator_bytes if self.staged else 0

    def fits(self, device: Device, problem: Problem) -> bool:
        """Whether an SM has shared memory for `ctas_per_sm` CTAs."""
        static = 0 if self.staged else self.accumulator_bytes
        if problem.experts is not None:
            static = 2 * static + BUCKETS_BYTES
        static += self.shared_table * NF4_TABLE_BYTES
        room = shared_bytes_per_cta(device, self.ctas_per_sm)
        return static <= _MAX_STATIC_BYTES and static + self.shared_bytes(problem) <= room


@dataclass(frozen=True, kw_only=True, order=True)
class GemmTiling:
    """The template arguments of gemm/config.cuh, and `split_k`, which is set at run time."""

    block_m: int
    consumers: int  # warpgroups
    mma_tiles: int = 1  # along N, for each consumer warp; if swapped, for the whole CTA
    steps: int = 4  # in a K block
    stages: int = 8
    ctas_per_sm: int = 1
    reorders_x: bool = False  # the producer permutes x, which makes decoding cheaper
    shared_table: bool = False  # the decoder's table is in shared memory
    swapped: bool = False  # x is the MMA's A operand: see gemm/mainloop_swapped.cuh
    multicast: int = 1  # CTAs of a cluster that share a tile of x
    result_row_bytes: int = 0  # of a tile's y, if it goes through gemm/buffered_stores.cuh
    split_k: int = 1  # CTAs of a cluster that share a tile of y

    @property
    def block_n(self) -> int:
        warps = 1 if self.swapped else self.consumers * WARPGROUP_WARPS
        return warps * self.mma_tiles * MMA_ROWS

    @property
    def block_k(self) -> int:
        return self.steps * STEP_K

    @property
    def wgmma_tiles(self) -> float:
        """`block_n` in units of 64, the rows of one warpgroup's MMA."""
        return self.block_n / (WARPGROUP_WARPS * MMA_ROWS)

    @property
    def box_m(self) -> int:
        """The tokens in one TMA box."""
        return self.block_m if self.block_m % 64 else 64

    def has_producer(self, device: Device) -> bool:
        """kHasProducer in gemm/config.cuh."""
        return device.architecture == HOPPER or self.block_m < 128

    def weight_tile(self, transpose: bool) -> tuple[int, int]:
        """The rows and columns of W in one stage, as W is stored."""
        return (self.block_k, self.block_n) if transpose else (self.block_n, self.block_k)

    def ring_bytes(self, problem: Problem) -> int:
        """The size of all the stages' x and codes."""
        bits = 8 * problem.input_bytes * self.block_m + problem.weight.chunk_bits * self.block_n
        return self.stages * self.block_k * bits // 8

    def _scales_bytes(self, problem: Problem) -> int:
        """An upper bound on the size of one stage's struct from gemm/stage_scales.cuh."""
        weight, (rows, columns) = problem.weight, self.weight_tile(problem.transpose)
        if self.swapped:
            has_groups = problem.inputs and problem.inputs.has_groups
            return 16 * self.block_m * bool(has_groups) + 128  # SwappedScales
        if problem.inputs:
            return 4 * self.block_m + 8 * (rows if weight.span else 2)  # PromotionScales
        spans = ceil_div(columns, weight.span) if weight.span else 0
        pitch = rows + (8 if weight.span == 16 else 16)
        factors = max(2 * (1 + weight.has_zero_points) * spans * pitch, 16) + 16  # FactorScales
        return factors + rows * columns * weight.decoder.high_bits // 8  # WithHighBits

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `GemmConfig::Shared`."""
        others = self.stages * (self._scales_bytes(problem) + 3 * _BARRIER_BYTES) + _BARRIER_BYTES
        results = self.block_m * self.result_row_bytes + 2 * _BARRIER_BYTES
        ring = round_up(self.ring_bytes(problem) + others, 1024)
        return ring + round_up(results, 1024) * bool(self.result_row_bytes)

    def tile_count(self, problem: Problem) -> int:
        return problem.m_tiles(self.block_m) * ceil_div(problem.n, self.block_n)
