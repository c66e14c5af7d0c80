"""softmax and softmax_backward."""

from typing import Any

from cuquant.core import checks
from cuquant.core.arrays import Array, Spec
from cuquant.core.op import RESULT, Gradients, Op, Operand, Request, Rule
from cuquant.core.options import SoftmaxOptions
from cuquant.cuda import softmax as gpu
from cuquant.interop import call_one
from cuquant.ops.fusion import AnyQuantizer, Quantizing
from cuquant.reference import softmax as host


def _options(function: str, axis: Any, multiplier: Any) -> SoftmaxOptions:
    return SoftmaxOptions(
        checks.integer(function, "axis", axis),
        1.0 if multiplier is None else checks.finite(function, "logits_multiplier", multiplier),
    )


def _forward_results(options: SoftmaxOptions, x: Spec) -> tuple[Spec]:
    checks.axis_index(options.axis, len(x.shape))
    return (x,)


def _backward_results(options: SoftmaxOptions, grad: Spec, y: Spec) -> tuple[Spec]:
    if grad.shape != y.shape:
        raise ValueError(f"grad must have y's shape {list(y.shape)}, not {list(grad.shape)}")
    return _forward_results(options, y)


def _gradient(request: Request, options: Any, grad: Array, y: Array) -> Gradients:
    return {"x": call_one(SOFTMAX_BACKWARD, options, (grad, y), None)}


SOFTMAX = Op(
    "softmax",
    (Operand("x", reusable=True),),
    _forward_results,
    host.softmax,
    gpu.softmax,
    gradient=Rule(_gradient, (RESULT,)),
)
QUANTIZED_SOFTMAX = Quantizing(SOFTMAX)
SOFTMAX_BACKWARD = Op(
    "softmax_backward",
    (Operand("grad", reusable=True), Operand("y", reusable=True)),
    _backward_results,
    host.softmax_backward,
    gpu.softmax_backward,
)


def softmax(
    x: Array,
    axis: int = -1,
    *,
    logits_multiplier: float | None = None,
    quantize: AnyQuantizer | None = None,
    out: Any = None,
) -> Any:
    """The softmax of ``x * logits_multiplier`` along `axis`, computed in float32.

    -inf in `x` is a mask, and gives exactly 0 under any multiplier. A row that is all -inf, or that
    holds NaN or +inf, is NaN throughout.

    Parameters
    ----------
    x : array of float32, float16 or bfloat16
        Rows may have any length.
    axis : int
    logits_multiplier : float, optional
        The inverse of a temperature. It may be negative or zero. The row's extreme is subtracted
        first, so a large multiplier does not overflow.
    quantize : str, Quantizer or DelayedScaling, optional
        Return ``quantize(softmax(x), quantize)``, bit for bit.
    out : array or QuantizedArray, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    array of the shape and dtype of `x`, or QuantizedArray

    Examples
    --------
    >>> softmax([1.0, float("-inf"), 1.0]).tolist()
    [0.5, 0.0, 0.5]
    """
    options = _options("softmax", axis, logits_multiplier)
    if quantize is None:
        return call_one(SOFTMAX, options, (x,), out)
    return QUANTIZED_SOFTMAX(options, (x,), quantize, out)[0]


def softmax_backward(
    grad: Array,
    y: Array,
    axis: int = -1,
    *,
    logits_multiplier: float | None = None,
    out: Array | None = None,
) -> Array:
    """The gradient of `softmax`: ``y * (grad - sum(grad * y, axis)) * logits_multiplier``.

    Parameters
    ----------
    grad : array of float32, float16 or bfloat16
        The gradient with respect to `y`, of its shape.
    y : array of float32, float16 or bfloat16
        What `softmax` returned, not what it was given.
    axis : int
    logits_multiplier : float, optional
        As given to `softmax`.
    out : array, optional
        Filled and returned. It may be `grad` or `y`.

    Returns
    -------
    array of the shape and dtype of `y`
    """
    options = _options("softmax_backward", axis, logits_multiplier)
    return call_one(SOFTMAX_BACKWARD, options, (grad, y), out)
