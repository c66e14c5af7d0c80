"""embedding on the host, a slab of rows at a time."""

import numpy as np

from cuquant.core.arrays import FLOAT32
from cuquant.core.formats import Parts
from cuquant.core.options import Decoding, Lookup
from cuquant.reference.elements import round_once
from cuquant.reference.quantization import to_values
from cuquant.reference.slabs import Box, LazyArray, shape_of


def embedding(lookup: Lookup, indices: np.ndarray, *arrays: np.ndarray | None) -> LazyArray:
    table, (scheme, (_, width), dtype) = Parts(*arrays), lookup
    rows_per_scale = 1
    if scheme and isinstance(scheme.block, tuple):  # a row of a tile is a 1-D block
        rows_per_scale, scheme = scheme.block[0], scheme._replace(block=scheme.block[1])

    def values_of(rows: np.ndarray) -> np.ndarray:
        data = table.data[rows]
        if scheme is None:
            return data if data.dtype == dtype else round_once(data.astype(FLOAT32), dtype)
        scales, tensor_scale, zero_points = (
            part if part is None or not part.ndim else part[rows // rows_per_scale]
            for part in (table.scales, table.tensor_scale, table.zero_points)
        )
        decoding = Decoding(scheme, (len(rows), width), dtype)
        return to_values(decoding, data, scales, tensor_scale, None, zero_points)

    def read(box: Box) -> np.ndarray:
        return values_of(indices[box[:-1]].ravel()).reshape(shape_of(box))

    return LazyArray((*indices.shape, width), dtype, read, run=width)
