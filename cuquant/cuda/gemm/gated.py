"""Plans the epilogues that apply a gated activation, and store or quantize its result."""

from dataclasses import replace

from cuquant.core.arrays import Spec, ceil_div
from cuquant.core.formulas import Activation
from cuquant.core.options import Recipe
from cuquant.cuda.elementwise import sinks
from cuquant.cuda.elementwise.drivers import VECTOR
from cuquant.cuda.gemm.inputs import QuantizedInput, scratch_parts
from cuquant.cuda.gemm.operands import GROUP_SIZE
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import CHUNK_BYTES, E4M3_TABLES_BYTES, GemmTiling
from cuquant.cuda.gemm.weights import Weight
from cuquant.cuda.runtime.params import Buffer, Struct, struct
from cuquant.cuda.runtime.plan import Plan


def with_adjacent_sides(weight: Weight, gate: Activation) -> Weight | None:
    """`weight` with each gate row next to its up row, or None if it cannot be read that way.

    One thread then holds both inputs of each gated activation. `gate.interleave` is 1 if the rows
    alternate already, and 0 if they are stored as two halves.
    """
    if weight.rows % 4 and not weight.transpose:  # a thread may store two results as one vector
        return None
    if gate.interleave == 1:
        return weight
    # The GEMV kernels hold the distance between the two halves, in chunks, in 32 bits.
    distance_fits = weight.rows * weight.row_bytes < 2**30 * CHUNK_BYTES
    if gate.interleave == 0 and distance_fits and not weight.transpose:
        return replace(weight, interleaves_halves=True)
    return None


def storing(gate: Struct, y: Buffer) -> Struct:
    return struct("StoreGated", y.dtype, gate, y=y, gate=gate)


def can_quantize(plan: Plan, problem: Problem, tiling: GemmTiling) -> bool:
    """Whether the epilogue `QuantizeGated` (gemm/quantize_gated.cuh) can run with a tiling.

    A tile must yield exactly one quantization group for each token, and shared memory must have
    room to buffer those groups.
    """
    buffer_bytes = 2 * tiling.block_m * GROUP_SIZE
    shared_bytes = tiling.shared_bytes(problem) + E4M3_TABLES_BYTES + buffer_bytes
    has_room = tiling.ctas_per_sm == 1 and shared_bytes <= plan.device.shared_bytes
    return tiling.block_n == 2 * GROUP_SIZE and has_room and not tiling.swapped


def quantizing(
    plan: Plan, gate: Struct, spec: Spec, recipe: Recipe, tiling: GemmTiling
) -> tuple[Struct, QuantizedInput]:
    parts = scratch_parts(plan, recipe.scheme, spec)
    target = sinks.Quantization(recipe, spec, None, None, None, None, None, parts)
    scaler = sinks.scaler_in_lanes(target, GROUP_SIZE // VECTOR, ceil_div(target.width, GROUP_SIZE))
    sink = sinks.sink(plan, target, scaler)
    epilogue = struct("QuantizeGated", spec.dtype, gate, sink, tiling.block_m, gate=gate, sink=sink)
    return epilogue, QuantizedInput.of(recipe.scheme, spec, parts)
