"""Scale rules. All arithmetic is float32, one rounding an operation."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from cuquant.core.arrays import FLOAT32, INT32, UINT8, UINT32, round_up
from cuquant.core.formats import E2M1, E4M3, FORMATS, Format, mx_carry
from cuquant.core.options import Recipe
from cuquant.reference import elements
from cuquant.reference.blocks import Blocks

ONE = np.float32(1)
FLOAT32_MAX = np.finfo(np.float32).max
E8M0_NAN = 255
NVFP4_BLOCK = 16
NVFP4_RANGE = E2M1.largest * E4M3.largest
SEARCH_OFFSETS = range(-2, 7)


class Scales(NamedTuple):
    stored: np.ndarray
    multiplier: np.ndarray | None  # on the way in; None to divide by the decoded scale


def decode(format: Format, stored: np.ndarray) -> np.ndarray:
    if format.family == "mx":
        return stored.view(ml_dtypes.float8_e8m0fnu).astype(FLOAT32)
    return stored.view(E4M3.dtype).astype(FLOAT32) if format.family == "nvfp4" else stored


def capped_quotient(dividend: float | np.floating, divisors: np.ndarray) -> np.ndarray:
    return np.minimum(np.float32(dividend) / divisors, FLOAT32_MAX)


def from_peaks(recipe: Recipe, peaks: np.ndarray) -> Scales:
    """Float and E8M0 scales. For nvfp4, the `tensor_scale`."""
    format = FORMATS[recipe.scheme.format]
    multiplier = None
    if format.family == "mx":
        top_exponent = ml_dtypes.finfo(format.element.dtype).maxexp - 1
        bits = peaks.view(UINT32) + np.uint32(mx_carry(format.element, recipe.scale_rule))
        exponents = np.clip((bits >> 23).astype(INT32) - top_exponent, 0, 254)
        stored = np.where(np.isfinite(peaks), exponents, E8M0_NAN).astype(UINT8)
        return Scales(stored, np.ldexp(ONE, 127 - exponents))
    if format.family == "int8":
        stored = peaks / np.float32(recipe.qmax)
        stored = np.where(stored == 0, ONE, stored)
    elif format.family == "nf4":
        stored, multiplier = peaks, capped_quotient(1, peaks)
    else:
        largest = NVFP4_RANGE if format.family == "nvfp4" else format.element.largest
        floored = np.maximum(peaks, np.float32(recipe.amax_epsilon))
        multiplier = np.where(floored == 0, ONE, capped_quotient(largest, floored))
        if recipe.scale_rule == "pow2":
            multiplier = np.asarray(multiplier.view(UINT32) & np.uint32(0xFF800000)).view(FLOAT32)
        stored = ONE / multiplier
    return Scales(np.where(np.isfinite(peaks), stored, elements.NAN), multiplier)


def nvfp4_codes(
    recipe: Recipe, values: np.ndarray, tensor_scale: np.ndarray, multiplier: np.ndarray
) -> np.ndarray:
    """nvfp4's E4M3 block scales, under a tensor scale that broadcasts against the values."""
    peaks = Blocks(recipe.scheme.block, values.shape).peaks(values)
    codes = elements.encode(E4M3, peaks * (multiplier * np.float32(1 / 6)))
    if recipe.scale_rule == "mse":
        codes = np.where(peaks == 0, codes, _least_error(values, codes, tensor_scale, multiplier))
    is_number = np.isfinite(peaks) & ~np.isnan(tensor_scale)
    return np.where(is_number, codes, np.uint8(elements.FP8_NAN))


def _least_error(
    values: np.ndarray, usual: np.ndarray, tensor_scale: np.ndarray, multiplier: np.ndarray
) -> np.ndarray:
    """The first scale code near the usual one with the least squared error.

    Errors are multiplied by the tensor's multiplier, so that their squares stay within float32.
    Each half of a block is summed in order, and the halves are then added.
    """
    padded = np.zeros((*values.shape[:-1], round_up(values.shape[-1], NVFP4_BLOCK)), FLOAT32)
    padded[..., : values.shape[-1]] = values
    best, least = np.maximum(usual, np.uint8(1)), np.full(usual.shape, np.inf, FLOAT32)
    for offset in SEARCH_OFFSETS:
        codes = np.clip(usual.astype(INT32) + offset, 1, 0x7E).astype(UINT8)
        scales = codes.view(E4M3.dtype).astype(FLOAT32).repeat(NVFP4_BLOCK, -1) * tensor_scale
        decoded = elements.nearest(E2M1, padded * capped_quotient(1, scales)) * scales
        squares = np.square((padded - decoded) * multiplier).reshape(*usual.shape, 2, 8)
        errors = np.add.accumulate(squares, axis=-1)[..., -1].sum(axis=-1)
        best, least = np.where(errors < least, codes, best), np.fmin(errors, least)
    return best
