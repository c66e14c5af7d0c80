"""linear and matmul: products with one quantized matrix, straight from its bytes."""

from dataclasses import replace
from math import prod
from typing import Any

from cuquant.core.arrays import Array, Spec
from cuquant.core.op import Gradients, Op, Request, Rule
from cuquant.core.options import Product
from cuquant.cuda.matmul import dense as gpu
from cuquant.interop import as_array, call_one, spec_of
from cuquant.ops.weights import (
    WEIGHT,
    WEIGHT_NAMES,
    X,
    bias_operand,
    check_bias,
    check_length,
    product_options,
    weight_parts,
    weight_shape,
)
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.operators import Operators
from cuquant.quantized.slicing import with_axis
from cuquant.reference import matmul as host


def _product(options: Product, x: Spec, *operands: Spec | None) -> tuple[Spec]:
    *weight, bias = operands
    shape = weight_shape("weight", options.weight, weight, "NK")
    outputs, inputs = options.outputs_and_inputs(shape)
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x must be [..., {inputs}] for weight {list(shape)}, not {list(x.shape)}")
    check_length("M", prod(x.shape[:-1]))
    check_bias("bias", bias, outputs)
    return (Spec((*x.shape[:-1], outputs), options.result_dtype(x)),)


def _gradient(request: Request, options: Product, grad: Array, *weight: Array) -> Gradients:
    framework, wanted = request
    found = {}
    if x := wanted.get("x"):
        backward = Product(not options.transpose, None, options.weight)
        narrow = framework.astype(grad, x.dtype)
        found["x"] = call_one(LINEAR, backward, (narrow, *weight, None), None)
    if "bias" in wanted:
        found["bias"] = framework.sum(grad.reshape(prod(grad.shape[:-1]), grad.shape[-1]), 0)
    return found


LINEAR = Op(
    "linear",
    (X, *WEIGHT, bias_operand("bias")),
    _product,
    host.linear,
    gpu.linear,
    gradient=Rule(_gradient, WEIGHT_NAMES),
)
MATMUL = replace(LINEAR, name="matmul")


def linear(
    x: Array,
    weight: QuantizedArray,
    bias: Array | None = None,
    *,
    transpose: bool = False,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """``x @ W.T + bias`` for quantized weights, which are never repacked or expanded in memory.

    Parameters
    ----------
    x : array of bfloat16 or float16, ``[..., K]``
    weight : QuantizedArray ``[N, K]``
        Of any format and block, quantized along its last axis. K is a multiple of 32.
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

    Examples
    --------
    >>> import numpy
    >>> weight = quantize([[0.5] * 32, [-3.0] * 32], "mxfp8")
    >>> linear(numpy.ones(32, numpy.float16), weight, bias=[1.0, 0.0]).tolist()
    [17.0, -96.0]
    """
    parts = weight_parts("linear", "weight", weight)
    options = product_options("linear", transpose, dtype, weight._scheme)
    return call_one(LINEAR, options, (x, *parts, bias), out)


def matmul(
    a: Array | QuantizedArray,
    b: Array | QuantizedArray,
    *,
    dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """NumPy's ``a @ b``, where one side is a quantized matrix. The operator does the same.

    ``x @ q.T`` is ``linear(x, q)``, and ``x @ q`` is ``linear(x, q, transpose=True)``.

    Parameters
    ----------
    a, b : a 2-D QuantizedArray, and an array of bfloat16 or float16
        The matrix may be quantized along either axis, whose length is a multiple of 32. The array
        is a vector, a matrix or a stack of matrices.
    dtype : dtype, optional
        That of the array, or float32. Sums are float32, and are rounded once.
    out : array, optional
        Filled and returned.
    """
    if isinstance(a, QuantizedArray) == isinstance(b, QuantizedArray):
        raise TypeError(
            "matmul: one side must be a QuantizedArray and the other an array, not "
            f"{type(a).__name__} and {type(b).__name__}; cuquant.dequantize gives an array"
        )
    if isinstance(b, QuantizedArray):
        return _multiply(a, b, 0, dtype, out)

    x = as_array("matmul", "b", b)
    shape = spec_of(x).shape
    if a.ndim == 2 and shape[-2:][:1] != a.shape[1:]:
        raise ValueError(
            f"matmul: b must be [{a.shape[1]}] or [..., {a.shape[1]}, M] for a {list(a.shape)}, "
            f"not {list(shape)}"
        )
    if len(shape) < 2:
        return _multiply(x, a, 1, dtype, out)
    rows = None if out is None else as_array("matmul", "out", out).swapaxes(-1, -2)
    y = _multiply(x.swapaxes(-1, -2), a, 1, dtype, rows)
    return y.swapaxes(-1, -2) if out is None else out


def _multiply(x: Array, matrix: QuantizedArray, summed: int, dtype: Any, out: Array) -> Array:
    """The sums over the last axis of `x` and the axis `summed` of `matrix`."""
    if matrix.ndim != 2:
        raise ValueError(
            f"matmul: the QuantizedArray must be a matrix, not {list(matrix.shape)}; "
            "q[i] takes one from a stack, and moe_linear multiplies by a stack of experts"
        )
    # Either way the parts are [N, K], with K the axis that it is quantized along.
    axis = matrix.axis
    parts = weight_parts("matmul", "the matrix", matrix, axis)
    scheme = matrix._scheme if axis == -1 else with_axis(matrix._scheme, -1)
    options = product_options("matmul", axis % 2 != summed, dtype, scheme)
    return call_one(MATMUL, options, (x, *parts, None), out)


Operators._matmul = staticmethod(matmul)
