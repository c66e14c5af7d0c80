"""Act-order weights, whose groups are scattered over the columns. `g_idx` gives each column's.

Sorting the columns by group makes an ordinary quantized weight, for an input that is sorted alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.core.arrays import FLOAT32, INT32
from cuquant.core.formats import FORMATS, Block
from cuquant.quantized.array import QuantizedArray
from cuquant.reference import elements


class Sorted(NamedTuple):
    """Place j on `weight`'s quantized axis is the model's ``columns[j]``. None if in order."""

    weight: QuantizedArray
    columns: np.ndarray | None = None


@dataclass(frozen=True)
class Reader:
    """An `Entry.read` for a weight that may be in act-order, which it then gives in float32."""

    read_sorted: Callable[[], Sorted]

    def __call__(self) -> Tensor:
        weight, columns = self.read_sorted()
        if columns is None:
            return weight
        return weight.astype(FLOAT32).take(np.argsort(columns), axis=weight.axis)


def viewed(entry: Entry, view: Callable[[Any], Any]) -> Entry:
    """`entry`, reading as a transpose or the like of its weight, which may stay in act-order."""
    if not isinstance(reader := entry.read, Reader):
        return entry._replace(read=lambda: view(reader()))

    def read_sorted() -> Sorted:
        weight, columns = reader.read_sorted()
        return Sorted(view(weight), columns)

    return entry._replace(read=Reader(read_sorted))


def load_sorted(entry: Entry) -> tuple[Tensor, np.ndarray | None]:
    """`entry.load()`, but an act-order weight stays packed, and comes with `Sorted.columns`."""
    if not isinstance(entry.read, Reader):
        return entry.load(), None
    with entry.blamed():
        return entry.read.read_sorted()


def sort(q: QuantizedArray, g_idx: np.ndarray, block: Block) -> Sorted:
    """`q` has the file's codes, and a scale for each group of `block` columns."""
    width = q.shape[-1]
    size = block if isinstance(block, int) else width
    fits = g_idx.dtype.kind in "iu" and g_idx.shape == (width,) and not isinstance(block, tuple)
    if not (fits and np.array_equal(np.sort(g_idx), np.arange(width) // size)):
        raise ValueError(f"its g_idx does not put its {width} columns in groups of {size}")
    if (g_idx[:-1] <= g_idx[1:]).all():
        return Sorted(q)
    columns, element = np.argsort(g_idx, kind="stable").astype(INT32), FORMATS[q.format].element
    data = elements.pack(element, elements.unpack(element, q.data, width).take(columns, axis=-1))
    parts = (data, *q.parts[1:])
    return Sorted(QuantizedArray.from_parts(parts, q.scheme, (q.shape, q.dtype)), columns)
