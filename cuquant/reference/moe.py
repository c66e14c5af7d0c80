"""Mixtures of experts on the host, an expert at a time."""

import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64, DType
from cuquant.core.formats import MX_BLOCK
from cuquant.core.options import Gate, Product
from cuquant.reference import activations
from cuquant.reference.elements import round_once
from cuquant.reference.matmul import product


def _grouped_product(
    x: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    stored: np.ndarray,
    bias: np.ndarray | None,
    transpose: bool,
    dtype: DType,
) -> np.ndarray:
    rows = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*indices.shape, x.shape[-1]))
    outputs = stored.shape[2] * MX_BLOCK if transpose else stored.shape[1]
    y = np.zeros((*indices.shape, outputs), dtype)
    for expert in np.intersect1d(indices, np.arange(len(stored))):
        chosen = indices == expert
        own_bias = None if bias is None else bias[expert]
        exact = product(rows[chosen], data[expert], stored[expert], own_bias, transpose)
        y[chosen] = round_once(exact, dtype)
    return y


def moe_matmul(
    options: Product,
    x: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    stored: np.ndarray,
    bias: np.ndarray | None,
) -> tuple[np.ndarray]:
    dtype = options.dtype or x.dtype
    return (_grouped_product(x, indices, data, stored, bias, options.transpose, dtype),)


def moe(
    gate: Gate,
    x: np.ndarray,
    indices: np.ndarray,
    routing_weights: np.ndarray,
    gate_up: np.ndarray,
    gate_up_scales: np.ndarray,
    down: np.ndarray,
    down_scales: np.ndarray,
    gate_up_bias: np.ndarray | None,
    down_bias: np.ndarray | None,
) -> tuple[np.ndarray]:
    both = _grouped_product(x, indices, gate_up, gate_up_scales, gate_up_bias, False, x.dtype)
    (hidden,) = activations.forward(gate.activation, both, None)
    slots = _grouped_product(hidden, indices, down, down_scales, down_bias, False, FLOAT32)
    weights = np.where((indices >= 0) & (indices < len(down)), routing_weights.astype(FLOAT64), 0)
    return (round_once((slots * weights[..., None]).sum(axis=1), x.dtype),)
