"""Turns a chosen tiling into the template arguments and parameters of a GEMV or GEMM kernel."""

from typing import NamedTuple

import numpy as np

from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT32, ceil_div, round_up
from cuquant.core.formats import INTEGER8
from cuquant.cuda.elementwise.drivers import VECTOR
from cuquant.cuda.gemm.operands import GROUP_SIZE, Input, input_struct, values_of
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import HOPPER, WARPGROUP_WARPS, GemmTiling, GemvTiling
from cuquant.cuda.gemm.weights import Weight
from cuquant.cuda.runtime.params import Buffer, Derived, Struct, divider, instance, struct
from cuquant.cuda.runtime.plan import WARP, Kernel, Plan, kernel, matrix_of
from cuquant.cuda.runtime.tensor_maps import Boxes, tensor_map

THREADS = 256  # of the elementwise kernels that run before or after a GEMM
_GEMV_MAX_SPAN = 32  # a GEMV fetches scales for each chunk, which has no more weights than this
SCALE_K_BLOCKS = 4  # kScaleKBlocks in gemm/stage_scales.cuh
_SLAB_BYTES = 128  # kSlabBytes in mma/swizzle.cuh
# If the mean expert's tokens fill at most this share of `block_m`, few experts need a second tile.
_MAX_MEAN_TILE_FILL = 0.75
_FLOAT_TYPES = (FLOAT32, FLOAT16, BFLOAT16)  # values 1 to 3 of AnyFloats::Type in epilogue.cuh


class TokenSource(NamedTuple):
    """An `AllTokens` or a `SortedTokens` (gemm/scheduler.cuh), and the most tiles along M."""

    struct: Struct
    max_tiles: int


def any_floats(values: Buffer | None) -> Struct:
    type = 0 if values is None else 1 + _FLOAT_TYPES.index(values.dtype)
    return struct("AnyFloats", values=values, type=np.int32(type))


def store_result(y: Buffer) -> Struct:
    """The epilogue that stores y with no activation."""
    return struct("StoreResult", y.dtype, y.shape[-1] % 4 == 0, y=y)


def with_sm_90a(plan: Plan, chosen: Kernel) -> Kernel:
    """Compiles a kernel for sm_90a on Hopper, which wgmma and setmaxnreg need."""
    return chosen._replace(options=("-arch=sm_90a",) * (plan.device.architecture == HOPPER))


def gemv_arguments(
    plan: Plan, problem: Problem, tiling: GemvTiling, x: Input, weight: Weight
) -> tuple[str, tuple[Struct, ...]]:
    """A GEMV kernel's `GemvWarp` type, and its first parameters: x, the weight and the bias."""
    inputs, codes = input_struct(plan, x), weight.struct(plan, tiling.shared_table, _GEMV_MAX_SPAN)
    # Tilings of one MMA tile run the shortest GEMVs. Those gain more from bypassing L1 than they
    # lose by fetching a cache line twice.
    is_streaming = weight.has_whole_lines or tiling.mma_tiles == 1
    mma = instance("Mma", problem.dtype, problem.dtype, FLOAT32)
    shape = tiling.block_m, tiling.warps, tiling.mma_tiles
    warp = instance("GemvWarp", mma, inputs, codes, *shape, is_streaming)
    return warp, (inputs, codes, any_floats(weight.bias))


def launch_gemm(
    plan: Plan,
    problem: Problem,
    tiling: GemmTiling,
    x: Input,
    weight: Weight,
    tokens: TokenSource,
    epilogue: Struct,
) -> None:
    x, codes = with_aligned_rows(plan, x), weight.struct(plan, tiling.shared_table)
    has_one_scale_per_stage = problem.weight.has_128x128_scales and 128 % tiling.block_n == 0
    inputs = input_struct(plan, x, has_one_scale_per_stage and not tiling.swapped)
    config = _config_type(problem, tiling, inputs, codes)
    n_tiles = ceil_div(problem.n, tiling.block_n * tiling.multicast)
    across, tiles = tiling.split_k * tiling.multicast, tokens.max_tiles * n_tiles
    if tiling.split_k == 1:  # the CTAs are persistent
        tiles = min(tiles, plan.device.sms * tiling.ctas_per_sm // tiling.multicast)
    raster_group = _raster_group(problem, tiling)
    partials = None
    if tiling.split_k > 1 and not plan.device.has_clusters:
        partials = plan.scratch((tiling.split_k, problem.m, round_up(problem.n, 4)), FLOAT32)
    maps = _tensor_maps(plan, tiling, values_of(x), weight)
    plan.launch(
        with_sm_90a(plan, kernel("matmul/gemm/gemm.cu", "gemm", config, tokens.struct, epilogue)),
        (across, tiles),
        (tiling.consumers + tiling.has_producer(plan.device)) * WARPGROUP_WARPS * WARP,
        struct(
            "Operands",
            inputs,
            codes,
            **maps,
            x_scales=_x_scales_map(tiling, x),
            x=inputs,
            weight=codes,
        ),
        any_floats(weight.bias),
        tokens.struct,
        epilogue,
        struct(
            "GemmShape",
            n=np.int32(problem.n),
            k=np.int32(x.shape[-1]),
            k_blocks_per_split=np.int32(ceil_div(x.shape[-1], tiling.block_k * tiling.split_k)),
            raster_group=np.uint32(raster_group),
            raster_group_tiles=divider(raster_group * n_tiles),
            n_tiles=np.int32(n_tiles),
            evict_first=_reads_weight_once(problem, tiling, weight),
            partials=partials,
        ),
        _y_map(tiling, epilogue),
        shared_bytes=tiling.shared_bytes(problem),
        cluster=1 if partials else across,
    )
    if partials:
        _sum_splits(plan, partials, problem.n, epilogue)


def _sum_splits(plan: Plan, partials: Buffer, n: int, epilogue: Struct) -> None:
    splits, m, pitch = partials.shape
    plan.launch(
        kernel("matmul/gemm/sum_splits.cu", "sum_splits", epilogue),
        ceil_div(m * pitch // 2, THREADS),
        THREADS,
        *(partials, np.int32(splits), np.int32(m), np.int32(n), divider(pitch // 2), epilogue),
    )


def _raster_group(problem: Problem, tiling: GemmTiling) -> int:
    """A wave reads the fewest bytes if it takes about as many of x as of W.

    With experts, few tiles along M share any weights.
    """
    return 2 if problem.experts is not None else 8 if tiling.swapped else 4


def _reads_weight_once(problem: Problem, tiling: GemmTiling, weight: Weight) -> bool:
    """Whether each cache line of W is needed by just one tile, so that L2 may evict it before x."""
    tiles = 1 if problem.experts is None else problem.experts * _MAX_MEAN_TILE_FILL
    return weight.has_whole_lines and problem.m <= tiles * tiling.block_m and not problem.transpose


def _config_type(problem: Problem, tiling: GemmTiling, inputs: Struct, codes: Struct) -> str:
    forward = "kSwapped" if tiling.swapped else "kReorderedX" if tiling.reorders_x else "kInOrder"
    read_mode = "kTransposedW" if problem.transpose else forward
    mma = instance("Mma", problem.dtype, problem.dtype, FLOAT32)
    if problem.inputs and (a := problem.weight.decoder.mma_element):
        mma = instance(
            "Mma", a.name, problem.inputs.element.name, INT32 if a is INTEGER8 else FLOAT32
        )
    tile = tiling.block_m, tiling.consumers, tiling.mma_tiles
    ring = tiling.steps, tiling.stages, tiling.ctas_per_sm
    # With an 8-bit x every tiling has the same K blocks, so the order of accumulation is fixed.
    rest = read_mode, tiling.multicast, problem.invariant and not problem.inputs
    return instance("GemmConfig", mma, inputs, codes, *tile, *ring, *rest, tiling.result_row_bytes)


def _tensor_maps(plan: Plan, tiling: GemmTiling, x: Buffer, weight: Weight) -> dict[str, Derived]:
    """The TMA descriptors of `Operands`, in gemm/producer.cuh. Unused ones are left blank."""
    tile_rows, tile_columns = tiling.weight_tile(weight.transpose)
    m, k = matrix_of(x)
    of_x = Boxes(
        item_bytes=x.dtype.itemsize,
        layers=1,
        rows=m,
        columns=k,
        box_rows=tiling.box_m,
        box_columns=_SLAB_BYTES // x.dtype.itemsize,
    )
    of_tail = of_x._replace(box_rows=m % tiling.box_m or tiling.box_m)
    of_codes = Boxes(
        item_bytes=1,
        layers=weight.experts or 1,
        rows=weight.rows,
        columns=weight.row_bytes,
        box_rows=tile_rows,
        box_columns=tile_columns * weight.kind.chunk_bits // 8,
        interleaves_halves=weight.interleaves_halves,
    )
    has_tma = plan.device.architecture == HOPPER
    return {
        "x_map": tensor_map(x, of_x if has_tma else None),
        "x_tail_map": tensor_map(x, of_tail if has_tma and weight.experts is None else None),
        "codes_map": tensor_map(weight.packed.data, of_codes if has_tma else None),
    }


def _x_scales_map(tiling: GemmTiling, x: Input) -> Struct:
    """`Operands::x_scales`, which gemm/producer_scales_swapped.cuh reads."""
    if isinstance(x, Buffer) or x.scheme.block != GROUP_SIZE:
        return struct("Nothing")
    rows, groups = matrix_of(x.scales)
    is_valid = tiling.swapped and groups % SCALE_K_BLOCKS == 0 and not x.scales.misalignment
    boxes = Boxes(FLOAT32.itemsize, 1, rows, groups, tiling.box_m, SCALE_K_BLOCKS)
    described = tensor_map(x.scales, boxes if is_valid else None)
    return struct("OptionalMap", map=described, is_valid=is_valid)


def _y_map(tiling: GemmTiling, epilogue: Struct) -> Struct | Derived:
    """For gemm/buffered_stores.cuh, whose epilogues begin with y."""
    y = epilogue.fields[0]
    if not tiling.result_row_bytes:
        return struct("Nothing")
    assert isinstance(y, Buffer)
    rows, columns = matrix_of(y)
    return tensor_map(y, Boxes(1, 1, rows, columns * y.dtype.itemsize, tiling.block_m, _SLAB_BYTES))


def with_aligned_rows(plan: Plan, x: Input) -> Input:
    """x, or a zero-padded copy: TMA and cp.async need rows that start at multiples of 16 bytes."""
    if not isinstance(x, Buffer) or x.shape[-1] % VECTOR == 0:
        return x
    rows, width = matrix_of(x)
    padded = plan.scratch((rows, round_up(width, VECTOR)), x.dtype)
    total = padded.size // VECTOR
    parameters = (x, padded, width, divider(ceil_div(width, VECTOR)), total)
    pad = kernel("matmul/gemm/pad_rows.cu", "pad_rows")
    plan.launch(pad, ceil_div(total, THREADS), THREADS, *parameters)
    return padded
