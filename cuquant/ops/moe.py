"""Mixtures of experts with MXFP4 weights: the grouped product, and gpt-oss's whole layer."""

from typing import Any, NamedTuple

from cuquant import checks
from cuquant.arrays import INT32, INT64, UINT32, Array, Shape, Spec
from cuquant.cuda import moe as gpu
from cuquant.formulas import Activation, Clamp, checked_clamp
from cuquant.interop import call_one
from cuquant.op import Op, Operand
from cuquant.ops.matmul import (
    Product,
    X,
    bias_operand,
    check_bias,
    check_length,
    product_options,
    weight_operands,
    weight_parts,
    weight_shape,
)
from cuquant.quantized import QuantizedArray
from cuquant.reference import moe as host

MOST_EXPERTS = 1024


class Gate(NamedTuple):
    """The settings of the `clamped_swiglu` between an expert's two products."""

    limit: float
    alpha: float
    linear_offset: float
    interleave: int

    @property
    def activation(self) -> Activation:
        return Activation("silu", self.interleave, Clamp(*self[:3]))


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


_INDICES = Operand("indices", (INT64, INT32, UINT32), alignment=1)

MOE_MATMUL = Op(
    "mxfp4_moe_matmul",
    (X, _INDICES, *weight_operands("weight", "scales"), bias_operand("bias")),
    _grouped_product,
    host.moe_matmul,
    gpu.moe_matmul,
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
    gpu.moe,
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
