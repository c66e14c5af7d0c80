"""Elements: rounding to them, their codes, and packing."""

import ml_dtypes
import numpy as np

from cuquant.arrays import FLOAT32, FLOAT64, INT8, UINT8, UINT32, UINT64, DType, ceil_div
from cuquant.formats import INTEGER, NF4, Element

NAN = np.uint32(0x7FFFFFFF).view(FLOAT32)  # the NaN that GPU arithmetic gives
FP8_NAN = 0x7F

NF4_VALUES = np.array(
    [
        *(0xBF800000, 0xBF3239B1, 0xBF066B30, 0xBECA32A0, 0xBE91A24D, 0xBE3D353F, 0xBDBA7871, 0),
        *(0x3DA2FAFF, 0x3E24CAE3, 0x3E7C04DD, 0x3EAD033A, 0x3EE1A4B8, 0x3F1007AB, 0x3F3913B3),
        0x3F800000,
    ],
    UINT32,
).view(FLOAT32)
NF4_MIDPOINTS = (NF4_VALUES[:-1] + NF4_VALUES[1:]) / np.float32(2)


def round_once(values: np.ndarray, dtype: DType) -> np.ndarray:
    """float32 or float64 `values` as `dtype`, with the GPU's NaN."""
    values = np.asarray(values)
    if values.dtype == FLOAT64 and dtype != FLOAT32:
        values = _round_to_odd(values)
    rounded = values.astype(dtype)
    bits = rounded.view(f"u{dtype.itemsize}")
    bits[np.isnan(values)] = np.iinfo(bits.dtype).max >> 1
    return rounded


def _round_to_odd(values: np.ndarray) -> np.ndarray:
    """float32 that rounds on as `values` would. ml_dtypes alone rounds float64 twice."""
    nearest = values.astype(FLOAT32)
    toward_zero = nearest.view(UINT32) - (np.abs(nearest) > np.abs(values))
    return np.asarray(toward_zero | (nearest != values)).view(FLOAT32)


def encode(element: Element, values: np.ndarray) -> np.ndarray:
    """The nearest codes, one to a byte: ties to even, saturating. int8 must be in range."""
    is_nan = np.isnan(values)
    numbers = np.where(is_nan, np.float32(0), values)
    if element is NF4:
        return np.searchsorted(NF4_MIDPOINTS, numbers, side="left").astype(UINT8)
    if element is INTEGER:
        return np.rint(numbers).astype(INT8)
    # A bare cast would overflow to NaN or infinity.
    codes = np.clip(numbers, -element.largest, element.largest).astype(element.dtype).view(UINT8)
    return np.where(is_nan, np.uint8(FP8_NAN), codes) if element.bits == 8 else codes


def decode(element: Element, codes: np.ndarray) -> np.ndarray:
    return NF4_VALUES[codes] if element is NF4 else codes.view(element.dtype)


def nearest(element: Element, values: np.ndarray) -> np.ndarray:
    if element is INTEGER:  # of any range, and with no -0
        return np.rint(np.nan_to_num(values)) + np.float32(0)
    return decode(element, encode(element, values)).astype(FLOAT32)


def disturb(element: Element, values: np.ndarray, seed: np.ndarray) -> np.ndarray:
    """Add noise, after which the nearest element is one of the two around each value."""
    magnitudes, noise = np.abs(values), _noise(seed, values.size).reshape(values.shape)
    if element is INTEGER:
        below = np.floor(magnitudes)
        return np.copysign(below + (magnitudes - below + noise > 0.5), values)
    info = ml_dtypes.finfo(element.dtype)
    magnitudes = np.minimum(magnitudes, element.largest)
    binades = (magnitudes.view(UINT32) & np.uint32(0x7F800000)).view(FLOAT32)
    steps = np.maximum(binades, 2.0**info.minexp) * 2.0**-info.nmant
    return np.copysign(np.maximum(magnitudes + noise * steps, binades), values)


def _noise(seed: np.ndarray, count: int) -> np.ndarray:
    """Odd multiples of 2^-16 between -1/2 and 1/2, four from each output of SplitMix64.

    Its state is a counter, which starts from the hashed seed.
    """
    key = _mix(seed.reshape(1).astype(UINT64))
    counters = np.arange(ceil_div(count, 4), dtype=UINT64) + 1
    draws = _mix(key + counters * np.uint64(0x9E3779B97F4A7C15)).view(np.uint16)[:count]
    return (draws | 1).astype(FLOAT32) * 2.0**-16 - 0.5


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> 31


def pack(element: Element, codes: np.ndarray) -> np.ndarray:
    if element.bits == 8:
        return codes
    packed = codes[..., 0::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed


def unpack(element: Element, data: np.ndarray, width: int) -> np.ndarray:
    if element.bits == 8:
        return data.copy()
    nibbles = np.stack([data & 0xF, data >> 4], axis=-1)
    return nibbles.reshape(*data.shape[:-1], 2 * data.shape[-1])[..., :width]
