"""Chooses a kernel and its tiles for a product, from its shape and the device alone."""

from typing import NamedTuple

from cuquant.arrays import ceil_div, round_up
from cuquant.cuda.plan import Device

BLOCK = 32
HOPPER = 90
MOST_UNSORTED_PAIRS = 64  # RoutedTokens in decode.cu


class Problem(NamedTuple):
    tokens: int  # with experts, pairs of a token and a slot
    outputs: int
    depth: int
    transpose: bool
    experts: int | None = None


class DecodeTiling(NamedTuple):
    """The template arguments of decode.cu, then its run-time settings."""

    tokens: int
    warps: int
    tiles: int
    resident: int
    early: bool
    prefetch_bytes: int = 0
    ahead: int = 128

    @property
    def outputs(self) -> int:
        return 16 * self.tiles


class Tiling(NamedTuple):
    """The template arguments of tiling.cuh, then the run-time settings."""

    tokens: int
    groups: int
    tiles: int
    blocks: int
    stages: int
    resident: int
    splits: int = 1
    prefetch_bytes: int = 0
    band: int = 8

    @property
    def outputs(self) -> int:
        return 64 * self.groups * self.tiles

    @property
    def depth(self) -> int:
        return BLOCK * self.blocks

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.depth * (4 * self.tokens + self.outputs) // 2

    @property
    def can_split(self) -> bool:
        return self.ring_bytes >= 4 * self.tokens * self.outputs

    @property
    def shared_bytes(self) -> int:
        """The size of `Tiling::Shared` at the most, in either orientation."""
        scales = 2 * self.outputs * self.blocks + 16 * max(self.outputs // BLOCK, self.blocks) + 16
        return round_up(self.ring_bytes + self.stages * (scales + 16), 1024)


def fitted(device: Device, tiling: Tiling) -> Tiling:
    """With as many of its stages as there is room for."""
    room = (device.shared_bytes + 1024) // tiling.resident - 1024
    while tiling.shared_bytes > room:
        tiling = tiling._replace(stages=tiling.stages - 1)
    return tiling


def choose(device: Device, problem: Problem, tokens: int | None = None) -> DecodeTiling | Tiling:
    """`tokens` fixes the tokens of a tile, for pairs that are sorted already."""
    few = 8 if problem.experts is None else MOST_UNSORTED_PAIRS
    if problem.tokens <= few and not problem.transpose:
        width = 4 if problem.tokens <= 4 else 8
        return DecodeTiling(width, 8, 1, 3, width < 8, 512)
    load = ceil_div(problem.tokens, problem.experts or 1)
    width = tokens or (
        16 if load <= 16 else 64 if load <= 64 or device.architecture != HOPPER else 128
    )
    tiling = fitted(device, Tiling(width, 2, 2, 4, 6, 1))
    if device.architecture == HOPPER and problem.experts is None:
        tiles = ceil_div(problem.tokens, width) * ceil_div(problem.outputs, tiling.outputs)
        splits = min(4, device.multiprocessors // max(tiles, 1), problem.depth // 256)
        tiling = tiling._replace(splits=max(splits, 1))
    return tiling
