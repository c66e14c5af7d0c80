"""Activations and their gradients on the host, in float64."""

import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64
from cuquant.core.formulas import FUNCTIONS, Activation, Point
from cuquant.reference.elements import round_once


def split(x: np.ndarray, interleave: int) -> tuple[np.ndarray, np.ndarray]:
    """The activated and the linear side of a gate."""
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    runs = x.reshape(-1, 2, interleave or shape[-1] or 1)
    return runs[:, 0].reshape(shape), runs[:, 1].reshape(shape)


def join(a: np.ndarray, b: np.ndarray, interleave: int) -> np.ndarray:
    """The inverse of `split`."""
    *leading, width = a.shape
    runs = [side.reshape(-1, interleave or width or 1) for side in (a, b)]
    return np.stack(runs, axis=1).reshape(*leading, 2 * width)


def _factors(options: Activation, x: np.ndarray) -> tuple[Point, Point]:
    """The result is the product of these two. With no gate the second is 1."""
    formula, one = FUNCTIONS[options.function].formula, np.ones(())
    if options.interleave is None:
        return formula(x), (one, one)
    a, b = split(x, options.interleave)
    return options.clamp.sides(a, b) if options.clamp else (formula(a), (b, one))


def _scaled(values: np.ndarray, row_scale: np.ndarray | None) -> np.ndarray:
    return values if row_scale is None else values * row_scale.astype(FLOAT64)[..., None]


def forward(options: Activation, x: np.ndarray, row_scale: np.ndarray | None) -> tuple[np.ndarray]:
    (activated, _), (linear, _) = _factors(options, np.atleast_1d(x).astype(FLOAT64))
    y = round_once(_scaled(activated * linear, row_scale), x.dtype)
    return (y.reshape(options.result_shape(x.shape)),)


def backward(
    options: Activation, x: np.ndarray, grad: np.ndarray, row_scale: np.ndarray | None
) -> tuple[np.ndarray | None, ...]:
    (activated, slope), (linear, linear_slope) = _factors(options, np.atleast_1d(x).astype(FLOAT64))
    grad = grad.astype(FLOAT64)
    scaled = _scaled(grad, row_scale)
    dx = scaled * slope * linear
    if options.interleave is not None:
        dx = join(dx, scaled * activated * linear_slope, options.interleave)
    dx = round_once(dx, x.dtype).reshape(x.shape)
    scale_grad = None
    if options.return_scale_grad:
        scale_grad = round_once((grad * (activated * linear)).sum(axis=-1), FLOAT32)
    return dx, dx if options.return_dense else None, scale_grad
