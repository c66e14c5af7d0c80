"""Activations as data: each names its CUDA struct, and has its own float64 formula."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import Shape

Point: TypeAlias = tuple[np.ndarray, np.ndarray]  # values and slopes


class Function(NamedTuple):
    struct: str  # in kernels_cu/activations/functions.cuh
    formula: Callable[[np.ndarray], Point]


def _sigmoid(z: np.ndarray) -> Point:
    rising, falling = 1 / (1 + np.exp(-z)), 1 / (1 + np.exp(z))
    return rising, rising * falling


def _weighted_by_sigmoid(x: np.ndarray, z: np.ndarray, rate: np.ndarray | float) -> Point:
    """x s(z), where `rate` is dz/dx."""
    weight, slope = _sigmoid(z)
    return x * weight, weight + x * slope * rate


def _swish(x: np.ndarray, alpha: float) -> Point:
    return _weighted_by_sigmoid(x, alpha * x, alpha)


def _gelu(x: np.ndarray) -> Point:
    """(1 + tanh(u)) / 2 is s(2u), which loses no digits in the lower tail."""
    twice, cubic = 2 * math.sqrt(2 / math.pi), 0.044715 * x * x
    return _weighted_by_sigmoid(x, twice * x * (1 + cubic), twice * (1 + 3 * cubic))


def _erf_gelu(x: np.ndarray) -> Point:
    below = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
    return x * below, below + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _relu(x: np.ndarray) -> Point:
    value = np.where(x <= 0, 0.0, x)
    return value, np.sign(value)


def _squared_relu(x: np.ndarray) -> Point:
    positive, _ = _relu(x)
    return positive * positive, 2 * positive


FUNCTIONS = {
    "gelu": Function("Gelu", _gelu),
    "erf_gelu": Function("ErfGelu", _erf_gelu),
    "qgelu": Function("QuickGelu", lambda x: _swish(x, 1.702)),
    "relu": Function("Relu", _relu),
    "srelu": Function("SquaredRelu", _squared_relu),
    "silu": Function("Silu", lambda x: _swish(x, 1.0)),
    "sigmoid": Function("Sigmoid", _sigmoid),
}


class Clamp(NamedTuple):
    """The constants of `clamped_swiglu`. Both back ends round them to float32."""

    limit: float
    alpha: float
    linear_offset: float

    def sides(self, a: np.ndarray, b: np.ndarray) -> tuple[Point, Point]:
        """The two factors of the result, from float64 `a` and `b`."""
        limit, alpha, offset = (float(np.float32(constant)) for constant in self)
        swish, slope = _swish(np.minimum(a, limit), alpha)
        passes = np.where(np.isnan(b), b, np.abs(b) <= limit)
        return (swish, slope * (a <= limit)), (np.clip(b, -limit, limit) + offset, passes)


class Activation(NamedTuple):
    """The options of one call, forward or backward."""

    function: str  # a key of FUNCTIONS
    interleave: int | None = None  # None if there is no gate
    clamp: Clamp | None = None  # takes the function's place
    return_dense: bool = False
    return_scale_grad: bool = False

    def result_shape(self, shape: Shape) -> Shape:
        """The shape of the forward result, for an x of `shape`."""
        return (*shape[:-1], shape[-1] // 2) if shape and self.interleave is not None else shape


def checked_clamp(function: str, limit: float, alpha: float, linear_offset: float) -> Clamp:
    unlimited = isinstance(limit, float | np.floating) and limit == math.inf
    limit = math.inf if unlimited else checks.finite(function, "limit", limit)
    if limit <= 0:
        raise ValueError(f"{function}: limit must be positive, not {limit}; math.inf turns it off")
    alpha = checks.finite(function, "alpha", alpha)
    return Clamp(limit, alpha, checks.finite(function, "linear_offset", linear_offset))
