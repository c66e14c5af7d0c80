"""Chooses the codes and scales of one matrix, with NumPy or CuPy.

With e a row's error and H the Hessian, the row's loss is ``e H e^T``. Error feedback (GPTQ: Frantar
et al., 2022) rounds columns in order, each making up for those before it. It is run in two orders,
each row keeps its better result, and coordinate descent then polishes that.

Matrices are held transposed, ``[columns, rows]``, so that a column is contiguous.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from cuquant.core.arrays import FLOAT32, Array, round_up
from cuquant.core.formats import Parts
from cuquant.interop import call
from cuquant.ops.calibration.grid import Grid, Scales
from cuquant.ops.calibration.sweep import SWEEP

PANEL = 128  # the most columns in one sweep; errors reach later panels by a matrix product
DESCENTS = 2
LEAST_DAMPING = 1e-6  # float32 could not tell less from none


class Choice(NamedTuple):
    rounded: Array  # [columns, rows]
    scales: Scales  # [blocks, rows]


class Feedback(NamedTuple):
    """H, with its columns in `order`, as ``C diag(importance) C^T`` for a unit upper triangular C.

    So the loss is the sum over j of ``importance[j] * (e[: j + 1] @ C[: j + 1, j]) ** 2``.
    """

    order: Array
    coupling: Array  # C
    importance: Array


class Search:
    def __init__(self, grid: Grid, weight: Array, hessian: Array, damping: float) -> None:
        self._grid, self._xp = grid, grid.xp
        xp, (rows, self._width) = grid.xp, weight.shape
        whole_row, block = round_up(self._width, PANEL), grid.scheme.block
        self._block = min(block, whole_row) if isinstance(block, int) else whole_row

        # A short last block is filled with zeros, which no input reaches.
        columns = round_up(self._width, self._block)
        self._weight = xp.zeros((columns, rows), FLOAT32)
        self._weight[: self._width] = weight.T.astype(FLOAT32) / grid.unit
        self._hessian = xp.zeros((columns, columns), FLOAT32)
        if (amax := float(hessian.diagonal().max())) > 0:
            scaled = hessian / amax
            self._hessian[: self._width, : self._width] = scaled / scaled.diagonal().mean()
        self._damping = 0.0
        self._damp(max(damping, LEAST_DAMPING))

    def run(self) -> Parts:
        choice = self._by_columns()
        if self._block <= PANEL:
            choice = self._better_rows(choice, self._by_blocks())
        for _ in range(DESCENTS):
            if self._grid.has_fine_scales:
                self._refit_scales(choice)
            self._descend(choice)
        blocks = choice.rounded.reshape(-1, self._block, choice.rounded.shape[-1])
        return self._grid.encode(blocks, choice.scales, self._width)

    def _damp(self, damping: float) -> None:
        self._xp.fill_diagonal(self._hessian, self._hessian.diagonal() + (damping - self._damping))
        self._damping = damping

    def _feedback(self, order: Array) -> Feedback:
        """Rounding can leave a singular Hessian a little indefinite, which more damping cures."""
        backward = order[::-1]
        while (lower := _cholesky(self._xp, self._hessian[backward][:, backward])) is None:
            if self._damping >= 1:
                raise ValueError("hessian is not positive semi-definite, as a sum of x^T x is")
            self._damp(10 * self._damping)
        upper = lower[::-1, ::-1]
        return Feedback(order, upper / upper.diagonal(), upper.diagonal() ** 2)

    def _spans(self, length: int) -> list[slice]:
        columns = len(self._weight)
        return [slice(start, min(start + length, columns)) for start in range(0, columns, length)]

    def _sweep(
        self, values: Array, anchors: Array, coupling: Array, importance: Array, scales: Scales
    ) -> Any:
        operands = (values, anchors, coupling, importance, *scales)
        return call(SWEEP, self._grid.scheme.format, operands)

    def _empty_scales(self) -> Scales:
        shape = (len(self._weight) // self._block, self._weight.shape[1])
        offsets = None if self._grid.scheme.symmetric else self._xp.empty(shape, FLOAT32)
        return Scales(self._xp.empty(shape, FLOAT32), offsets)

    def _keep_best(self, kept: Scales, block: int, candidates: Scales, losses: Array) -> Any:
        """Put each row's best candidate in `kept`, and give the index that picks those."""
        best = losses.argmin(axis=0), self._xp.arange(losses.shape[1])
        for whole, own in zip(kept, candidates.at(best), strict=True):
            if whole is not None:
                whole[block] = own
        return best

    def _by_blocks(self) -> Choice:
        """Heavy blocks go first, and each candidate scale runs its block's own feedback."""
        xp, diagonal = self._xp, self._hessian.diagonal().reshape(-1, self._block)
        blocks = xp.argsort(-diagonal.sum(axis=1))
        order = (blocks[:, None] * self._block + xp.argsort(-diagonal[blocks], axis=1)).ravel()
        _, coupling, importance = self._feedback(order)
        weight, scales = self._weight[order], self._empty_scales()
        errors = xp.empty_like(weight)
        for block, span in zip(blocks.tolist(), self._spans(self._block), strict=True):
            values = weight[span] + coupling[: span.start, span].T @ errors[: span.start]
            candidates = self._grid.candidates(values)
            rounded, losses = self._sweep(
                values, weight[span], coupling[span, span], importance[span], candidates.at(None)
            )
            best, rows = self._keep_best(scales, block, candidates, losses)
            errors[span] = weight[span] - rounded[:, best, rows]
        return Choice((weight - errors)[xp.argsort(order)], scales)

    def _by_columns(self) -> Choice:
        """Scales are chosen first, so that heavy columns can go first whatever their blocks."""
        xp = self._xp
        order, coupling, importance = self._feedback(xp.argsort(-self._hessian.diagonal()))
        places = xp.argsort(order)
        scales = self._scales_without_feedback(importance[places])
        weight = self._weight[order]
        errors = xp.empty_like(weight)
        for span in self._spans(PANEL):
            values = weight[span] + coupling[: span.start, span].T @ errors[: span.start]
            own = scales.at(order[span, None] // self._block)
            rounded, _ = self._sweep(
                values, weight[span], coupling[span, span], importance[span], own
            )
            errors[span] = weight[span] - rounded[:, 0]
        return Choice((weight - errors)[places], scales)

    def _scales_without_feedback(self, importance: Array) -> Scales:
        scales, panels = self._empty_scales(), self._spans(min(self._block, PANEL))
        for block, span in enumerate(self._spans(self._block)):
            candidates = self._grid.candidates(self._weight[span])
            trials = candidates.at(None)
            losses = sum(
                self._sweep(self._weight[each], None, None, importance[each], trials)[1]
                for each in panels
                if span.start <= each.start < span.stop
            )
            self._keep_best(scales, block, candidates, losses)
        return scales

    def _better_rows(self, first: Choice, second: Choice) -> Choice:
        def losses(choice: Choice) -> Array:
            errors = self._weight - choice.rounded
            return (errors * (self._hessian @ errors)).sum(axis=0)

        is_second = losses(second) < losses(first)

        def pick(one: Array, other: Array) -> Array:
            return None if one is None else self._xp.where(is_second, other, one)

        scales = Scales(*map(pick, first.scales, second.scales))
        return Choice(pick(first.rounded, second.rounded), scales)

    def _refit_scales(self, choice: Choice) -> None:
        """Give each block in turn the best scale for its codes, with all the others as they are."""
        errors = self._weight - choice.rounded
        for block, span in enumerate(self._spans(self._block)):
            rounded, scale = choice.rounded[span], choice.scales.values[block]
            slope = (rounded * (self._hessian[span] @ errors)).sum(axis=0)
            curvature = (rounded * (self._hessian[span, span] @ rounded)).sum(axis=0)
            growth = slope / self._xp.maximum(curvature, np.finfo(FLOAT32).tiny)
            refitted = self._grid.storable(scale + scale * growth.clip(-0.5, 0.5))
            rounded *= refitted / scale
            scale[...] = refitted
            errors[span] = self._weight[span] - rounded

    def _descend(self, choice: Choice) -> None:
        """Give each column in turn its best codes, with all the others as they are."""
        xp, diagonal = self._xp, self._hessian.diagonal().copy()
        errors = self._weight - choice.rounded
        for span in self._spans(PANEL):
            current = choice.rounded[span]
            values = current + self._hessian[span] @ errors / diagonal[span, None]
            coupling = self._hessian[span, span] / diagonal[span]
            own = choice.scales.at(xp.arange(span.start, span.stop)[:, None] // self._block)
            current[...] = self._sweep(values, current, coupling, diagonal[span], own)[0][:, 0]
            errors[span] = self._weight[span] - current


def _cholesky(xp: Any, matrix: Array) -> Array | None:
    """The lower factor, or None if the matrix is not positive definite."""
    raising: Any = nullcontext()
    if xp is not np:
        import cupyx

        raising = cupyx.errstate(linalg="raise")
    try:
        with raising:
            lower = xp.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None
    return lower if (lower.diagonal() > 0).all() else None
