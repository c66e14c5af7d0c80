"""Plans the product with one matrix."""

import numpy as np

from cuquant.core.arrays import ceil_div
from cuquant.core.options import Product
from cuquant.cuda.matmul import choice
from cuquant.cuda.matmul.inputs import QuantizedInput, widened
from cuquant.cuda.matmul.launches import (
    TokenTiles,
    any_floats,
    multiply_tiles,
    store_product,
    stream,
)
from cuquant.cuda.matmul.tilings import Streamed
from cuquant.cuda.matmul.weights import Weights
from cuquant.cuda.params import Buffer, struct
from cuquant.cuda.plan import WARP, Plan, kernel, matrix_of


def linear(
    plan: Plan,
    options: Product,
    x: Buffer | QuantizedInput,
    data: Buffer,
    scales: Buffer,
    tensor_scale: Buffer | None,
    zero_points: Buffer | None,
    bias: Buffer | None,
    y: Buffer,
) -> None:
    if not y.size:
        return None
    x = widened(plan, x)
    parts = data, scales, tensor_scale, zero_points
    weights = Weights(options.weight, *parts, bias, options.transpose)
    problem = weights.problem(matrix_of(x)[0], x.dtype)
    tiling, tokens, epilogue = choice.choose(plan.device, problem), problem.tokens, store_product(y)
    if not isinstance(tiling, Streamed):
        source = struct("AllTokens", tokens=np.int32(tokens))
        tiles = TokenTiles(source, ceil_div(tokens, tiling.tokens))
        return multiply_tiles(plan, problem, tiling, x, weights, tiles, epilogue)
    stream_type, weight = stream(plan, tiling, x.dtype, weights)
    arguments = stream_type, tiling.resident, tiling.staged, epilogue
    return plan.launch(
        kernel("matmul/streamed/dense.cu", "streamed_matmul", *arguments),
        ceil_div(problem.outputs, tiling.outputs),
        tiling.warps * WARP,
        x,
        weight,
        any_floats(bias),
        np.int32(tokens),
        epilogue,
        shared_bytes=tiling.shared_bytes(problem.weight),
    )
