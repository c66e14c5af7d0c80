"""The bytes of GGUF's K-quants and of its Q5_0, as docs/formats.md lays them out.

Codes are handled as flat arrays of whole words, for speed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuquant.core.arrays import FLOAT16, FLOAT32, INT8, UINT8, UINT32, UINT64, ceil_div
from cuquant.core.formats import K_BLOCK, Q5_0, Q6_K, Element, Format

_RUN = 32  # codes whose low nibbles fill 16 bytes
_LOW_WORDS = K_BLOCK // 8


def _of_each_byte(bits: int) -> np.uint32:
    return np.uint32(0x01010101 * (2**bits - 1))


def planes(codes: np.ndarray, high_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """The words of the low nibbles of unsigned codes, and those of their high bits."""
    # Word t of each half of a run: the bytes are its values 2t, 2t + 8, 2t + 1 and 2t + 9.
    eights = np.ascontiguousarray(codes).reshape(-1, 2, 2, 8).view(UINT64)
    first, second = (
        np.stack([eights[:, half, i].copy().view(UINT8) for i in (0, 1)], -1).ravel().view(UINT32)
        for half in (0, 1)
    )

    def merged(shift: int, bits: int) -> np.ndarray:
        mask = _of_each_byte(bits)
        return first >> shift & mask | (second >> shift & mask) << bits

    if not high_bits:
        return merged(0, 4), np.empty(0, UINT32)
    words = merged(4, high_bits).reshape(-1, 4 // high_bits).T
    return merged(0, 4), np.asarray(sum(word << 2 * high_bits * t for t, word in enumerate(words)))


def _codes(low: np.ndarray, high: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `planes`."""
    if bits:
        high = np.stack([high >> 2 * bits * t for t in range(4 // bits)], -1).ravel()
    eights = []
    for half in (0, 1):
        words = low >> 4 * half & _of_each_byte(4)
        if bits:
            words |= (high >> bits * half & _of_each_byte(bits)) << 4
        eights += [words.view(UINT8)[i::2].copy().view(UINT64) for i in (0, 1)]
    return np.stack(eights, -1).view(INT8)


def pack(element: Element, codes: np.ndarray) -> np.ndarray:
    """A K-quant's `data`, from `codes` of ``[blocks, 256]``."""
    blocks, high_bits = len(codes), element.bits - 4
    low, high = planes(codes, high_bits)
    both = low.reshape(blocks, _LOW_WORDS), high.reshape(blocks, 8 * high_bits)
    return np.concatenate(both, -1).view(UINT8)


def elements(element: Element, data: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The integer that each value's scale multiplies."""
    words = np.ascontiguousarray(data).ravel().view(UINT32)
    if element is Q5_0:
        codes = _codes(words, np.ascontiguousarray(scales).ravel().view(UINT32)[1::2], 1)
    else:
        low, high = np.split(words.reshape(-1, 8 * element.bits), [_LOW_WORDS], axis=1)
        codes = _codes(low.ravel(), high.ravel(), element.bits - 4)
    codes -= np.int8({Q5_0: 16, Q6_K: 32}.get(element, 0))
    return codes.reshape(*data.shape[:-1], data.shape[-1] * 8 // element.bits)


def values(
    format: Format, data: np.ndarray, scales: np.ndarray, rows: Sequence[Any], columns: slice
) -> np.ndarray:
    """Some columns of the rows that `rows` indexes, in float32."""
    block = _RUN if format.element is Q5_0 else K_BLOCK
    first, end = columns.start // block, ceil_div(columns.stop, block)
    sizes = block * format.element.bits // 8, format.scaling.per_block
    data, scales = (
        part[(*rows, slice(first * size, end * size))]
        for part, size in zip((data, scales), sizes, strict=True)
    )
    start = columns.start - first * block
    return _decode(format, data, scales)[..., start : start + columns.stop - columns.start]


def _decode(format: Format, data: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Only the subtraction of the minimum can round."""
    headers = np.ascontiguousarray(scales).reshape(-1, format.scaling.per_block)
    outer, inner = headers[:, :4].view(FLOAT16).astype(FLOAT32), headers[:, 4:]
    result = elements(format.element, data, scales).astype(FLOAT32)
    groups = result.reshape(-1, _RUN // 2 if format.element is Q6_K else _RUN)
    with np.errstate(invalid="ignore"):  # an infinite scale times 0
        if format.element is Q5_0:
            groups *= outer[:, :1]
        elif format.element is Q6_K:
            groups *= (outer[:, :1] * inner.view(INT8)).reshape(-1, 1)
        else:
            groups *= (outer[:, :1] * inner[:, 0::2]).reshape(-1, 1)
            groups -= (outer[:, 1:] * inner[:, 1::2]).reshape(-1, 1)
    return result
