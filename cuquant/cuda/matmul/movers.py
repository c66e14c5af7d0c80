"""Plans the movers, with which the sort takes the rows of x to their places."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cuquant.core.arrays import FLOAT32
from cuquant.cuda.matmul.operands import Input, scales_per_row, values_of
from cuquant.cuda.matmul.weights import CHUNK_BYTES
from cuquant.cuda.params import Buffer, Struct, divider, struct
from cuquant.cuda.plan import Plan

SORT_THREADS = 1024  # kSortThreads in experts/turn.cuh


class Mover(NamedTuple):
    struct: Struct
    header: str  # where the struct is defined
    rows: Input  # the scratch that it fills, with a row for each pair


def copying(plan: Plan, x: Input, pairs: int) -> Mover:
    source, count = values_of(x), scales_per_row(x)
    values = plan.scratch((pairs, x.shape[-1]), source.dtype)
    scales = plan.scratch((pairs, count), FLOAT32)
    length = x.shape[-1] * source.dtype.itemsize // CHUNK_BYTES
    copier = struct(
        "CopyRows",
        x=source,
        sorted=values,
        length=length,
        vectors=divider(length),
        scales=None if isinstance(x, Buffer) or not count else x.scales,
        sorted_scales=scales,
        scales_per_row=np.int32(count),
    )
    rows: Input = values
    if not isinstance(x, Buffer):
        rows = replace(x, shape=values.shape, data=values, scales=scales if count else x.scales)
    return Mover(copier, "matmul/experts/copy_rows.cuh", rows)
