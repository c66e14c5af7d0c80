"""Softmax and its gradient, in float64."""

import numpy as np

from cuquant.core.arrays import FLOAT64


def softmax(x: np.ndarray, axis: int, multiplier: float) -> np.ndarray:
    values = np.atleast_1d(x).astype(FLOAT64)
    masked = values == -np.inf
    logits = np.where(values == np.inf, np.nan, values * np.sign(multiplier))
    logits[masked] = -np.inf
    extreme = logits.max(axis, keepdims=True, initial=-np.inf)
    weights = np.where(masked, 0.0, np.exp((logits - extreme) * abs(multiplier)))
    return (weights / weights.sum(axis, keepdims=True)).astype(x.dtype).reshape(x.shape)


def softmax_backward(grad: np.ndarray, y: np.ndarray, axis: int, multiplier: float) -> np.ndarray:
    incoming, weights = (np.atleast_1d(array).astype(FLOAT64) for array in (grad, y))
    mean = (incoming * weights).sum(axis, keepdims=True)
    return (weights * (incoming - mean) * multiplier).astype(y.dtype).reshape(y.shape)
