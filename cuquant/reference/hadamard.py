"""The Hadamard transform, in float64."""

import numpy as np

from cuquant.core.arrays import FLOAT64, next_power_of_two, round_up
from cuquant.reference.slabs import Box, LazyArray, shape_of, slabs, with_side, within

RADIX = 64  # the widest factor applied at once, as a matrix product


def _matrix(size: int) -> np.ndarray:
    """Sylvester's: an entry is -1 where its row and column share an odd number of bits."""
    index = np.arange(size)
    return 1.0 - 2.0 * (np.bitwise_count(index[:, None] & index) % 2)


def _transform(runs: np.ndarray) -> np.ndarray:
    """Each row of a matrix. The whole is the Kronecker product of its factors."""
    count, size = runs.shape
    done = min(size, RADIX)
    runs = runs.reshape(-1, done) @ _matrix(done)
    while done < size:
        factor = min(size // done, RADIX)
        runs = _matrix(factor) @ runs.reshape(-1, factor, done)
        done *= factor
    return runs.reshape(count, size)


def hadamard(
    x: np.ndarray,
    scale: float,
    axis: int,
    block: int | None,
    signs: np.ndarray | None,
    transpose: bool,
) -> LazyArray:
    x = np.atleast_1d(x)
    length = block or x.shape[axis] or 1
    flips = np.ones(()) if signs is None else signs[:length]

    def transformed(values: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(values, axis, -1)
        runs = np.zeros((values.size // length, next_power_of_two(length)), FLOAT64)
        runs[:, :length] = moved.reshape(-1, length)
        if not transpose:
            runs[:, :length] *= flips.astype(FLOAT64)
        result = _transform(runs)[:, :length]
        result *= scale * flips.astype(FLOAT64) if transpose else scale
        return np.moveaxis(result.astype(x.dtype).reshape(moved.shape), -1, axis)

    def read(box: Box) -> np.ndarray:
        """A quantizer's slab may cut runs, which are then transformed whole and cut afterwards."""
        values, wanted = np.empty(shape_of(box), x.dtype), box[axis]
        runs = slice(wanted.start // length * length, round_up(wanted.stop, length))
        for slab in slabs(with_side(box, axis, runs), {axis: length}) if values.size else ():
            side = slice(max(slab[axis].start, wanted.start), min(slab[axis].stop, wanted.stop))
            kept = with_side(slab, axis, side)
            values[within(kept, box)] = transformed(x[slab])[within(kept, slab)]
        return values

    return LazyArray(x.shape, x.dtype, read, axis, length)
