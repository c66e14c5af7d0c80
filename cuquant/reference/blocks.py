"""Blocks: which values share a scale."""

from dataclasses import dataclass

import numpy as np

from cuquant.core.arrays import FLOAT32, INT64, Shape
from cuquant.core.formats import Block


def group_ends(counts: np.ndarray, rows: int) -> np.ndarray:
    """The row after each group. Negative counts are 0, and counts stop at the last row."""
    return np.minimum(np.cumsum(np.clip(counts, 0, rows), dtype=INT64), rows)


@dataclass(frozen=True)
class Blocks:
    """The blocks of an array of `shape`. With group `ends`, "tensor" means each group."""

    block: Block
    shape: Shape
    ends: np.ndarray | None = None

    def _sides(self) -> list[tuple[int, int]]:
        """Each blocked axis, with the length of a block along it."""
        if isinstance(self.block, tuple):
            return [(-1, self.block[1]), (-2, self.block[0])]
        return [(-1, int(self.block))]

    def peaks(self, values: np.ndarray) -> np.ndarray:
        """The largest magnitude of each block, in the shape of its scales. NaN wins."""
        magnitudes = np.abs(values)
        if self.block == "row":
            return magnitudes.max(axis=-1, keepdims=True, initial=0)
        if self.block == "tensor":
            if self.ends is None:
                return np.asarray(magnitudes.max(initial=0))
            groups = np.split(magnitudes, self.ends)[:-1]
            return np.array([group.max(initial=0) for group in groups], FLOAT32)
        for axis, side in self._sides():
            magnitudes = np.maximum.reduceat(magnitudes, np.arange(0, self.shape[axis], side), axis)
        return magnitudes

    def spread(self, scales: np.ndarray) -> np.ndarray:
        """One number a block, made to broadcast against the values. Padding rows get 1."""
        if self.block == "tensor" and self.ends is not None:
            groups = np.searchsorted(self.ends, np.arange(self.shape[0]), side="right")
            return np.append(scales, np.float32(1))[groups, None]
        if isinstance(self.block, str):
            return scales
        for axis, side in self._sides():
            scales = scales.take(np.arange(self.shape[axis]) // side, axis)
        return scales
