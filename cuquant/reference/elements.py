"""Elements: rounding to them, their codes, and packing."""

import ml_dtypes
import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64, INT8, UINT8, UINT32, UINT64, DType
from cuquant.core.formats import INT4_ZERO, INTEGER4, INTEGER8, NF4, Element

NAN = np.uint32(0x7FFFFFFF).view(FLOAT32)  # the NaN that GPU arithmetic gives
FP8_NAN = 0x7F
ZERO_IN_TIES = np.uint32(0xFFF)  # of a float32 halfway between two values of any narrower type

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
        values = _without_false_ties(values)
    rounded = values.astype(dtype)
    bits = rounded.view(f"u{dtype.itemsize}")
    bits[np.isnan(values)] = np.iinfo(bits.dtype).max >> 1
    return rounded


def _without_false_ties(values: np.ndarray) -> np.ndarray:
    """float32 that rounds on as `values` would. ml_dtypes alone rounds float64 twice.

    That goes wrong only if the first rounding lands on a tie, so those few are rounded to odd.
    """
    narrow = values.astype(FLOAT32)
    may_tie = (narrow.view(UINT32) & ZERO_IN_TIES) == 0
    nearest, exact = narrow[may_tie], values[may_tie]
    toward_zero = nearest.view(UINT32) - (np.abs(nearest) > np.abs(exact))
    narrow[may_tie] = (toward_zero | (nearest != exact)).view(FLOAT32)
    return narrow


def encode(element: Element, values: np.ndarray) -> np.ndarray:
    """The nearest codes, one to a byte: ties to even, saturating. Integers must be in range."""
    is_nan = np.isnan(values)
    numbers = np.where(is_nan, np.float32(0), values)
    if element is NF4:
        return np.searchsorted(NF4_MIDPOINTS, numbers, side="left").astype(UINT8)
    if element is INTEGER8:
        return np.rint(numbers).astype(INT8)
    if element is INTEGER4:
        return (np.rint(numbers) + INT4_ZERO).astype(UINT8)
    # A bare cast would overflow to NaN or infinity.
    codes = np.clip(numbers, -element.largest, element.largest).astype(element.dtype).view(UINT8)
    return np.where(is_nan, np.uint8(FP8_NAN), codes) if element.bits == 8 else codes


def decode(element: Element, codes: np.ndarray) -> np.ndarray:
    if element is INTEGER4:
        return codes.view(INT8) - np.int8(INT4_ZERO)
    return NF4_VALUES[codes] if element is NF4 else codes.view(element.dtype)


def nearest(element: Element, values: np.ndarray) -> np.ndarray:
    if element is INTEGER8:  # of any range, and with no -0
        return np.rint(np.nan_to_num(values)) + np.float32(0)
    return decode(element, encode(element, values)).astype(FLOAT32)


def round_at_random(
    element: Element, values: np.ndarray, seed: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """One of the two elements around each value: the farther from 0 if noise carries it there."""
    magnitudes, steps = np.abs(values), np.float32(1)
    if element is not INTEGER8:
        info = ml_dtypes.finfo(element.dtype)
        magnitudes = np.minimum(magnitudes, element.largest)
        binades = (magnitudes.view(UINT32) & np.uint32(0x7F800000)).view(FLOAT32)
        steps = np.maximum(binades, 2.0**info.minexp) * 2.0**-info.nmant
    fractions, below = np.modf(magnitudes / steps)
    goes_up = fractions >= 1 - _noise(seed, indices.ravel()).reshape(values.shape)
    return np.copysign((below + goes_up) * steps, values)


def _noise(seed: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Odd multiples of 2^-16 between 0 and 1, eight from each output of the generator."""
    outputs, places = np.divmod(indices, 8)
    is_first = np.diff(outputs, prepend=-1) != 0
    counters = np.empty((np.count_nonzero(is_first), 2), UINT64)
    counters[:, 0], counters[:, 1] = outputs[is_first], seed.astype(UINT64)
    draws = philox(counters.view(UINT32)).view(np.uint16)[is_first.cumsum() - 1, places]
    return (draws | 1).astype(FLOAT32) * 2.0**-16


def philox(counters: np.ndarray) -> np.ndarray:
    """Philox4x32-7 (Salmon et al., 2011) of each row of four words, under key 0."""
    a, b, c, d = counters.T.astype(UINT64)
    for turn in range(7):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32 ^ b ^ turn * 0x9E3779B9) % 2**32, second % 2**32
        c, d = (first >> 32 ^ d ^ turn * 0xBB67AE85) % 2**32, first % 2**32
    return np.stack([a, b, c, d], axis=-1).astype(UINT32)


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
