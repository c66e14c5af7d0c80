"""Plans `linear`: a GEMV or a GEMM with one weight matrix."""

import numpy as np

from cuquant.core.arrays import ceil_div
from cuquant.core.options import GatedProduct, Product
from cuquant.core.packed import Packed
from cuquant.cuda.elementwise import activations
from cuquant.cuda.gemm import choice, gated
from cuquant.cuda.gemm.inputs import quantized
from cuquant.cuda.gemm.launches import TokenSource, gemv_arguments, launch_gemm, store_result
from cuquant.cuda.gemm.operands import Input, for_kernels, problem_of, values_of
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import CHUNK_BYTES, GemmTiling, GemvTiling
from cuquant.cuda.gemm.weights import Weight
from cuquant.cuda.runtime.params import Buffer, Struct, struct
from cuquant.cuda.runtime.plan import WARP, Kernel, KernelFamily, Plan, kernel, matrix_of

_MOST_UNBUFFERED_GATED_TOKENS = 512


def linear(
    plan: Plan, options: Product, x: Input, packed: Packed, bias: Buffer | None, y: Buffer
) -> None:
    if y.size:
        weight = Weight(packed, bias, options.transpose)
        _multiply(plan, options, for_kernels(plan, x, weight), weight, y, store_result(y))


def gated_linear(
    plan: Plan, options: GatedProduct, x: Input, packed: Packed, bias: Buffer | None, y: Buffer
) -> None:
    if not y.size:
        return
    product, gate, recipe = options
    if recipe and isinstance(x, Buffer):
        x = quantized(plan, recipe, x)
    weight = Weight(packed, bias, product.transpose)
    x, paired = for_kernels(plan, x, weight), gated.with_adjacent_sides(weight, gate)
    if paired and _gains_by_fusing(plan, _problem(product, x, paired, y)):
        _multiply(plan, product, x, paired, y, gated.storing(activations.gate_of(gate), y))
    else:
        gate_and_up = plan.scratch((*y.shape[:-1], 2 * y.shape[-1]), y.dtype)
        _multiply(plan, product, x, weight, gate_and_up, store_result(gate_and_up))
        activations.forward(plan, gate, gate_and_up, None, y)


def _gains_by_fusing(plan: Plan, problem: Problem) -> bool:
    """From registers, a gated epilogue stores half sectors, and the tensor cores idle meanwhile."""
    tiling = choice.choose(plan.device, problem)
    is_buffered = isinstance(tiling, GemmTiling) and tiling.result_row_bytes > 0
    return is_buffered or problem.m <= _MOST_UNBUFFERED_GATED_TOKENS


def _problem(options: Product, x: Input, weight: Weight, y: Buffer) -> Problem:
    problem = problem_of(matrix_of(values_of(x))[0], x, weight, options.batch_invariant)
    row_bytes = y.shape[-1] * y.dtype.itemsize
    can_buffer = row_bytes % CHUNK_BYTES == 0 and row_bytes <= 2 * problem.n
    return problem._replace(result_bytes=can_buffer * row_bytes // problem.n)


def _multiply(
    plan: Plan, options: Product, x: Input, weight: Weight, y: Buffer, epilogue: Struct
) -> None:
    problem = _problem(options, x, weight, y)
    tiling = choice.choose(plan.device, problem)
    if isinstance(tiling, GemvTiling):
        _gemv(plan, problem, tiling, x, weight, epilogue)
    else:
        _gemm(plan, problem, tiling, x, weight, epilogue)


def _gemv(
    plan: Plan, problem: Problem, tiling: GemvTiling, x: Input, weight: Weight, epilogue: Struct
) -> None:
    warp, operands = gemv_arguments(plan, problem, tiling, x, weight)
    plan.launch(
        kernel("matmul/gemv/dense.cu", "gemv", warp, tiling.ctas_per_sm, tiling.staged, epilogue),
        ceil_div(problem.n, tiling.block_n),
        tiling.warps * WARP,
        *operands,
        np.int32(problem.m),
        epilogue,
        shared_bytes=tiling.shared_bytes(problem),
    )


def _gemm(
    plan: Plan, problem: Problem, tiling: GemmTiling, x: Input, weight: Weight, epilogue: Struct
) -> None:
    """Plans the GEMM kernel's launch.

    It also lists the kernels of the other batch sizes in `plan.family`, so that they can be
    compiled together.
    """
    all_tokens, layer = struct("AllTokens", m=np.int32(problem.m)), problem._replace(m=0)

    def launch(plan: Plan, tiling: GemmTiling) -> None:
        tokens = TokenSource(all_tokens, problem.m_tiles(tiling.block_m))
        launch_gemm(plan, problem, tiling, x, weight, tokens, epilogue)

    def every_kernel() -> set[Kernel]:
        draft = Plan(plan.device, argument_slots=0)
        for each in choice.every_gemm_tiling(plan.device, layer):
            launch(draft, each)
        return {each.kernel for each in draft.launches}

    launch(plan, tiling)
    plan.family = KernelFamily((layer, weight.interleaves_halves, epilogue.type), every_kernel)
