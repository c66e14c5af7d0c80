"""One weight's tensors, read and written.

Codes of 4 bits, and int8 in words, are `P.weight_packed`. FP8 and plain int8 stay `P.weight`, and
`scaled` reads those. Integers' zero points are packed along N, [ceil(N/8), G].
"""

from collections.abc import Sequence

import numpy as np

from cuquant.checkpoints.files.stored import Entry, Parts
from cuquant.checkpoints.layouts import integers, scaled
from cuquant.checkpoints.layouts.compressed_tensors import config
from cuquant.checkpoints.layouts.settings import Declared, Settings
from cuquant.core.arrays import INT8, UINT8, ceil_div
from cuquant.core.formats import E4M3, INTEGER4
from cuquant.quantized.array import QuantizedArray
from cuquant.reference import elements

LAYOUT = "compressed-tensors"


def find(key: str, stored: Parts, settings: Settings) -> Entry | None:
    if not key.endswith("weight_packed"):
        return None
    return scaled.Scaled(key, key.removesuffix("_packed"), stored, settings).entry(_decode, LAYOUT)


def _decode(weight: scaled.Scaled, declared: Sequence[Declared]) -> QuantizedArray:
    codes, scale = weight.codes, weight.scale
    if weight.is_nvfp4():
        return scaled.decode(weight, declared)
    if not weight.has_outer_scale:
        if codes.dtype == UINT8 and scale.dtype in (UINT8, scaled.E8M0):
            return QuantizedArray(codes.read(), scale.read(), "mxfp4")
        if codes.dtype == integers.WORD and "_shape" in weight.roles:
            return _decode_integers(weight, declared)
    raise weight.unknown()


def _decode_integers(weight: scaled.Scaled, declared: Sequence[Declared]) -> QuantizedArray:
    data, scales = integers.as_bytes(weight.codes.read()), weight.scale.read()
    shape = tuple(weight.roles["_shape"].read().reshape(-1).tolist())
    if len(shape) != data.ndim or shape[:-1] != data.shape[:-1] or min(shape) < 1:
        raise ValueError(f"its weight_shape, {list(shape)}, does not fit its codes, {weight.codes}")
    widths = [each.bits for each in declared if each.bits] or integers.WIDTHS
    words = weight.codes.shape[-1]
    bits = next((n for n in widths if ceil_div(shape[-1] * n, integers.WORD_BITS) == words), None)
    if bits is None:
        raise ValueError(f"{words} words do not hold {shape[-1]} integers of {list(widths)} bits")
    integers.check_bits(bits)

    zeros = weight.roles["_zero_point"].read() if "_zero_point" in weight.roles else None
    if zeros is not None and zeros.dtype == INT8:  # older versions do not pack them
        zeros = zeros.view(UINT8) + np.uint8(1 << (bits - 1))
    elif zeros is not None:
        zeros = integers.unpack(np.atleast_2d(zeros).mT, bits)[..., : shape[-2]].mT
    declared = [each for each in declared if each.bits in (None, bits)]
    return integers.join(data, bits, shape, scales, zeros, declared)


def encode(q: QuantizedArray, storage: str) -> dict[str, np.ndarray]:
    """The tensors of a matrix whose scheme `config.describe` accepts, by suffix after `weight`."""
    if q.format == "mxfp4":
        return {"_packed": q.data, "_scale": q.scales}
    if q.format == "nvfp4":
        with np.errstate(divide="ignore", over="ignore"):
            divisor = np.float32(1) / np.array([q.tensor_scale])
        if not np.isfinite(divisor).all():
            raise ValueError(f"its tensor_scale, {q.tensor_scale}, has no reciprocal in float32")
        return {"_packed": q.data, "_scale": q.scales.view(E4M3.dtype), "_global_scale": divisor}
    if q.format in ("mxfp8", "fp8_e4m3"):
        return {"": q.data.view(E4M3.dtype), "_scale": np.atleast_1d(q.scales)}

    scales = np.full((len(q), 1), q.scales) if q.block == "tensor" else q.scales
    if storage == config.INT8_CODES:
        return {"": q.data.view(INT8), "_scale": scales}
    data = q.data.view(UINT8) ^ np.uint8(integers.INT8_OFFSET) if q.format == "int8" else q.data
    parts = {
        "_packed": integers.as_words(data),
        "_scale": scales,
        "_shape": np.array(q.shape, np.int64),
    }
    if q.zero_points is not None:
        parts["_zero_point"] = integers.as_words(elements.pack(INTEGER4, q.zero_points.T)).T
    return parts
