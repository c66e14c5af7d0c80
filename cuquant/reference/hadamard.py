"""The Hadamard transform, in float64."""

import numpy as np

from cuquant.core.arrays import FLOAT64, next_power_of_two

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
) -> np.ndarray:
    moved = np.moveaxis(np.atleast_1d(x), axis, -1)
    length = block or moved.shape[-1]
    flips = 1.0 if signs is None else signs[:length].astype(FLOAT64)
    if not x.size:
        return x.copy()
    runs = np.zeros((x.size // length, next_power_of_two(length)), FLOAT64)
    runs[:, :length] = moved.reshape(-1, length)
    if not transpose:
        runs[:, :length] *= flips
    result = _transform(runs)[:, :length] * (scale * flips if transpose else scale)
    return np.moveaxis(result.astype(x.dtype).reshape(moved.shape), -1, axis).reshape(x.shape)
