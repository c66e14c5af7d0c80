"""Plans the MXFP4 products."""

from typing import NamedTuple

import numpy as np

from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, DType, ceil_div, round_up
from cuquant.core.formats import MX_BLOCK
from cuquant.core.options import Product
from cuquant.cuda.drivers import VECTOR
from cuquant.cuda.matmul import tilings as matmul_tilings
from cuquant.cuda.matmul.tilings import HOPPER, DecodeTiling, Problem, Tiling
from cuquant.cuda.params import Buffer, Field, Struct, divider, instance, struct
from cuquant.cuda.plan import WARP, Plan, kernel, matrix_of
from cuquant.cuda.tensor_maps import Boxes, tensor_map

THREADS = 256  # of the small kernels in rows.cu
_GROUP_THREADS = 4 * WARP
_LINE_BYTES = 128
_SLAB_DEPTH = 64
_BAND = 4  # kBand in tiling.cuh
_FLOAT_TYPES = (FLOAT32, FLOAT16, BFLOAT16)  # AnyFloats::Type, from 1


class Weights(NamedTuple):
    """One matrix or several, with the bias that goes with them."""

    codes: Buffer
    scales: Buffer
    bias: Buffer | None

    @property
    def rows(self) -> int:
        return self.scales.shape[-2]

    @property
    def blocks(self) -> int:
        return self.scales.shape[-1]

    @property
    def experts(self) -> int | None:
        return self.scales.shape[0] if len(self.scales.shape) == 3 else None

    @property
    def has_whole_lines(self) -> bool:
        """Whether rows start on cache lines. If not, a line must stay cached between two reads."""
        return self.blocks * MX_BLOCK // 2 % _LINE_BYTES == 0

    @property
    def struct(self) -> Struct:
        sizes = {"rows": np.int32(self.rows), "blocks": np.int32(self.blocks)}
        return struct("Weights", codes=self.codes, scales=self.scales, **sizes)

    def problem(self, tokens: int, dtype: DType, transpose: bool) -> Problem:
        sides = self.rows, self.blocks * MX_BLOCK
        outputs, depth = reversed(sides) if transpose else sides
        return Problem(tokens, outputs, depth, transpose, self.experts, dtype)


class TokenTiles(NamedTuple):
    """The struct that gives each block its tokens, and the most tiles that it may make."""

    struct: Struct
    most: int


def any_floats(values: Buffer | None) -> Struct:
    type = 0 if values is None else 1 + _FLOAT_TYPES.index(values.dtype)
    return struct("AnyFloats", values=values, type=np.int32(type))


def store_product(y: Buffer) -> Struct:
    return struct("StoreProduct", y.dtype, y.shape[-1] % 4 == 0, y=y)


def linear(
    plan: Plan,
    options: Product,
    x: Buffer,
    codes: Buffer,
    scales: Buffer,
    tensor_scale: Buffer | None,
    zero_points: Buffer | None,
    bias: Buffer | None,
    y: Buffer,
) -> None:
    if not y.size:
        return
    weights, (count, _) = Weights(codes, scales, bias), matrix_of(x)
    problem = weights.problem(count, x.dtype, options.transpose)
    tiling = matmul_tilings.choose(plan.device, problem)
    if isinstance(tiling, DecodeTiling):
        blocks, tokens = ceil_div(problem.outputs, tiling.outputs), np.int32(count)
        decode(plan, "decode_matmul", tiling, blocks, x, weights, tokens, store_product(y))
    else:
        source = struct("AllTokens", tokens=np.int32(count))
        tiles = TokenTiles(source, ceil_div(count, tiling.tokens))
        multiply_tiles(plan, problem, tiling, x, weights, tiles, store_product(y))


def decode(
    plan: Plan,
    name: str,
    tiling: DecodeTiling,
    blocks: int,
    x: Buffer,
    weights: Weights,
    tokens: Field,
    epilogue: Struct,
) -> None:
    # Single tiles are for the shortest products, which gain more from an empty L1 than they lose.
    once = weights.has_whole_lines or tiling.tiles == 1
    chosen = kernel("matmul/decode.cu", name, x.dtype, *tiling, once, epilogue)
    parameters = (x, weights.struct, any_floats(weights.bias), tokens, epilogue)
    plan.launch(chosen, blocks, tiling.warps * WARP, *parameters, shared_bytes=tiling.shared_bytes)


def multiply_tiles(
    plan: Plan,
    problem: Problem,
    tiling: Tiling,
    x: Buffer,
    weights: Weights,
    tokens: TokenTiles,
    epilogue: Struct,
) -> None:
    x = in_whole_vectors(plan, x)
    reading = "kColumns" if problem.transpose else "kWords" if tiling.reorders else "kBytes"
    config = instance("Tiling", x.dtype, *tiling[:6], reading, tiling.sharers)
    tiled = kernel("matmul/tiled.cu", "tiled_matmul", config, tokens.struct, epilogue)
    if plan.device.architecture == HOPPER:
        tiled = tiled._replace(options=("-arch=sm_90a",))
    output_tiles = ceil_div(problem.outputs, tiling.outputs * tiling.sharers)
    clusters = tokens.most * output_tiles
    if tiling.splits == 1:
        clusters = min(clusters, plan.device.multiprocessors * tiling.resident // tiling.sharers)
    cluster = tiling.splits * tiling.sharers
    plan.launch(
        tiled,
        (cluster, clusters),
        (tiling.groups + 1) * _GROUP_THREADS,
        _operands(plan, problem, tiling, x, weights),
        any_floats(weights.bias),
        tokens.struct,
        epilogue,
        struct(
            "TiledShape",
            outputs=np.int32(problem.outputs),
            depth=np.int32(x.shape[-1]),
            split_stages=np.int32(ceil_div(x.shape[-1], tiling.depth * tiling.splits)),
            band_tiles=divider(_BAND * output_tiles),
            output_tiles=np.int32(output_tiles),
            reads_once=weights.has_whole_lines and tokens.most == 1 and not problem.transpose,
        ),
        shared_bytes=tiling.shared_bytes,
        cluster=cluster,
    )


def _operands(plan: Plan, problem: Problem, tiling: Tiling, x: Buffer, weights: Weights) -> Struct:
    x_boxes = code_boxes = None
    if plan.device.architecture == HOPPER:
        sides = tiling.outputs, tiling.depth
        rows, columns = reversed(sides) if problem.transpose else sides
        row_bytes = weights.blocks * MX_BLOCK // 2
        code_boxes = Boxes(1, weights.experts or 1, weights.rows, row_bytes, rows, columns // 2)
        x_boxes = Boxes(x.dtype.itemsize, 1, *matrix_of(x), tiling.box_tokens, _SLAB_DEPTH)
    return struct(
        "Operands",
        x.dtype,
        x_map=tensor_map(x, x_boxes),
        codes_map=tensor_map(weights.codes, code_boxes),
        x=x,
        weights=weights.struct,
    )


def in_whole_vectors(plan: Plan, x: Buffer) -> Buffer:
    """Asynchronous copies need rows that start at multiples of 16 bytes."""
    rows, width = matrix_of(x)
    if width % VECTOR == 0:
        return x
    padded = plan.scratch((rows, round_up(width, VECTOR)), x.dtype)
    total = padded.size // VECTOR
    parameters = (x, padded, width, divider(ceil_div(width, VECTOR)), total)
    pad = kernel("matmul/rows.cu", "pad_rows")
    plan.launch(pad, ceil_div(total, THREADS), THREADS, *parameters)
    return padded
