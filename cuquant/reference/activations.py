"""Activations and their gradients on the host, in float64."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64
from cuquant.core.formulas import FUNCTIONS, Activation, Point
from cuquant.reference.elements import round_once
from cuquant.reference.slabs import Box, LazyArray, row_sums, slabs, whole

Columns = slice | np.ndarray


class _Call:
    """A call's operands, read at some `rows` and `columns` of the forward result."""

    def __init__(self, options: Activation, x: np.ndarray, row_scale: np.ndarray | None) -> None:
        self.options, self.x, self.row_scale = options, np.atleast_1d(x), row_scale
        self.shape = options.result_shape(self.x.shape)
        self.run = options.interleave or self.shape[-1] or 1

    def columns_of_sides(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        """Where x has the activated and the linear side of a gate."""
        numbers = _numbers(columns)
        activated = numbers + numbers // self.run * self.run
        return activated, activated + self.run

    def factors(self, rows: Box, columns: Columns) -> tuple[Point, Point]:
        """The result is the product of these two. With no gate the second is 1."""
        options, one = self.options, np.ones(())
        formula = FUNCTIONS[options.function].formula
        if options.interleave is None:
            return formula(_read(self.x, rows, columns)), (one, one)
        a, b = (_read(self.x, rows, side) for side in self.columns_of_sides(columns))
        return options.clamp.sides(a, b) if options.clamp else (formula(a), (b, one))

    def unscaled_result(self, box: Box) -> np.ndarray:
        (activated, _), (linear, _) = self.factors(box[:-1], box[-1])
        return activated * linear

    def scaled(self, values: np.ndarray, rows: Box) -> np.ndarray:
        if self.row_scale is None:
            return values
        return values * self.row_scale[(*rows, None)].astype(FLOAT64)

    def gradients(self, grad: np.ndarray, rows: Box, columns: Columns) -> list[np.ndarray]:
        """Of x, or of each side of a gate."""
        (activated, slope), (linear, linear_slope) = self.factors(rows, columns)
        scaled = self.scaled(_read(grad, rows, columns), rows)
        sides = [scaled * slope * linear]
        if self.options.interleave is not None:
            sides.append(scaled * activated * linear_slope)
        return [round_once(side, self.x.dtype) for side in sides]


def _numbers(columns: Columns) -> np.ndarray:
    return np.arange(columns.start, columns.stop) if isinstance(columns, slice) else columns


def _read(array: np.ndarray, rows: Box, columns: Columns) -> np.ndarray:
    index: tuple[Columns, ...] = (*rows, columns)
    return array[index].astype(FLOAT64, order="C")


def forward(options: Activation, x: np.ndarray, row_scale: np.ndarray | None) -> tuple[LazyArray]:
    call = _Call(options, x, row_scale)

    def read(box: Box) -> np.ndarray:
        return round_once(call.scaled(call.unscaled_result(box), box[:-1]), x.dtype)

    return (LazyArray(call.shape, x.dtype, read),)


@dataclass(kw_only=True)
class _GatedGradient(LazyArray):
    """Written both sides at once, since it may be taking the place of x."""

    write_sides: Callable[[np.ndarray], None]

    def write(self, out: np.ndarray) -> None:
        self.write_sides(out)


def _gated_gradient(call: _Call, grad: np.ndarray) -> LazyArray:
    def read(box: Box) -> np.ndarray:
        runs, offsets = np.divmod(_numbers(box[-1]), call.run)
        of_activated, of_linear = call.gradients(grad, box[:-1], runs // 2 * call.run + offsets)
        return np.where(runs % 2, of_linear, of_activated)

    def write_sides(dx: np.ndarray) -> None:
        for box in slabs(whole(call.shape)):
            rows, columns = box[:-1], box[-1]
            sides = call.gradients(grad, rows, columns)
            for place, side in zip(call.columns_of_sides(columns), sides, strict=True):
                dx[rows][..., place] = side

    return _GatedGradient(call.x.shape, call.x.dtype, read, write_sides=write_sides)


def _scale_gradient(call: _Call, grad: np.ndarray) -> np.ndarray:
    def terms(box: Box) -> np.ndarray:
        return grad[box].astype(FLOAT64) * call.unscaled_result(box)

    sums = np.empty(call.shape[:-1], FLOAT32)
    for box in slabs(whole(call.shape), {-1: call.shape[-1]}):
        sums[box[:-1]] = round_once(row_sums(terms, box)[..., 0], FLOAT32)
    return sums


def backward(
    options: Activation, x: np.ndarray, grad: np.ndarray, row_scale: np.ndarray | None
) -> tuple[LazyArray, LazyArray | None, np.ndarray | None]:
    call, grad = _Call(options, x, row_scale), np.atleast_1d(grad)
    # First, while x and grad are sure to be whole: `out` may be either.
    scale_grad = _scale_gradient(call, grad) if options.return_scale_grad else None
    if options.interleave is None:
        dx = LazyArray(call.shape, x.dtype, lambda box: call.gradients(grad, box[:-1], box[-1])[0])
    else:
        dx = _gated_gradient(call, grad)
    return dx, dx if options.return_dense else None, scale_grad
