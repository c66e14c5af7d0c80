"""Products with MXFP4 weights, straight from the checkpoint's bytes."""

from math import prod
from typing import Any

from cuquant.core import checks
from cuquant.core.arrays import BFLOAT16, FLOAT16, UINT8, Array, Shape, Spec
from cuquant.core.formats import MX_BLOCK
from cuquant.core.op import Gradients, Op, Operand, Request, Rule
from cuquant.core.options import Product
from cuquant.cuda.matmul import dense as gpu
from cuquant.interop import call_one
from cuquant.quantized.array import QuantizedArray, is_gpt_oss_blocks
from cuquant.reference import matmul as host

# Kernels count rows, and the blocks in a few rows of W, in 32 bits.
LONGEST_AXIS = 2**31 - 2**20


def product_options(function: str, transpose: Any, dtype: Any) -> Product:
    return Product(
        checks.flag(function, "transpose", transpose),
        None if dtype is None else checks.value_dtype(function, dtype),
    )


def weight_parts(
    function: str, weight: Any, scales: Any, name: str = "weight"
) -> tuple[Array, Array]:
    if not isinstance(weight, QuantizedArray):
        if scales is None:
            raise TypeError(f"{function}: weight must be a QuantizedArray, or bytes with scales")
        return weight, scales
    if scales is not None:
        raise TypeError(
            f"{function}: a QuantizedArray has its own scales; if that is a bias, pass it as bias="
        )
    if weight.format != "mxfp4" or weight.axis != -1 or not weight.shape:
        raise ValueError(f"{function}: {name} must be mxfp4 along its last axis, not {weight!r}")
    if weight.shape[-1] % MX_BLOCK:
        raise ValueError(f"{function}: K must be a multiple of {MX_BLOCK}, not {weight.shape[-1]}")
    return weight.data, weight.scales


def check_length(name: str, length: int) -> None:
    if length > LONGEST_AXIS:
        raise ValueError(f"{name} may be at most {LONGEST_AXIS}, not {length}")


def weight_shape(weight: Spec, scales: Spec, axes: str, name: str = "weight") -> Shape:
    """The shape of the weight's values, which must have one length for each letter of `axes`."""
    stored = weight.shape
    if is_gpt_oss_blocks(stored, scales.shape) and stored[-1] == MX_BLOCK // 2:
        stored = (*stored[:-2], stored[-2] * stored[-1])
    if len(stored) != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}/2] bytes, not {list(weight.shape)}")
    *leading, depth = (*stored[:-1], 2 * stored[-1])
    if depth % MX_BLOCK:
        raise ValueError(f"K must be a multiple of {MX_BLOCK}, not {depth}")
    check_length("N", leading[-1])
    check_length("K", depth)
    if scales.shape != (*leading, depth // MX_BLOCK):
        raise ValueError(
            f"{name} {list(weight.shape)} needs scales {[*leading, depth // MX_BLOCK]}, "
            f"not {list(scales.shape)}"
        )
    return (*leading, depth)


def check_bias(name: str, bias: Spec | None, *shape: int) -> None:
    if bias is not None and bias.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, not {list(bias.shape)}")


def _product(
    options: Product, x: Spec, weight: Spec, scales: Spec, bias: Spec | None
) -> tuple[Spec]:
    shape = weight_shape(weight, scales, "NK")
    outputs, inputs = options.outputs_and_inputs(shape)
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x must be [..., {inputs}] for weight {list(shape)}, not {list(x.shape)}")
    check_length("M", prod(x.shape[:-1]))
    check_bias("bias", bias, outputs)
    return (Spec((*x.shape[:-1], outputs), options.result_dtype(x)),)


X = Operand("x", (BFLOAT16, FLOAT16))


def weight_operands(weight: str, scales: str) -> tuple[Operand, Operand]:
    return Operand(weight, (UINT8,)), Operand(scales, (UINT8,), alignment=1)


def bias_operand(name: str) -> Operand:
    return Operand(name, optional=True, alignment=1)


def _gradient(request: Request, options: Product, grad: Array, *weight: Array) -> Gradients:
    framework, wanted = request
    found = {}
    if x := wanted.get("x"):
        narrow = framework.astype(grad, x.dtype)
        found["x"] = call_one(
            MATMUL, Product(not options.transpose, None), (narrow, *weight, None), None
        )
    if "bias" in wanted:
        found["bias"] = framework.sum(grad.reshape(prod(grad.shape[:-1]), grad.shape[-1]), 0)
    return found


def _plan(plan: Any, options: Product, x: Any, data: Any, scales: Any, bias: Any, y: Any) -> None:
    gpu.linear(plan, options, x, *planned_parts(data, scales), bias, y)


def planned_parts(data: Any, scales: Any) -> tuple[Any, Any, None, None]:
    return data.reshape(*scales.shape[:-1], scales.shape[-1] * MX_BLOCK // 2), scales, None, None


MATMUL = Op(
    "mxfp4_matmul",
    (X, *weight_operands("weight", "scales"), bias_operand("bias")),
    _product,
    host.matmul,
    _plan,
    gradient=Rule(_gradient, ("weight", "scales")),
)


def mxfp4_matmul(
    x: Array,
    weight: QuantizedArray | Array,
    scales: Array | None = None,
    bias: Array | None = None,
    *,
    transpose: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """``x @ W.T + bias`` for MXFP4 weights, which are never repacked or expanded in memory.

    Parameters
    ----------
    x : array of bfloat16 or float16, ``[..., K]``
    weight : QuantizedArray ``[N, K]``, or uint8 ``[N, K/2]`` or ``[N, K/32, 16]``
        K is a multiple of 32.
    scales : uint8 array ``[N, K/32]``
        Only with a uint8 `weight`.
    bias : array ``[N]``, optional
    transpose : bool
        Take ``[..., N]`` and give ``x @ W``: the gradient through packed weights.
    dtype : dtype, optional
        That of `x`, or float32. Sums and bias are float32, and are rounded once.
    out : array, optional
        Filled and returned.

    Returns
    -------
    array ``[..., N]``
    """
    name = "mxfp4_matmul"
    options = product_options(name, transpose, dtype)
    return call_one(MATMUL, options, (x, *weight_parts(name, weight, scales), bias), out)
