"""Softmax and its gradient, in float64. A slab may hold a part of a row, so sums come first."""

import numpy as np

from cuquant.core.arrays import FLOAT64
from cuquant.core.options import SoftmaxOptions
from cuquant.reference.slabs import (
    Box,
    LazyArray,
    remembering_last,
    row_sums,
    shape_of,
    slabs,
    with_side,
    within,
)


def softmax(options: SoftmaxOptions, x: np.ndarray) -> tuple[LazyArray]:
    (axis, multiplier), x = options, np.atleast_1d(x)
    one, row = slice(0, 1), slice(0, x.shape[axis])

    def logits(box: Box) -> np.ndarray:
        """Before the multiplier's size. -inf stays a mask under any sign."""
        values = x[box].astype(FLOAT64)
        signed = np.where(values == np.inf, np.nan, values * np.sign(multiplier))
        return np.where(values == -np.inf, -np.inf, signed)

    def weights(box: Box, extremes: np.ndarray) -> np.ndarray:
        own = logits(box)
        return np.where(own == -np.inf, 0.0, np.exp((own - extremes) * abs(multiplier)))

    @remembering_last
    def extremes_and_sums(rows: Box) -> tuple[np.ndarray, np.ndarray]:
        extremes = np.full(shape_of(with_side(rows, axis, one)), -np.inf)

        def extremes_of(box: Box) -> np.ndarray:
            return extremes[with_side(within(box, rows), axis, one)]

        for box in slabs(rows):
            own = extremes_of(box)
            np.maximum(own, logits(box).max(axis, keepdims=True, initial=-np.inf), out=own)
        return extremes, row_sums(lambda box: weights(box, extremes_of(box)), rows, axis)

    def read(box: Box) -> np.ndarray:
        extremes, sums = extremes_and_sums(with_side(box, axis, row))
        return (weights(box, extremes) / sums).astype(x.dtype)

    return (LazyArray(x.shape, x.dtype, read, axis),)


def softmax_backward(options: SoftmaxOptions, grad: np.ndarray, y: np.ndarray) -> tuple[LazyArray]:
    (axis, multiplier), grad, y = options, np.atleast_1d(grad), np.atleast_1d(y)

    @remembering_last
    def means(rows: Box) -> np.ndarray:
        return row_sums(lambda box: grad[box].astype(FLOAT64) * y[box].astype(FLOAT64), rows, axis)

    def read(box: Box) -> np.ndarray:
        centred = grad[box].astype(FLOAT64) - means(with_side(box, axis, slice(0, y.shape[axis])))
        return (y[box].astype(FLOAT64) * centred * multiplier).astype(y.dtype)

    return (LazyArray(y.shape, y.dtype, read, axis),)
