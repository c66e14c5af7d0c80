"""Plans `moe_linear`, one grouped GEMM, and `moe`, a whole mixture-of-experts layer.

The layer is the fused gate and up projection (gate_up) with its activation, the down projection,
and the weighted sum over each token's top-k experts, or "slots".
"""

import numpy as np

from cuquant.core.arrays import FLOAT32, Spec, ceil_div, narrow_dtype
from cuquant.core.options import ExpertLayer, Product
from cuquant.core.packed import Packed
from cuquant.cuda.elementwise import activations
from cuquant.cuda.gemm import gated
from cuquant.cuda.gemm.inputs import quantized
from cuquant.cuda.gemm.launches import THREADS, any_floats, gemv_arguments, store_result
from cuquant.cuda.gemm.operands import GROUP_SIZE, Input, for_kernels, is_fusable, problem_of
from cuquant.cuda.gemm.router import Router
from cuquant.cuda.gemm.tilings import GemvTiling
from cuquant.cuda.gemm.weights import Weight
from cuquant.cuda.runtime.params import Buffer, divider
from cuquant.cuda.runtime.plan import WARP, Plan, kernel

_MAX_FUSED_SLOTS = 8  # the most that down_and_sum takes


def moe_linear(
    plan: Plan,
    options: Product,
    x: Input,
    indices: Buffer,
    weight: Packed,
    bias: Buffer | None,
    y: Buffer,
) -> None:
    if y.size:
        router = Router(plan, indices, weight.shape[0], options.batch_invariant)
        router.multiply(x, Weight(weight, bias, options.transpose), store_result(y), is_last=True)


def moe(
    plan: Plan,
    layer: ExpertLayer,
    x: Input,
    indices: Buffer,
    routing_weights: Buffer,
    gate_up: Packed,
    down: Packed,
    gate_up_bias: Buffer | None,
    down_bias: Buffer | None,
    y: Buffer,
) -> None:
    if not y.size:
        return
    experts, _, hidden_size = down.shape
    router = Router(plan, indices, experts, layer.batch_invariant)
    spec = Spec((*indices.shape, hidden_size), narrow_dtype(x.dtype))
    second = Weight(down, down_bias)
    if spec.size:
        router.expect_second_gemm(layer.inputs.scheme if layer.inputs else spec.dtype, second)
        hidden = _gate_up(plan, router, layer, x, Weight(gate_up, gate_up_bias), spec)
        if layer.inputs and isinstance(hidden, Buffer):
            hidden = quantized(plan, layer.inputs, hidden)
    else:
        hidden = plan.scratch(*spec)
    tokens, slots = indices.shape
    # When tokens are this few, they seldom share an expert, and reading an expert twice costs less
    # than another launch.
    are_few = slots <= _MAX_FUSED_SLOTS and (tokens == 1 or 4 * indices.size <= experts)
    if are_few and hidden.size and not router.has_sorted:
        _down_and_sum(plan, router, for_kernels(plan, hidden, second), second, routing_weights, y)
    else:
        _down_then_sum(plan, router, hidden, second, routing_weights, y)


def _gate_up(
    plan: Plan, router: Router, layer: ExpertLayer, x: Input, weight: Weight, spec: Spec
) -> Input:
    """The first GEMM and the activation. The result is quantized if the epilogue can do that."""
    gate, recipe = layer.activation, layer.inputs
    paired = gated.with_adjacent_sides(weight, gate)
    weight = paired or weight
    if recipe and isinstance(x, Buffer):
        x = router.quantize(recipe, x, weight)
    if not paired:
        # No thread would hold both inputs of an activation, so it runs as a separate kernel.
        gate_and_up = plan.scratch((*spec.shape[:-1], weight.rows), spec.dtype)
        values = plan.scratch(*spec)
        router.multiply(x, weight, store_result(gate_and_up), is_last=False)
        activations.forward(plan, gate, gate_and_up, None, values)
        return values
    function = activations.gate_of(gate)
    hidden: Input
    has_groups = recipe and recipe.scheme.block == GROUP_SIZE and is_fusable(plan, recipe, weight)
    if recipe and has_groups and (tiling := router.tiling_that_can_quantize(x, weight)):
        epilogue, hidden = gated.quantizing(plan, function, spec, recipe, tiling)
    else:
        hidden = plan.scratch(*spec)
        epilogue = gated.storing(function, hidden)
    router.multiply(x, weight, epilogue, is_last=False)
    return hidden


def _down_and_sum(
    plan: Plan, router: Router, hidden: Input, down: Weight, routing_weights: Buffer, y: Buffer
) -> None:
    """The second GEMM and the sum over slots, in one launch."""
    tokens, slots = routing_weights.shape
    max_slots, warps, ctas_per_sm = (4, 3, 2) if slots <= 4 else (_MAX_FUSED_SLOTS, 2, 1)
    problem = problem_of(routing_weights.size, hidden, down, invariant=False)
    if problem.weight.is_k_quant:
        warps = 2  # each warp must advance by whole blocks
    if problem.weight.span == 16 and (
        problem.weight.has_zero_points or problem.weight.has_2d_groups
    ):
        ctas_per_sm = 1  # or it would spill
    tiling = GemvTiling(block_m=4, warps=warps, mma_tiles=1, ctas_per_sm=ctas_per_sm)
    warp, operands = gemv_arguments(plan, problem, tiling, hidden, down)
    plan.launch(
        kernel(
            "matmul/gemv/down_and_sum.cu", "down_and_sum", warp, max_slots, ctas_per_sm, y.dtype
        ),
        (down.rows // tiling.block_n, tokens),
        (warps * WARP, slots),
        *operands,
        router.indices,
        any_floats(routing_weights),
        y,
    )


def _down_then_sum(
    plan: Plan, router: Router, hidden: Input, down: Weight, routing_weights: Buffer, y: Buffer
) -> None:
    """The same in two launches, with a float32 result for each assignment between them."""
    results = plan.scratch((*routing_weights.shape, down.rows), FLOAT32)
    if results.size:
        router.multiply(hidden, down, store_result(results), is_last=True)
    quads = y.size // 4
    plan.launch(
        kernel("matmul/experts/sum_slots.cu", "sum_slots", y.dtype),
        ceil_div(quads, THREADS),
        THREADS,
        results,
        router.indices,
        any_floats(routing_weights),
        y,
        np.int32(routing_weights.shape[1]),
        divider(y.shape[1] // 4),
        quads,
    )
