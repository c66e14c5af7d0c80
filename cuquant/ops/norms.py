"""rms_norm, layer_norm and their gradients."""

from functools import partial
from typing import Any

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, Array, Shape, Spec
from cuquant.core.op import SECOND_RESULT, Gradients, Op, Operand, Request, Rule
from cuquant.core.options import NormOptions
from cuquant.cuda.norms import backward as gpu_backward
from cuquant.cuda.norms import forward as gpu
from cuquant.interop import call, call_one
from cuquant.ops.fusion import AnyQuantizer, Quantizing
from cuquant.reference import norms as host

_WEIGHT = Operand("weight", optional=True)
_OPERANDS = (Operand("x", reusable=True), _WEIGHT, Operand("bias", optional=True))
# The last is the gradient of x + residual, which only the backward rule passes.
_BACKWARD_OPERANDS = (Operand("x"), Operand("grad"), _WEIGHT, Operand("sum_grad", optional=True))


def _options(function: str, centered: bool, eps: Any, weight_offset: Any = 0.0) -> NormOptions:
    eps = checks.non_negative(function, "eps", eps)
    return NormOptions(centered, eps, checks.finite(function, "weight_offset", weight_offset))


def _row_shape(x: Spec) -> Shape:
    return x.shape[-1:] or (1,)


def _check_one_a_column(name: str, operand: Spec | None, x: Spec) -> None:
    if operand is not None and operand.shape != _row_shape(x):
        raise ValueError(
            f"{name} must be {list(_row_shape(x))}, one for each column of x {list(x.shape)}, "
            f"not {list(operand.shape)}"
        )


def _check_like_x(name: str, operand: Spec | None, x: Spec) -> None:
    if operand is not None and operand.shape != x.shape:
        raise ValueError(f"{name} must have x's shape {list(x.shape)}, not {list(operand.shape)}")


def _results(
    options: NormOptions,
    x: Spec,
    weight: Spec | None,
    bias: Spec | None,
    residual: Spec | None = None,
) -> tuple[Spec, ...]:
    _check_one_a_column("weight", weight, x)
    _check_one_a_column("bias", bias, x)
    _check_like_x("residual", residual, x)
    return (x,) if residual is None else (x, x)


def _backward_results(
    options: NormOptions, x: Spec, grad: Spec, weight: Spec | None, sum_grad: Spec | None
) -> tuple[Spec, Spec, Spec | None]:
    _check_like_x("grad", grad, x)
    _check_one_a_column("weight", weight, x)
    _check_like_x("sum_grad", sum_grad, x)
    column_sums = Spec(_row_shape(x), FLOAT32)
    return x, column_sums, column_sums if options.centered else None


def _gradient(
    backward: Op, request: Request, options: NormOptions, grad: Array, x: Array, weight: Array
) -> Gradients:
    return _gradient_through_sum(backward, request, options, grad, None, x, weight)


def _gradient_through_sum(
    backward: Op,
    request: Request,
    options: NormOptions,
    grad: Array,
    sum_grad: Array | None,
    total: Array,
    weight: Array | None,
) -> Gradients:
    dx, dweight, dbias = call(backward, options, (total, grad, weight, sum_grad))
    return {"x": dx, "residual": dx, "weight": dweight, "bias": dbias}


class _Norm:
    """One norm's ops: with and without a residual, each with and without a quantizer."""

    def __init__(self, name: str) -> None:
        self.backward = backward = Op(
            f"{name}_backward",
            _BACKWARD_OPERANDS,
            _backward_results,
            host.norm_backward,
            gpu_backward.norm_backward,
        )
        rule = Rule(partial(_gradient, backward), ("x", "weight"))
        self._plain = Op(name, _OPERANDS, _results, host.norm, gpu.norm, gradient=rule)
        self._adding = Op(
            name,
            (*_OPERANDS, Operand("residual")),
            _results,
            host.add_and_norm,
            gpu.add_and_norm,
            gradient=Rule(partial(_gradient_through_sum, backward), (SECOND_RESULT, "weight")),
            differentiable_results=2,
            variant="residual",
        )
        self._quantizing = Quantizing(self._plain)
        self._adding_and_quantizing = Quantizing(self._adding)

    def __call__(
        self,
        options: NormOptions,
        operands: tuple[Array, ...],
        residual: Array | None,
        quantize: AnyQuantizer | None,
        out: Any,
    ) -> Any:
        if residual is None:
            if quantize is None:
                return call_one(self._plain, options, operands, out)
            return self._quantizing(options, operands, quantize, out)[0]
        operands += (residual,)
        if quantize is None:
            return tuple(call(self._adding, options, operands, () if out is None else (out,)))
        return self._adding_and_quantizing(options, operands, quantize, out)


_RMS_NORM, _LAYER_NORM = _Norm("rms_norm"), _Norm("layer_norm")


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Any = None,
) -> Any:
    """``x / sqrt(mean(x**2) + eps) * (weight + weight_offset)`` along the last axis.

    It is computed in float32 and rounded once. A row's result does not depend on the other rows.

    Parameters
    ----------
    x : array of float32, float16 or bfloat16
        Rows may have any length.
    weight : array of float32, float16 or bfloat16, optional
        One for each column. With none the gain is 1, whatever `weight_offset` is.
    eps : float
    weight_offset : float
        Added to `weight`: 1 for Gemma.
    residual : array of x's shape, optional
        Normalize ``s = x + residual``, rounded to x's dtype, and return ``(norm(s), s)``.
    quantize : str, Quantizer or DelayedScaling, optional
        Give ``quantize(rms_norm(x), quantize)``, bit for bit.
    out : array or QuantizedArray, optional
        Takes the normalized values. It may be `x`.

    Returns
    -------
    array of the shape and dtype of `x`, or QuantizedArray; with `residual`, that and the sum

    Examples
    --------
    >>> rms_norm([2.0, -2.0], [1.0, 3.0], eps=0).tolist()
    [1.0, -3.0]
    """
    options = _options("rms_norm", False, eps, weight_offset)
    return _RMS_NORM(options, (x, weight, None), residual, quantize, out)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Any = None,
) -> Any:
    """``(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`` along the last axis.

    It is computed in float32 and rounded once, and stays accurate for rows that lie far from zero.

    Parameters
    ----------
    x : array of float32, float16 or bfloat16
        Rows may have any length.
    weight, bias : array of float32, float16 or bfloat16, optional
        One for each column.
    eps : float
    residual, quantize, out : optional
        As in `rms_norm`.

    Returns
    -------
    array of the shape and dtype of `x`, or QuantizedArray; with `residual`, that and the sum

    Examples
    --------
    >>> layer_norm([1001.0, 999.0], bias=[0.5, 0.5], eps=0).tolist()
    [1.5, -0.5]
    """
    return _LAYER_NORM(
        _options("layer_norm", True, eps), (x, weight, bias), residual, quantize, out
    )


def rms_norm_backward(
    grad: Array,
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Array, Array]:
    """The gradients of `rms_norm`.

    Parameters
    ----------
    grad : array of float32, float16 or bfloat16
        The gradient with respect to the normalized values, of x's shape.
    x : array of float32, float16 or bfloat16
        What was normalized: with a residual, the sum.
    weight, eps, weight_offset : optional
        As given to `rms_norm`.

    Returns
    -------
    dx : array of the shape and dtype of `x`
    dweight : float32 array
        Summed over the rows in a fixed order, whether or not there is a weight.
    """
    options = _options("rms_norm_backward", False, eps, weight_offset)
    dx, dweight, _ = call(_RMS_NORM.backward, options, (x, grad, weight, None))
    return dx, dweight


def layer_norm_backward(
    grad: Array, x: Array, weight: Array | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array, Array]:
    """The gradients of `layer_norm`.

    Parameters
    ----------
    grad : array of float32, float16 or bfloat16
        The gradient with respect to the normalized values, of x's shape.
    x : array of float32, float16 or bfloat16
        What was normalized: with a residual, the sum.
    weight, eps : optional
        As given to `layer_norm`.

    Returns
    -------
    dx : array of the shape and dtype of `x`
    dweight, dbias : float32 array
        Summed over the rows in a fixed order, whether or not there is a weight or a bias.
    """
    options = _options("layer_norm_backward", True, eps)
    dx, dweight, dbias = call(_LAYER_NORM.backward, options, (x, grad, weight, None))
    return dx, dweight, dbias
