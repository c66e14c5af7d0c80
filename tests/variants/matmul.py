import numpy as np

import cuquant as cq
from tests.helpers import HALF_DTYPES, pairwise
from tests.variants import ARCHITECTURES

CASES = pairwise(
    architecture=ARCHITECTURES,
    dtype=HALF_DTYPES,
    shape=[(1, 4096, 4096), (8, 28672, 8192)],
)


def call(array, case):
    tokens, rows, depth = case["shape"]
    weight = array((rows, depth // 2), np.uint8), array((rows, depth // 32), np.uint8)
    cq.mxfp4_matmul(array((tokens, depth), case["dtype"]), *weight)
