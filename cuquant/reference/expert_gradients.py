"""The sums in the gradients of an expert layer on the host, in float64."""

import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64


def _row_of_each_pair(grad: np.ndarray, indices: np.ndarray) -> np.ndarray:
    rows = grad if grad.ndim == 3 else grad[:, None]
    return np.broadcast_to(rows, (*indices.shape, grad.shape[-1]))


def sum_by_expert(
    experts: int, grad: np.ndarray, indices: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray]:
    rows = _row_of_each_pair(grad, indices)
    factors = np.ones(indices.shape) if weights is None else weights.astype(FLOAT64)
    sums = np.zeros((experts, grad.shape[-1]), FLOAT32)
    for expert in range(experts):
        chosen = indices == expert
        sums[expert] = (factors[chosen, None] * rows[chosen].astype(FLOAT64)).sum(axis=0)
    return (sums,)


def dot_by_expert(
    options: None, grad: np.ndarray, indices: np.ndarray, bias: np.ndarray
) -> tuple[np.ndarray]:
    rows = _row_of_each_pair(grad, indices)
    dots = np.zeros(indices.shape, FLOAT32)
    for expert, own_bias in enumerate(bias.astype(FLOAT64)):
        chosen = indices == expert
        dots[chosen] = (rows[chosen].astype(FLOAT64) * own_bias).sum(axis=-1)
    return (dots,)
