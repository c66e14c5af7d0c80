"""Slabs: the pieces that the host works on, so that its temporaries stay small at any size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cuquant.core.arrays import DType, Shape, Spec
from cuquant.core.op import Op

SLAB_VALUES = 2**18  # 2 MiB of float64, of which a formula may hold twenty at once

Box: TypeAlias = tuple[slice, ...]  # a start and a stop along every axis
_Result = TypeVar("_Result")


def whole(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


def shape_of(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def with_side(box: Box, axis: int, side: slice) -> Box:
    sides = list(box)
    sides[axis] = side
    return tuple(sides)


def within(box: Box, outer: Box) -> Box:
    """`box` counted from the corner of `outer`."""
    pairs = zip(box, outer, strict=True)
    return tuple(slice(side.start - base.start, side.stop - base.start) for side, base in pairs)


def slabs(
    box: Box, units: Mapping[int, int] | None = None, first: int = -1, size: int = SLAB_VALUES
) -> Iterator[Box]:
    """Cut `box` into slabs of at most `size` values. An empty box gives empty slabs.

    `units` gives, by axis, lengths that are never cut, even if a slab must then be larger. Slabs
    are as long as they can be along the axis `first`, and follow each other along it.
    """
    lengths = [max(length, 1) for length in shape_of(box)]
    steps = [1] * len(box)
    for axis, unit in (units or {}).items():
        steps[axis] = min(max(unit, 1), lengths[axis])
    first %= len(box)
    order = [*(axis for axis in range(len(box)) if axis != first), first]
    for axis in reversed(order):
        steps[axis] = min(steps[axis] * max(size // prod(steps), 1), lengths[axis])

    for offsets in product(*(range(0, lengths[axis], steps[axis]) for axis in order)):
        sides = list(box)
        for axis, offset in zip(order, offsets, strict=True):
            start = box[axis].start + offset
            sides[axis] = slice(start, min(start + steps[axis], box[axis].stop))
        yield tuple(sides)


def row_sums(terms: Callable[[Box], np.ndarray], box: Box, axis: int = -1) -> np.ndarray:
    """The float64 sums of `terms` along `axis`, which is kept with a length of 1.

    A long row is halved as in NumPy's pairwise sum, so a sum does not depend on the slabs.
    """
    side = box[axis]
    length = side.stop - side.start
    if length > SLAB_VALUES:
        middle = side.start + length // 16 * 8
        halves = slice(side.start, middle), slice(middle, side.stop)
        return np.add(*(row_sums(terms, with_side(box, axis, half), axis) for half in halves))
    sums = np.empty(shape_of(with_side(box, axis, slice(0, 1))))
    for slab in slabs(box, {axis: length}):
        rows = np.ascontiguousarray(np.moveaxis(terms(slab), axis, -1))
        sums[with_side(within(slab, box), axis, slice(0, 1))] = np.expand_dims(rows.sum(-1), axis)
    return sums


def remembering_last(function: Callable[[Box], _Result]) -> Callable[[Box], _Result]:
    """`functools.lru_cache(1)`, but slices cannot be hashed before Python 3.12."""
    last: list[tuple[Box, _Result]] = []

    def remembered(box: Box) -> _Result:
        if not last or last[0][0] != box:
            last[:] = [(box, function(box))]
        return last[0][1]

    return remembered


@dataclass
class LazyArray:
    """A result that is computed a slab at a time: into its array, or on the way to a quantizer."""

    shape: Shape  # with one dimension at least
    dtype: DType
    read: Callable[[Box], np.ndarray]
    axis: int = -1  # values depend on others along this axis,
    run: int = 1  # and each run of this length is read whole before any of it is written

    @classmethod
    def of(cls, array: np.ndarray) -> "LazyArray":
        array = np.atleast_1d(array)
        return cls(array.shape, array.dtype, array.__getitem__)

    def write(self, out: np.ndarray) -> None:
        out = np.atleast_1d(out)
        for slab in slabs(whole(self.shape), {self.axis: self.run}, self.axis):
            out[slab] = self.read(slab)


class LazyResults(NamedTuple):
    """Stands for several results that are computed together, as codes and their scales are."""

    length: int
    write: Callable[..., None]  # takes their arrays


def run_reference(
    op: Op,
    options: Any,
    operands: Sequence[np.ndarray | None],
    specs: Sequence[Spec | None],
    outs: Sequence[np.ndarray | None] = (),
) -> list[np.ndarray | None]:
    """The results of `op`, which have `specs`, as arrays. `outs` take the first of them."""
    arrays: list[Any] = []

    def next_array() -> np.ndarray | None:
        slot = len(arrays)
        spec = specs[slot]
        arrays.append(outs[slot] if slot < len(outs) else spec and np.empty(*spec))
        return arrays[-1]

    for result in op.reference(options, *operands):
        if isinstance(result, LazyResults):
            result.write(*[next_array() for _ in range(result.length)])
        elif isinstance(result, LazyArray):
            result.write(np.asarray(next_array()))
        elif len(arrays) < len(outs):
            if (out := next_array()) is not None:
                out[...] = np.reshape(result, out.shape)
        else:
            spec = specs[len(arrays)]
            arrays.append(spec and np.asarray(result, order="C").reshape(spec.shape))
    return arrays
