"""The gradients of the activations."""

from typing import Any

from cuquant.core.arrays import Array
from cuquant.core.formulas import Activation, checked_clamp
from cuquant.ops.activations.ops import Backward, gated, gelu_form
from cuquant.ops.fusion import AnyQuantizer

__all__ = [
    "clamped_swiglu_backward",
    "geglu_backward",
    "gelu_backward",
    "glu_backward",
    "qgeglu_backward",
    "qgelu_backward",
    "reglu_backward",
    "relu_backward",
    "silu_backward",
    "sreglu_backward",
    "srelu_backward",
    "swiglu_backward",
]

BACKWARDS = {name: Backward(name) for name in __all__}


def gelu_backward(
    grad: Array,
    x: Array,
    *,
    approximate: bool = True,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `gelu` with respect to `x`, in the shape and dtype of `x`.

    `approximate` is as given to `gelu`. The other parameters are those of `silu_backward`.
    """
    options = Activation(gelu_form("gelu_backward", approximate))
    return BACKWARDS["gelu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def qgelu_backward(
    grad: Array,
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `qgelu` with respect to `x`, in the shape and dtype of `x`.

    The parameters are those of `silu_backward`.
    """
    options = Activation("qgelu")
    return BACKWARDS["qgelu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def relu_backward(
    grad: Array,
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `relu` with respect to `x`, in the shape and dtype of `x`.

    The derivative at 0 is 0.

    The parameters are those of `silu_backward`.
    """
    options = Activation("relu")
    return BACKWARDS["relu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def srelu_backward(
    grad: Array,
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `srelu` with respect to `x`, in the shape and dtype of `x`.

    The parameters are those of `silu_backward`.
    """
    options = Activation("srelu")
    return BACKWARDS["srelu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def silu_backward(
    grad: Array,
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `silu` with respect to `x`, in the shape and dtype of `x`.

    Parameters
    ----------
    grad : array of float32, float16 or bfloat16
        The gradient with respect to the forward result, in that result's shape.
    x, row_scale
        As given to the forward call.
    quantize, out : optional
        These apply to the gradient. `out` may be `x` or `grad`.
    return_dense, return_scale_grad : bool
        Give a tuple that adds the unquantized gradient, then the float32 gradient of `row_scale`.
    """
    options = Activation("silu")
    return BACKWARDS["silu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def glu_backward(
    grad: Array,
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `glu` with respect to `x`, in the shape and dtype of `x`.

    The parameters are those of `swiglu_backward`.
    """
    options = gated("glu_backward", "sigmoid", interleave)
    return BACKWARDS["glu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def geglu_backward(
    grad: Array,
    x: Array,
    *,
    approximate: bool = True,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `geglu` with respect to `x`, in the shape and dtype of `x`.

    `approximate` is as given to `geglu`. The other parameters are those of `swiglu_backward`.
    """
    options = gated("geglu_backward", gelu_form("geglu_backward", approximate), interleave)
    return BACKWARDS["geglu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def qgeglu_backward(
    grad: Array,
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `qgeglu` with respect to `x`, in the shape and dtype of `x`.

    The parameters are those of `swiglu_backward`.
    """
    options = gated("qgeglu_backward", "qgelu", interleave)
    return BACKWARDS["qgeglu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def reglu_backward(
    grad: Array,
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `reglu` with respect to `x`, in the shape and dtype of `x`.

    The parameters are those of `swiglu_backward`.
    """
    options = gated("reglu_backward", "relu", interleave)
    return BACKWARDS["reglu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def sreglu_backward(
    grad: Array,
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `sreglu` with respect to `x`, in the shape and dtype of `x`.

    The parameters are those of `swiglu_backward`.
    """
    options = gated("sreglu_backward", "srelu", interleave)
    return BACKWARDS["sreglu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def swiglu_backward(
    grad: Array,
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `swiglu` with respect to `x`, in the shape and dtype of `x`.

    Parameters
    ----------
    grad : array of float32, float16 or bfloat16
        The gradient with respect to the forward result, in that result's shape.
    x, interleave, row_scale
        As given to the forward call.
    quantize, out : optional
        These apply to the gradient. `out` may be `x`.
    return_dense, return_scale_grad : bool
        Give a tuple that adds the unquantized gradient, then the float32 gradient of `row_scale`.
    """
    options = gated("swiglu_backward", "silu", interleave)
    return BACKWARDS["swiglu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )


def clamped_swiglu_backward(
    grad: Array,
    x: Array,
    *,
    limit: float = 7.0,
    alpha: float = 1.702,
    linear_offset: float = 1.0,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
    return_dense: bool = False,
    return_scale_grad: bool = False,
) -> Any:
    """The gradient of `clamped_swiglu` with respect to `x`, in the shape and dtype of `x`.

    The gradient passes at the limits, and is 0 beyond them.

    `limit`, `alpha` and `linear_offset` are as given to `clamped_swiglu`. The other parameters
    are those of `swiglu_backward`.
    """
    clamp = checked_clamp("clamped_swiglu_backward", limit, alpha, linear_offset)
    options = gated("clamped_swiglu_backward", "silu", interleave, clamp)
    return BACKWARDS["clamped_swiglu_backward"](
        options, grad, x, row_scale, quantize, out, return_dense, return_scale_grad
    )
