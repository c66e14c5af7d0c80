"""MXFP4 products on the host, in float64."""

import numpy as np

from cuquant.core.arrays import FLOAT64
from cuquant.core.formats import E2M1, FORMATS, MX_BLOCK
from cuquant.core.options import Product
from cuquant.reference import elements, scales


def decode_weight(data: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """The exact values, ``[..., N, K]``. float64 holds those that pass float32's range."""
    codes = elements.unpack(E2M1, data.reshape(*stored.shape, MX_BLOCK // 2), MX_BLOCK)
    values = elements.decode(E2M1, codes).astype(FLOAT64)
    values *= scales.decode(FORMATS["mxfp4"], stored)[..., None]
    return values.reshape(*stored.shape[:-1], stored.shape[-1] * MX_BLOCK)


def product(
    x: np.ndarray, data: np.ndarray, stored: np.ndarray, bias: np.ndarray | None, transpose: bool
) -> np.ndarray:
    weight = decode_weight(data, stored)
    y = x.astype(FLOAT64) @ (weight if transpose else weight.T)
    return y if bias is None else y + bias.astype(FLOAT64)


def matmul(
    options: Product, x: np.ndarray, data: np.ndarray, stored: np.ndarray, bias: np.ndarray | None
) -> tuple[np.ndarray]:
    y = product(x, data, stored, bias, options.transpose)
    return (elements.round_once(y, options.dtype or x.dtype),)
