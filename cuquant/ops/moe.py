"""Mixtures of experts with MXFP4 weights: the grouped product, and gpt-oss's whole layer."""

from typing import Any

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, INT32, INT64, UINT32, Array, Shape, Spec
from cuquant.core.formats import Scheme
from cuquant.core.formulas import checked_clamp
from cuquant.core.op import Gradients, Op, Operand, Request, Rule
from cuquant.core.options import ExpertLayer, Gate, Product
from cuquant.cuda.matmul import experts as gpu
from cuquant.interop import call_one
from cuquant.ops import activation_gradients
from cuquant.ops.expert_gradients import DOT_BY_EXPERT, SUM_BY_EXPERT
from cuquant.ops.matmul import (
    X,
    bias_operand,
    check_bias,
    check_length,
    planned_parts,
    product_options,
    weight_operands,
    weight_parts,
    weight_shape,
)
from cuquant.quantized.array import QuantizedArray
from cuquant.reference import moe as host

MOST_EXPERTS = 1024


def _expert_shape(weight: Spec, scales: Spec, name: str) -> Shape:
    shape = weight_shape(weight, scales, "ENK", name)
    if shape[0] > MOST_EXPERTS:
        raise ValueError(f"{name} may hold at most {MOST_EXPERTS} experts, not {shape[0]}")
    return shape


def _check_indices(indices: Spec) -> None:
    if len(indices.shape) != 2:
        raise ValueError(f"indices must be [T, topk], not {list(indices.shape)}")
    check_length("T * topk", indices.size)


def _grouped_product(
    options: Product, x: Spec, indices: Spec, weight: Spec, scales: Spec, bias: Spec | None
) -> tuple[Spec]:
    shape = _expert_shape(weight, scales, "weight")
    outputs, inputs = options.outputs_and_inputs(shape)
    _check_indices(indices)
    by_token, by_slot = (indices.shape[0], inputs), (*indices.shape, inputs)
    if x.shape not in (by_token, by_slot):
        raise ValueError(
            f"x must be {list(by_token)} or {list(by_slot)} for indices {list(indices.shape)} "
            f"and weight {list(shape)}, not {list(x.shape)}"
        )
    check_bias("bias", bias, shape[0], outputs)
    return (Spec((*indices.shape, outputs), options.result_dtype(x)),)


def _layer(
    gate: Gate,
    x: Spec,
    indices: Spec,
    routing_weights: Spec,
    gate_up: Spec,
    gate_up_scales: Spec,
    down: Spec,
    down_scales: Spec,
    gate_up_bias: Spec | None,
    down_bias: Spec | None,
) -> tuple[Spec]:
    experts, depth, hidden = down_shape = _expert_shape(down, down_scales, "down")
    gate_up_shape = _expert_shape(gate_up, gate_up_scales, "gate_up")
    if gate_up_shape != (experts, 2 * hidden, depth):
        raise ValueError(
            f"gate_up must be [E, 2H, K] and down [E, K, H], not {list(gate_up_shape)} "
            f"and {list(down_shape)}"
        )
    _check_indices(indices)
    if x.shape != (indices.shape[0], depth):
        raise ValueError(
            f"x must be {[indices.shape[0], depth]} for indices {list(indices.shape)} "
            f"and gate_up {list(gate_up_shape)}, not {list(x.shape)}"
        )
    if routing_weights.shape != indices.shape:
        raise ValueError(
            f"routing_weights must be {list(indices.shape)}, as indices is, "
            f"not {list(routing_weights.shape)}"
        )
    check_bias("gate_up_bias", gate_up_bias, experts, 2 * hidden)
    check_bias("down_bias", down_bias, experts, depth)
    if gate.interleave < 0 or (gate.interleave and hidden % gate.interleave):
        raise ValueError(
            f"interleave must be 0 or divide the hidden width, {hidden}, not {gate.interleave}"
        )
    return (x,)


def _grouped_gradient(
    request: Request, options: Product, grad: Array, indices: Array, *weight: Array
) -> Gradients:
    framework, wanted = request
    found = {}
    if x := wanted.get("x"):
        is_shared = len(x.shape) == 2  # by a token's slots, whose sum is then rounded once
        backward = Product(not options.transpose, FLOAT32 if is_shared else None)
        slots = call_one(
            MOE_MATMUL, backward, (framework.astype(grad, x.dtype), indices, *weight, None), None
        )
        found["x"] = framework.sum(slots, 1) if is_shared else slots
    if bias := wanted.get("bias"):
        found["bias"] = call_one(SUM_BY_EXPERT, bias.shape[0], (grad, indices, None), None)
    return found


def _layer_gradient(
    request: Request,
    gate: Gate,
    grad: Array,
    x: Array,
    indices: Array,
    routing_weights: Array,
    gate_up: Array,
    gate_up_scales: Array,
    down: Array,
    down_scales: Array,
    gate_up_bias: Array | None,
    down_bias: Array | None,
) -> Gradients:
    """Computes the gate_up product again, so that the forward pass keeps nothing but its inputs.

    A routing weight scales a row after the down product, or equally before it. As the activation's
    `row_scale`, it gets its gradient with no second down product, but for the bias's share.
    """
    framework, wanted = request
    found = {}
    if bias := wanted.get("down_bias"):
        found["down_bias"] = call_one(
            SUM_BY_EXPERT, bias.shape[0], (grad, indices, routing_weights), None
        )
    if wanted.keys() == found.keys():
        return found

    forward, backward = Product(False, None), Product(True, FLOAT32)
    gate_up_grad, found["routing_weights"] = activation_gradients.clamped_swiglu_backward(
        call_one(MOE_MATMUL, backward, (grad, indices, down, down_scales, None), None),
        call_one(MOE_MATMUL, forward, (x, indices, gate_up, gate_up_scales, gate_up_bias), None),
        row_scale=routing_weights,
        return_scale_grad=True,
        **gate._asdict(),
    )
    if "routing_weights" in wanted and down_bias is not None:
        bias_share = call_one(DOT_BY_EXPERT, None, (grad, indices, down_bias), None)
        found["routing_weights"] = found["routing_weights"] + bias_share
    if bias := wanted.get("gate_up_bias"):
        found["gate_up_bias"] = call_one(
            SUM_BY_EXPERT, bias.shape[0], (gate_up_grad, indices, None), None
        )
    if "x" in wanted:
        slots = call_one(
            MOE_MATMUL, backward, (gate_up_grad, indices, gate_up, gate_up_scales, None), None
        )
        found["x"] = framework.sum(slots, 1)
    return found


def _plan_grouped(plan: Any, options: Product, x: Any, indices: Any, *rest: Any) -> None:
    gpu.moe_linear(plan, options, x, indices, *planned_parts(*rest[:2]), *rest[2:])


def _plan_layer(plan: Any, gate: Gate, *buffers: Any) -> None:
    mxfp4 = Scheme("mxfp4", 32)
    weights = (*planned_parts(*buffers[3:5]), *planned_parts(*buffers[5:7]))
    gpu.moe(plan, ExpertLayer(gate.activation, mxfp4, mxfp4), *buffers[:3], *weights, *buffers[7:])


_INDICES = Operand("indices", (INT64, INT32, UINT32), alignment=1)

MOE_MATMUL = Op(
    "mxfp4_moe_matmul",
    (X, _INDICES, *weight_operands("weight", "scales"), bias_operand("bias")),
    _grouped_product,
    host.moe_matmul,
    _plan_grouped,
    gradient=Rule(_grouped_gradient, ("indices", "weight", "scales")),
)

MOE = Op(
    "mxfp4_moe",
    (
        X,
        _INDICES,
        Operand("routing_weights", alignment=1),
        *weight_operands("gate_up", "gate_up.scales"),
        *weight_operands("down", "down.scales"),
        bias_operand("gate_up_bias"),
        bias_operand("down_bias"),
    ),
    _layer,
    host.moe,
    _plan_layer,
    gradient=Rule(_layer_gradient),
)


def mxfp4_moe_matmul(
    x: Array,
    indices: Array,
    weight: QuantizedArray | Array,
    scales: Array | None = None,
    bias: Array | None = None,
    *,
    transpose: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """`mxfp4_matmul` of each token with each expert that `indices` sends it to.

    Parameters
    ----------
    x : array of bfloat16 or float16, ``[T, K]`` or ``[T, topk, K]``
        One row for all of a token's slots, or a row for each.
    indices : array of int32, uint32 or int64, ``[T, topk]``
        An index outside ``0..E-1`` gives a row of zeros, without bias.
    weight : QuantizedArray ``[E, N, K]``, or uint8 ``[E, N, K/2]`` or ``[E, N, K/32, 16]``
        K is a multiple of 32, and E at most 1024.
    scales : uint8 array ``[E, N, K/32]``
        Only with a uint8 `weight`.
    bias : array ``[E, N]``, optional
    transpose : bool
        Multiply by ``W[e]`` and not its transpose, so that N and K change places in `x`, `bias`
        and the result: the gradient through packed weights.
    dtype : dtype, optional
        That of `x`, or float32. Sums and bias are float32, and are rounded once.
    out : array, optional
        Filled and returned.

    Returns
    -------
    array ``[T, topk, N]``
    """
    name = "mxfp4_moe_matmul"
    options = product_options(name, transpose, dtype)
    operands = (x, indices, *weight_parts(name, weight, scales), bias)
    return call_one(MOE_MATMUL, options, operands, out)


def _expert_parts(name: str, weight: Any) -> tuple[Array, Array]:
    if not isinstance(weight, QuantizedArray):
        raise TypeError(
            f"mxfp4_moe: {name} must be a QuantizedArray, not {type(weight).__name__}; "
            'wrap bytes with QuantizedArray(blocks, scales, "mxfp4")'
        )
    return weight_parts("mxfp4_moe", weight, None, name)


def mxfp4_moe(
    x: Array,
    indices: Array,
    routing_weights: Array,
    gate_up: QuantizedArray,
    down: QuantizedArray,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    *,
    limit: float = 7.0,
    alpha: float = 1.702,
    linear_offset: float = 1.0,
    interleave: int = 1,
    out: Array | None = None,
) -> Array:
    """gpt-oss's expert layer: the weighted sum of each token's experts, which are gated MLPs.

    The `gate_up` product is rounded to the dtype of `x`, and so is `clamped_swiglu` of it. The
    `down` product stays in float32, and slots are summed in float32, in order.

    Parameters
    ----------
    x : array of bfloat16 or float16, ``[T, K]``
    indices : array of int32, uint32 or int64, ``[T, topk]``
        A slot whose index is outside ``0..E-1`` adds nothing, whatever its routing weight.
    routing_weights : array ``[T, topk]``
    gate_up : QuantizedArray of mxfp4, ``[E, 2H, K]``
    down : QuantizedArray of mxfp4, ``[E, K, H]``
    gate_up_bias : array ``[E, 2H]``, optional
    down_bias : array ``[E, K]``, optional
    limit, alpha, linear_offset, interleave
        As in `clamped_swiglu`. The defaults are gpt-oss's.
    out : array, optional
        Filled and returned.

    Returns
    -------
    array ``[T, K]``
    """
    name = "mxfp4_moe"
    clamp = checked_clamp(name, limit, alpha, linear_offset)
    gate = Gate(*clamp, checks.integer(name, "interleave", interleave))
    weights = (*_expert_parts("gate_up", gate_up), *_expert_parts("down", down))
    operands = (x, indices, routing_weights, *weights, gate_up_bias, down_bias)
    return call_one(MOE, gate, operands, out)
