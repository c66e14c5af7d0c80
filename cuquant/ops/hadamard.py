"""hadamard."""

from typing import Any

import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    VALUE_DTYPES,
    Array,
    Spec,
    next_power_of_two,
)
from cuquant.core.op import Gradients, Op, Operand, Request, Rule
from cuquant.core.options import HadamardOptions
from cuquant.cuda import hadamard as gpu
from cuquant.interop import call_one
from cuquant.ops.fusion import AnyQuantizer, Quantizing
from cuquant.reference import hadamard as host
from cuquant.reference.slabs import LazyArray

LONGEST = 2**20


def _results(
    options: HadamardOptions, x: Spec, signs: Spec | None, scale: Spec | None
) -> tuple[Spec]:
    axis, block = options.axis, options.block
    length = (x.shape or (1,))[checks.axis_index(axis, len(x.shape))]
    if block is None:
        if length > LONGEST:
            raise ValueError(
                f"axis {axis} has length {length}, and the limit is {LONGEST}; "
                "block= transforms it in shorter runs"
            )
    elif not 1 <= block <= LONGEST or block != next_power_of_two(block):
        raise ValueError(f"block must be a power of two from 1 to {LONGEST}, not {block}")
    elif length % block:
        raise ValueError(
            f"block={block} does not divide the length {length} of axis {axis}; "
            f"the largest that does is {length & -length}"
        )
    run = block or length
    if signs is not None and signs.shape not in ((run,), (next_power_of_two(run),)):
        raise ValueError(
            f"signs must have shape [{run}], one for each position of a block, "
            f"not {list(signs.shape)}"
        )
    if scale is not None and scale.shape:
        raise ValueError(f"scale must be a number or a 0-d array, not {scale}")
    return (x,)


def _reference(
    options: HadamardOptions, x: np.ndarray, signs: np.ndarray | None, scale: np.ndarray | None
) -> tuple[LazyArray]:
    factor = float(FLOAT32.type(options.scale if scale is None else scale))
    return (host.hadamard(x, factor, options.axis, options.block, signs, options.transpose),)


def _check_signs(signs: np.ndarray) -> None:
    wrong = np.abs(signs) != 1
    if wrong.any():
        at = int(wrong.argmax())
        raise ValueError(f"signs must be 1 or -1, and signs[{at}] is {signs.flat[at]}")


def _check_scale(scale: np.ndarray) -> None:
    if not (np.abs(scale.astype(FLOAT64)) <= checks.FLOAT32_MAX).all():
        raise ValueError(f"scale must be finite in float32, not {scale}")


def _gradient(
    request: Request, options: HadamardOptions, grad: Array, signs: Array, scale: Array
) -> Gradients:
    transposed = options._replace(transpose=not options.transpose)
    return {"x": call_one(HADAMARD, transposed, (grad, signs, scale), None)}


_FLOATS = (*VALUE_DTYPES, FLOAT64)
_SCALE = Operand(
    "scale", _FLOATS, optional=True, small=True, alignment=1, check_values=_check_scale
)
_SIGNS = _SCALE._replace(
    name="signs", dtypes=(*_FLOATS, INT8, INT32, INT64), check_values=_check_signs
)
HADAMARD = Op(
    "hadamard",
    (Operand("x", reusable=True), _SIGNS, _SCALE),
    _results,
    _reference,
    gpu.hadamard,
    gradient=Rule(_gradient, ("signs", "scale")),
)
QUANTIZED_HADAMARD = Quantizing(HADAMARD)


def hadamard(
    x: Array,
    scale: float | Array = 1.0,
    *,
    axis: int = -1,
    block: int | None = None,
    signs: Array | None = None,
    transpose: bool = False,
    quantize: AnyQuantizer | None = None,
    out: Any = None,
) -> Any:
    """``x @ scipy.linalg.hadamard(n) * scale`` along `axis`, summed in float32 and rounded once.

    A length that is not a power of two is padded with zeros to the next one, transformed and cut
    back. That is **not orthogonal**, and cannot be undone: to rotate such an axis, pass a `block`
    that divides it (64 fits 2880).

    Parameters
    ----------
    x : array of float32, float16 or bfloat16
    scale : float or 0-d array
        ``n ** -0.5`` makes the transform a rotation, which is its own inverse.
    axis : int
    block : int, optional
        A power of two that divides the length: each run of `block` values is transformed by
        itself. The default is the whole axis. Either may be up to 2**20.
    signs : array, optional
        1 or -1 for each position of a block. They multiply `x` before the transform.
    transpose : bool
        Multiply by `signs` after the transform instead. That is the gradient and, up to scale, the
        inverse.
    quantize : str, Quantizer or DelayedScaling, optional
        Return ``quantize(hadamard(x), quantize)``, bit for bit.
    out : array or QuantizedArray, optional
        Filled and returned. It may be `x`.

    Returns
    -------
    array of the shape and dtype of `x`, or QuantizedArray

    Examples
    --------
    >>> hadamard([4.0, 0.0, 0.0, 2.0], 0.5).tolist()
    [3.0, 1.0, 1.0, 3.0]
    """
    is_array = not isinstance(scale, float | int | np.generic) and hasattr(scale, "shape")
    options = HadamardOptions(
        1.0 if is_array else checks.finite("hadamard", "scale", scale),
        checks.integer("hadamard", "axis", axis),
        None if block is None else checks.integer("hadamard", "block", block),
        checks.flag("hadamard", "transpose", transpose),
    )
    operands = (x, signs, scale if is_array else None)
    if quantize is None:
        return call_one(HADAMARD, options, operands, out)
    return QUANTIZED_HADAMARD(options, operands, quantize, out)[0]
