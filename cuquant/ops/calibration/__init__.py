"""quantize_calibrated."""

import math
from typing import Any

import numpy as np

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, HOST, Array, DType, Spec, device_name
from cuquant.core.formats import TARGET_FORMATS, Parts
from cuquant.core.op import Operand
from cuquant.interop import as_array, kind_of, spec_of, to_host
from cuquant.interop.dlpack import from_dlpack
from cuquant.interop.kind import TRACED
from cuquant.ops.calibration.grid import Grid
from cuquant.ops.calibration.search import Search
from cuquant.ops.fusion import as_quantizer
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.quantizer import Quantizer
from cuquant.reference import scales

_NAME = "quantize_calibrated"
DAMPING = 0.01
CALIBRATED_FORMATS = [name for name, format in TARGET_FORMATS.items() if format.element.bits == 4]


def quantize_calibrated(
    weight: Array,
    hessian: Array,
    format: str | Quantizer,
    *,
    damping: float = DAMPING,
    **options: Any,
) -> QuantizedArray:
    """Choose the 4-bit codes and scales that keep ``x @ weight.T`` nearest, for inputs like `x`.

    The result has the format's usual layout, and needs nothing more at run time. Scales of int4
    and nf4 may be negative. The call waits for the GPU. It repeats to the bit on one device, and
    host and GPU reach about the same error by different codes.

    Parameters
    ----------
    weight : array of float32, float16 or bfloat16
        ``[N, K]``, or ``[E, N, K]`` for experts.
    hessian : array of float32
        ``x.T @ x`` summed over sample inputs: ``[K, K]``, or ``[E, K, K]``. It may be singular, or
        all zeros, which counts every input alike.
    format : "mxfp4", "nvfp4", "int4" or "nf4", or a Quantizer of one
    damping : float
        This share of the mean of the diagonal is added to it, so that inputs unlike the samples
        still count. It is raised if the factorization needs more.
    **options
        `block` (within a row), `symmetric` and nvfp4's `scale`, as for `Quantizer`.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.random.default_rng(0).standard_normal((256, 64), np.float32).cumsum(axis=1)
    >>> w = np.random.default_rng(1).standard_normal((8, 64), np.float32)
    >>> def error(q): return np.linalg.norm(x @ (w - dequantize(q)).T)
    >>> bool(error(quantize_calibrated(w, x.T @ x, "nvfp4")) < error(quantize(w, "nvfp4")) / 2)
    True
    """
    quantizer = calibrating_quantizer(_NAME, format, options)
    damping = checks.non_negative(_NAME, "damping", damping)
    weight, hessian = as_array(_NAME, "weight", weight), as_array(_NAME, "hessian", hessian)
    with checks.blame(_NAME):
        _check_operands(weight, hessian)
        return calibrate(weight, hessian, quantizer, spec_of(weight).dtype, damping)


def calibrating_quantizer(function: str, format: Any, options: dict[str, Any]) -> Quantizer:
    quantizer = as_quantizer(function, format, options)
    name = quantizer.recipe.scheme.format
    if not isinstance(quantizer, Quantizer) or name not in CALIBRATED_FORMATS:
        formats = checks.either(CALIBRATED_FORMATS)
        raise ValueError(f"{function}: calibration is for {formats}, not {name}")
    if quantizer.block == "tensor" or isinstance(quantizer.block, tuple):
        raise ValueError(
            f"{function}: calibration needs blocks within a row, not block={quantizer.block!r}"
        )
    usual = Quantizer(quantizer.format)
    for option in ("axis", "scale_rule", "rounding", "row_scaled", "groups"):
        value, default = getattr(quantizer, option), getattr(usual, option)
        if (value is not None) if default is None else (value != default):
            raise ValueError(f"{function}: {option} does not apply to calibration")
    return quantizer


def _check_operands(weight: Array, hessian: Array) -> None:
    Operand("weight").check(spec_of(weight))
    Operand("hessian", (FLOAT32,)).check(spec_of(hessian))
    shape, found = tuple(spec_of(weight).shape), list(spec_of(hessian).shape)
    if len(shape) not in (2, 3):
        raise ValueError(f"weight must be [N, K] or [E, N, K], not {list(shape)}")
    if found != (wanted := [*shape[:-2], shape[-1], shape[-1]]):
        raise ValueError(f"hessian must be {wanted} for a weight of {list(shape)}, not {found}")
    ours, theirs = (kind_of(array).device(array) for array in (weight, hessian))
    if TRACED in (ours, theirs):
        raise TypeError("it reads its operands' values, so it cannot be traced")
    if ours != theirs:
        raise ValueError(
            f"hessian is on {device_name(theirs)} and weight is on {device_name(ours)}; "
            "operands must be on one device"
        )


def calibrate(
    weight: Array, hessian: Array, quantizer: Quantizer, dtype: DType, damping: float = DAMPING
) -> QuantizedArray:
    """`quantize_calibrated` of checked operands, as if the weight had `dtype`."""
    scheme, spec = quantizer.recipe.scheme, Spec(tuple(spec_of(weight).shape), dtype)
    values = _plain(weight)
    with kind_of(values).namespace(values) as xp:
        hessians = _plain(hessian)
        amax, _ = _finite_amax(xp, "weight", values), _finite_amax(xp, "hessian", hessians)
        specs = scheme.parts(spec.shape, None, dtype)
        parts = Parts(*[each and xp.empty(*each) for each in specs])
        tensor_scale = None
        if parts.tensor_scale is not None:
            tensor_scale = _tensor_scale(quantizer, amax)
            parts.tensor_scale[...] = tensor_scale
        grid = Grid(xp, scheme, dtype, amax, tensor_scale)
        for expert in np.ndindex(spec.shape[:-2]) if spec.size else ():
            found = Search(grid, values[expert], hessians[expert], damping).run()
            for whole, own in zip(parts, found, strict=True):
                if own is not None:
                    whole[expert] = own
        return QuantizedArray.from_parts(parts, scheme, spec).map(lambda part: _like(weight, part))


def _plain(array: Array) -> Array:
    """A NumPy or CuPy array over the same memory."""
    kind = kind_of(array)
    if kind.device(array) == HOST:
        return to_host(kind.detach(array))
    return array if type(array).__module__ == "cupy" else from_dlpack(kind.detach(array))


def _like(model: Array, part: Array) -> Array:
    """A NumPy or CuPy array as one of the kind of `model`."""
    if kind_of(model) is kind_of(part):
        return part
    with kind_of(model).namespace(model) as xp:
        if part.dtype.name != "bfloat16":
            return xp.from_dlpack(part)
        return xp.from_dlpack(part.view(np.int16)).view(xp.bfloat16)


def _finite_amax(xp: Any, name: str, array: Array) -> float:
    matrices = (array[expert] for expert in np.ndindex(array.shape[:-2]) if array.size)
    amaxes = [float(xp.abs(matrix.astype(FLOAT32, copy=False)).max()) for matrix in matrices]
    if not all(map(math.isfinite, amaxes)):
        raise ValueError(f"{name} holds NaN or infinity")
    return max(amaxes, default=0.0)


def _tensor_scale(quantizer: Quantizer, amax: float) -> float:
    given = quantizer._operands[0]
    if given is not None:
        return float(to_host(given).astype(FLOAT32))
    with np.errstate(all="ignore"):
        return float(scales.from_amaxes(quantizer.recipe, np.array(amax, FLOAT32)).stored)
