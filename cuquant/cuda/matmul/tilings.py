"""Chooses a kernel and its tiles for a product, from its shape and the device alone."""

from collections.abc import Iterator
from math import ceil, hypot, sqrt
from typing import NamedTuple

from cuquant.core.arrays import BFLOAT16, DType, ceil_div, next_power_of_two, round_up
from cuquant.core.formats import MX_BLOCK
from cuquant.cuda.plan import Device

HOPPER = 90
MOST_UNSORTED_PAIRS = 64  # UnsortedPairs in groups.cuh


class Problem(NamedTuple):
    tokens: int  # with experts, pairs of a token and a slot
    outputs: int
    depth: int
    transpose: bool
    experts: int | None = None
    dtype: DType = BFLOAT16


class DecodeTiling(NamedTuple):
    """The template arguments of decode.cu."""

    tokens: int
    warps: int
    tiles: int
    resident: int
    staged: bool = False

    @property
    def outputs(self) -> int:
        return 16 * self.tiles

    @property
    def shared_bytes(self) -> int:
        """The size of `StagedMeeting`: rings, padded sums and biases."""
        each_token = 512 + 4 * (self.outputs + 4)
        return self.staged * (self.warps * self.tokens * each_token + 4 * self.outputs)


class Tiling(NamedTuple):
    """The template arguments of tiling.cuh, then the run-time settings."""

    tokens: int
    groups: int
    tiles: int
    blocks: int
    stages: int
    resident: int
    reorders: bool = False
    sharers: int = 1
    splits: int = 1

    @property
    def outputs(self) -> int:
        return 64 * self.groups * self.tiles

    @property
    def depth(self) -> int:
        return MX_BLOCK * self.blocks

    @property
    def box_tokens(self) -> int:
        return self.tokens if self.tokens % 64 else 64

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.depth * (4 * self.tokens + self.outputs) // 2

    @property
    def can_split(self) -> bool:
        return self.sharers == 1 and self.ring_bytes >= 4 * self.tokens * self.outputs

    @property
    def shared_bytes(self) -> int:
        """The size of `Tiling::Shared` at the most, in either orientation."""
        scales = (
            2 * self.outputs * self.blocks + 32 * max(self.outputs // MX_BLOCK, self.blocks) + 16
        )
        return round_up(self.ring_bytes + self.stages * (scales + 24), 1024)


def fitted(device: Device, tiling: Tiling) -> Tiling:
    """With as many of its stages as there is room for."""
    room = (device.shared_bytes + 1024) // tiling.resident - 1024
    while tiling.shared_bytes > room:
        tiling = tiling._replace(stages=tiling.stages - 1)
    return tiling


class Speed(NamedTuple):
    """Microseconds, fitted to timings on an H100. Only their ratios matter on other GPUs."""

    busy: float  # for each block and 1024 of depth, on a full multiprocessor
    alone: float  # the same, for a block that has one to itself
    tile: float  # to start and finish a tile


# Tiling(tokens, groups, tiles, blocks, stages, resident, reorders)
HOPPER_FORWARD = {
    Tiling(16, 1, 1, 4, 8, 3, True): Speed(1.86, 2.44, 0.1),
    Tiling(16, 3, 1, 4, 8, 1, True): Speed(3.94, 3.94, 1.23),
    Tiling(16, 4, 1, 4, 8, 1, True): Speed(4.59, 4.59, 1.77),
    Tiling(32, 1, 1, 4, 8, 2, True): Speed(2.08, 2.65, 0.71),
    Tiling(32, 2, 1, 4, 8, 1, True): Speed(3.64, 3.64, 0.86),
    Tiling(32, 3, 1, 4, 8, 1, True): Speed(4.54, 4.54, 1.44),
    Tiling(48, 2, 1, 4, 8, 1, True): Speed(4.12, 4.12, 1.1),
    Tiling(48, 3, 1, 4, 8, 1, True): Speed(5.47, 5.47, 1.42),
    Tiling(64, 1, 1, 4, 8, 2): Speed(2.61, 2.96, 1.26),
    Tiling(64, 2, 1, 4, 8, 1, True): Speed(4.77, 4.77, 1.32),
    Tiling(64, 3, 1, 4, 8, 1, True): Speed(6.2, 6.2, 1.53),
    Tiling(96, 2, 1, 4, 8, 1): Speed(5.61, 5.61, 0.87),
    Tiling(128, 2, 1, 4, 8, 1): Speed(6.36, 6.36, 1.3),
    Tiling(128, 3, 1, 4, 8, 1): Speed(8.87, 8.87, 1.7),
    Tiling(192, 2, 1, 2, 8, 1): Speed(8.47, 8.47, 1.05),
    Tiling(256, 2, 1, 2, 8, 1): Speed(10.59, 10.59, 1.18),
}
# Not for experts, whose few tiles for each block these would share out unevenly.
HOPPER_ONE_MATRIX = {
    Tiling(32, 2, 2, 4, 8, 1, True): Speed(6.82, 6.82, 1.41),
    Tiling(64, 2, 2, 4, 8, 1, True): Speed(7.55, 7.55, 2.37),
    Tiling(96, 3, 1, 4, 8, 1): Speed(7.83, 7.83, 1.23),
    Tiling(160, 2, 1, 4, 8, 1): Speed(7.36, 7.36, 1.59),
    Tiling(160, 3, 1, 2, 8, 1): Speed(10.74, 10.74, 0.88),
    Tiling(192, 3, 1, 2, 8, 1): Speed(12.22, 12.22, 0.67),
}
HOPPER_TRANSPOSED = {
    Tiling(16, 1, 2, 4, 8, 2): Speed(3.25, 4.2, 1.5),
    Tiling(32, 2, 2, 4, 8, 1): Speed(6.3, 6.3, 1.0),
    Tiling(64, 1, 2, 4, 8, 1): Speed(4.9, 4.9, 0.6),
    Tiling(64, 2, 2, 4, 8, 1): Speed(7.2, 7.2, 1.2),
    Tiling(128, 1, 2, 4, 8, 1): Speed(6.1, 6.1, 1.4),
    Tiling(128, 2, 2, 4, 8, 1): Speed(10.6, 10.6, 1.0),
}
PORTABLE_TRANSPOSED = {
    Tiling(16, 1, 2, 4, 6, 1): Speed(5.0, 5.0, 1.0),
    Tiling(64, 1, 2, 2, 8, 1): Speed(9.0, 9.0, 1.2),
    Tiling(64, 2, 2, 2, 8, 1): Speed(14.0, 14.0, 1.6),
}
PORTABLE_FORWARD = {
    Tiling(16, 1, 1, 4, 8, 2): Speed(2.5, 3.5, 1.0),
    Tiling(32, 2, 1, 4, 6, 1): Speed(6.0, 6.0, 1.0),
    Tiling(64, 1, 2, 2, 8, 1): Speed(10.0, 10.0, 1.2),
    Tiling(64, 2, 2, 2, 8, 1): Speed(15.0, 15.0, 1.6),
}
_SPLITS = (1, 2, 3, 4, 5, 6)
_BYTES_PER_MICROSECOND = 2.97e6


def candidates(device: Device, transpose: bool, routed: bool = False) -> dict[Tiling, Speed]:
    if device.architecture == HOPPER:
        forward = HOPPER_FORWARD if routed else HOPPER_FORWARD | HOPPER_ONE_MATRIX
        table = HOPPER_TRANSPOSED if transpose else forward
    else:
        table = PORTABLE_TRANSPOSED if transpose else PORTABLE_FORWARD
    return {fitted(device, tiling): speed for tiling, speed in table.items()}


def _token_tiles(problem: Problem, width: int) -> int:
    if problem.experts is None:
        return ceil_div(problem.tokens, width)
    return min(problem.tokens, max(problem.experts, ceil_div(problem.tokens, width)))


def with_splits(device: Device, problem: Problem, tiling: Tiling) -> Iterator[Tiling]:
    """`tiling`, then with each split of the depth whose blocks would all run at once."""
    yield tiling
    if device.architecture == HOPPER and problem.experts is None and tiling.can_split:
        tiles = _token_tiles(problem, tiling.tokens) * ceil_div(problem.outputs, tiling.outputs)
        for splits in _SPLITS[1:]:
            if (
                tiles <= _clusters_at_once(device, tiling.resident, splits)
                and splits * 2 * tiling.depth <= problem.depth
            ):
                yield tiling._replace(splits=splits)


def _clusters_at_once(device: Device, resident: int, size: int) -> int:
    """A cluster must fit in one group of multiprocessors, and chips differ in their groups."""
    if size <= 2:
        return device.multiprocessors * resident // size
    groups, rest = divmod(device.multiprocessors * 10 // 11, 16)
    return groups * (16 * resident // size) + rest * resident // size


def estimate(device: Device, problem: Problem, tiling: Tiling, speed: Speed) -> float:
    tiles = _token_tiles(problem, tiling.tokens) * ceil_div(problem.outputs, tiling.outputs)
    # Large clusters of small blocks crowd into some multiprocessors, and leave others idle.
    is_crowded = tiling.resident > 1 and tiling.splits * tiling.resident > 4
    used = device.multiprocessors * 6 // 7 if is_crowded else device.multiprocessors
    blocks = ceil_div(tiles * tiling.splits, used)
    rounds = ceil_div(blocks, tiling.resident)
    depth = ceil_div(problem.depth, tiling.depth * tiling.splits) * tiling.depth / 1024
    work = depth * max(blocks * speed.busy, rounds * speed.alone)
    reading = problem.outputs * problem.depth * 17 / 32 / _BYTES_PER_MICROSECOND
    overlapped = sqrt(hypot(work**2, reading**2))  # the longer, and more if they are close
    adding = (tiling.splits > 1) * (0.97 + tiling.tokens * tiling.outputs / 8900)
    return overlapped + rounds * speed.tile + adding


def _with_sharing(device: Device, problem: Problem, tiling: Tiling) -> Tiling:
    """Long products are limited by power, and pairs of blocks that share x spend less of it."""
    output_tiles = ceil_div(problem.outputs, tiling.outputs)

    def rounds(outputs: int) -> int:
        return ceil_div(_token_tiles(problem, tiling.tokens) * outputs, device.multiprocessors)

    is_long = tiling.tokens == 256 and problem.experts is None and rounds(output_tiles) > 2
    pairs_up = rounds(round_up(output_tiles, 2)) == rounds(output_tiles)
    return tiling._replace(sharers=2) if is_long and pairs_up else tiling


def _expert_decoding(device: Device, problem: Problem, experts: int) -> DecodeTiling | None:
    if problem.tokens > MOST_UNSORTED_PAIRS:
        return None
    if problem.tokens > max(2 * experts, 8):
        return DecodeTiling(8, 4, 2, 3)
    # Only here do so many blocks have registers enough.
    if device.architecture == HOPPER and problem.dtype == BFLOAT16:
        return DecodeTiling(4, 4, 1, 6 if problem.tokens <= 8 else 7)
    return DecodeTiling(4, 8, 2, 2) if problem.tokens <= 8 else DecodeTiling(4, 4, 2, 4)


def _dense_decoding(device: Device, problem: Problem) -> DecodeTiling | None:
    """The most warps for each row with which all blocks still run at once."""
    tokens = max(next_power_of_two(problem.tokens), 4)
    row_tiles = ceil_div(problem.outputs, 16) / device.multiprocessors
    # Every block reads all of x. For 16 long rows that costs more than a cluster's sum does.
    if row_tiles <= 3 and (tokens == 8 or (tokens == 16 and problem.depth <= 8192)):
        tiles = ceil(row_tiles)
        staged = DecodeTiling(tokens, 16 if tiles == 1 else 12, tiles, 1, staged=True)
        if staged.shared_bytes <= device.shared_bytes:
            return staged
    if tokens > 8:
        return None
    if row_tiles <= 2 and problem.depth >= (2048 if row_tiles <= 1 else 3584):
        return DecodeTiling(tokens, 16, ceil(row_tiles), 1)
    if row_tiles <= 3 and tokens == 4:
        return DecodeTiling(tokens, 8, 1, 3)
    return DecodeTiling(tokens, 8, 2, 2) if row_tiles <= 4 else DecodeTiling(tokens, 4, 2, 4)


def _decoding(device: Device, problem: Problem) -> DecodeTiling | None:
    if problem.transpose:
        return None
    if problem.experts is None:
        return _dense_decoding(device, problem)
    return _expert_decoding(device, problem, problem.experts)


def choose(device: Device, problem: Problem, width: int | None = None) -> DecodeTiling | Tiling:
    """`width` fixes the tokens of a tile, for pairs that are sorted already."""
    if decoding := _decoding(device, problem):
        return decoding

    table = candidates(device, problem.transpose, routed=problem.experts is not None)
    if problem.experts is not None:
        # Wide enough that most experts need one tile, if tokens are spread evenly.
        load = problem.tokens / max(problem.experts, 1)
        widths = sorted({tiling.tokens for tiling in table})
        width = width or next((w for w in widths if w >= load + 2 * sqrt(load)), widths[-1])
    options = [
        (estimate(device, problem, split, speed), split)
        for tiling, speed in table.items()
        if width in (None, tiling.tokens)
        for split in with_splits(device, problem, tiling)
    ]
    return _with_sharing(device, problem, min(options)[1])
