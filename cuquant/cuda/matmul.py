"""Plans the MXFP4 products."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cuquant.arrays import BFLOAT16, FLOAT16, FLOAT32, ceil_div
from cuquant.cuda.params import Buffer, divider, struct
from cuquant.cuda.plan import WARP, Device, Plan, kernel, matrix_of

if TYPE_CHECKING:
    from cuquant.ops.matmul import Product

BLOCK = 32
TILE_ROWS = 16
TILE_TOKENS = 8
_BIAS_TYPES = (None, FLOAT32, FLOAT16, BFLOAT16)


class DecodeTiling(NamedTuple):
    warps: int
    tiles: int
    depth: int
    prefetch_bytes: int  # of each row, before the kernel ahead has finished


def decode_tiling(device: Device, tokens: int, rows: int, depth: int) -> DecodeTiling:
    return DecodeTiling(8, 1, 2, 0)


def matmul(
    plan: Plan,
    options: "Product",
    x: Buffer,
    codes: Buffer,
    scales: Buffer,
    bias: Buffer | None,
    y: Buffer,
) -> None:
    if options.transpose:
        raise NotImplementedError("mxfp4_matmul: transpose=True has no GPU kernel")
    (tokens, depth), rows = matrix_of(x), y.shape[-1]
    tiling = decode_tiling(plan.device, tokens, rows, depth)
    token_tiles = ceil_div(tokens, TILE_TOKENS)
    bias_type = 0 if bias is None else _BIAS_TYPES.index(bias.dtype, 1)
    plan.launch(
        kernel("matmul/decode.cu", "decode_matmul", x.dtype, *tiling[:3]),
        token_tiles * ceil_div(rows, TILE_ROWS * tiling.tiles),
        tiling.warps * WARP,
        x,
        codes,
        scales,
        struct("Bias", values=bias, type=np.int32(bias_type)),
        struct("Output", values=y, is_float32=y.dtype == FLOAT32),
        struct(
            "DecodeShape",
            tokens=tokens,
            rows=rows,
            blocks=np.int32(depth // BLOCK),
            token_tiles=divider(token_tiles),
            prefetch_bytes=np.int32(min(tiling.prefetch_bytes, depth // 2)),
        ),
    )
