"""Plans the prefetch of a later block's input."""

import numpy as np

from cuquant.arrays import VECTOR_BYTES, ceil_div
from cuquant.cuda.params import Buffer, Struct, struct

NO_LOOKAHEAD = struct("Lookahead", input=None, bytes_per_block=np.uint32(0), distance=np.uint32(0))


def lookahead(source: Buffer, blocks: int, ahead_bytes: int) -> Struct:
    """For `blocks` that read equal shares of `source`. Too far ahead, L2 drops it again."""
    share = source.spec.nbytes // blocks // VECTOR_BYTES * VECTOR_BYTES
    distance = np.uint32(ceil_div(ahead_bytes, share) if share else 0)
    return struct("Lookahead", input=source, bytes_per_block=np.uint32(share), distance=distance)
