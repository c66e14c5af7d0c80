"""The activations."""

from cuquant.core.arrays import Array
from cuquant.core.formulas import Activation, checked_clamp
from cuquant.ops.activations.backward import BACKWARDS
from cuquant.ops.activations.ops import Forward, gated, gelu_form
from cuquant.ops.fusion import AnyQuantizer

__all__ = [
    "clamped_swiglu",
    "geglu",
    "gelu",
    "glu",
    "qgeglu",
    "qgelu",
    "reglu",
    "relu",
    "silu",
    "sreglu",
    "srelu",
    "swiglu",
]

_OPS = {name: Forward(name, BACKWARDS[f"{name}_backward"].op) for name in __all__}


def gelu(
    x: Array,
    *,
    approximate: bool = True,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """GELU: ``x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2``.

    `approximate` gives the tanh form, or if False the erf form, ``x * (1 + erf(x / sqrt(2))) / 2``.
    The other parameters are those of `silu`.
    """
    options = Activation(gelu_form("gelu", approximate))
    return _OPS["gelu"](options, x, row_scale, quantize, out)


def qgelu(
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """Quick GELU: ``x * sigmoid(1.702 * x)``.

    The parameters are those of `silu`.
    """
    options = Activation("qgelu")
    return _OPS["qgelu"](options, x, row_scale, quantize, out)


def relu(
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """``max(x, 0)``. NaN stays NaN.

    The parameters are those of `silu`.
    """
    options = Activation("relu")
    return _OPS["relu"](options, x, row_scale, quantize, out)


def srelu(
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """Squared ReLU: ``relu(x) ** 2``.

    The parameters are those of `silu`.
    """
    options = Activation("srelu")
    return _OPS["srelu"](options, x, row_scale, quantize, out)


def silu(
    x: Array,
    *,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """SiLU, or swish: ``x * sigmoid(x)``.

    Parameters
    ----------
    x : array of float32, float16 or bfloat16
    row_scale : array, optional
        ``x.shape[:-1]``. Multiplies each row of the result before it is rounded.
    quantize : str, Quantizer or DelayedScaling, optional
        Gives the `QuantizedArray` that `quantize` would make of the result.
    out : array or QuantizedArray, optional
        Filled and returned. It may be `x`.
    """
    options = Activation("silu")
    return _OPS["silu"](options, x, row_scale, quantize, out)


def glu(
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """``sigmoid(a) * b``, where a is the first half of the last axis and b the second.

    `torch.nn.functional.glu` activates the second half instead.

    The parameters are those of `swiglu`.
    """
    options = gated("glu", "sigmoid", interleave)
    return _OPS["glu"](options, x, row_scale, quantize, out)


def geglu(
    x: Array,
    *,
    approximate: bool = True,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """``gelu(a) * b``, where a is the first half of the last axis and b the second.

    `approximate` gives the tanh form, or if False the erf form, ``a * (1 + erf(a / sqrt(2))) / 2``.
    The other parameters are those of `swiglu`.
    """
    options = gated("geglu", gelu_form("geglu", approximate), interleave)
    return _OPS["geglu"](options, x, row_scale, quantize, out)


def qgeglu(
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """``qgelu(a) * b``, where a is the first half of the last axis and b the second.

    The parameters are those of `swiglu`.
    """
    options = gated("qgeglu", "qgelu", interleave)
    return _OPS["qgeglu"](options, x, row_scale, quantize, out)


def reglu(
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """``relu(a) * b``, where a is the first half of the last axis and b the second.

    The parameters are those of `swiglu`.
    """
    options = gated("reglu", "relu", interleave)
    return _OPS["reglu"](options, x, row_scale, quantize, out)


def sreglu(
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """``srelu(a) * b``, where a is the first half of the last axis and b the second.

    The parameters are those of `swiglu`.
    """
    options = gated("sreglu", "srelu", interleave)
    return _OPS["sreglu"](options, x, row_scale, quantize, out)


def swiglu(
    x: Array,
    *,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """``silu(a) * b``, where a is the first half of the last axis and b the second.

    Parameters
    ----------
    x : array of float32, float16 or bfloat16
        ``[..., 2 * width]``. The result is ``[..., width]``, in the same dtype.
    interleave : int
        If not 0, runs of this many columns of a and of b alternate, a first.
    row_scale : array, optional
        ``x.shape[:-1]``. Multiplies each row of the result before it is rounded.
    quantize : str, Quantizer or DelayedScaling, optional
        Gives the `QuantizedArray` that `quantize` would make of the result.
    out : array or QuantizedArray, optional
        Filled and returned.
    """
    options = gated("swiglu", "silu", interleave)
    return _OPS["swiglu"](options, x, row_scale, quantize, out)


def clamped_swiglu(
    x: Array,
    *,
    limit: float = 7.0,
    alpha: float = 1.702,
    linear_offset: float = 1.0,
    interleave: int = 0,
    row_scale: Array | None = None,
    quantize: AnyQuantizer | None = None,
    out: Array | None = None,
) -> Array:
    """gpt-oss's SwiGLU: ``a * sigmoid(alpha * a) * (b + linear_offset)``, with a and b clamped.

    a is the first half of the last axis and b the second. gpt-oss itself has ``interleave=1``.

    `limit` clamps a from above, and b from both sides. ``math.inf`` turns that off.
    The other parameters are those of `swiglu`.
    """
    clamp = checked_clamp("clamped_swiglu", limit, alpha, linear_offset)
    options = gated("clamped_swiglu", "silu", interleave, clamp)
    return _OPS["clamped_swiglu"](options, x, row_scale, quantize, out)
