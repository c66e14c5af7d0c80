"""The bytes of q4_k, q5_k and q6_k, GGUF's "K-quants", as docs/formats.md lays them out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuquant.core.arrays import FLOAT16, FLOAT32, INT8, UINT8, UINT32, UINT64, ceil_div
from cuquant.core.formats import K_BLOCK, K_HEADER_BYTES, Q6_K, Element

_RUN = 32  # codes whose low nibbles fill 16 bytes
_LOW_BYTES = K_BLOCK // 2
_Q6_ZERO = 32


def _split(rows: np.ndarray, length: int) -> np.ndarray:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // length, length)


def _joined(pieces: np.ndarray) -> np.ndarray:
    return pieces.reshape(*pieces.shape[:-2], pieces.shape[-2] * pieces.shape[-1])


def _of_each_byte(bits: int) -> np.uint32:
    return np.uint32(0x01010101 * (2**bits - 1))


def pack(element: Element, codes: np.ndarray) -> np.ndarray:
    """`data`, from an unsigned code for each value. Whole words are moved, for speed."""
    # Word t of each half of a run: the bytes are its values 2t, 2t + 8, 2t + 1 and 2t + 9.
    eights = np.ascontiguousarray(codes).reshape(-1, 2, 2, 8).view(UINT64)
    first, second = (
        np.stack([eights[:, half, i].copy().view(UINT8) for i in (0, 1)], -1).ravel().view(UINT32)
        for half in (0, 1)
    )

    def merged(shift: int, bits: int) -> np.ndarray:
        mask = _of_each_byte(bits)
        return first >> shift & mask | (second >> shift & mask) << bits

    planes = [merged(0, 4).reshape(-1, _LOW_BYTES // 4)]
    if bits := element.bits - 4:
        words = merged(4, bits).reshape(-1, 4 // bits)
        high = sum(word << 2 * bits * t for t, word in enumerate(words.T))
        planes.append(np.reshape(high, (-1, 8 * bits)))
    row_bytes = codes.shape[-1] * element.bits // 8
    return np.concatenate(planes, -1).view(UINT8).reshape(*codes.shape[:-1], row_bytes)


def elements(element: Element, data: np.ndarray) -> np.ndarray:
    """The integer that each value's scale multiplies."""
    blocks = np.ascontiguousarray(data).reshape(-1, K_BLOCK * element.bits // 8).view(UINT32)
    low, high = (plane.ravel() for plane in np.split(blocks, [_LOW_BYTES // 4], axis=1))
    if bits := element.bits - 4:
        high = np.stack([high >> 2 * bits * t for t in range(4 // bits)], -1).ravel()
    eights = []
    for half in (0, 1):
        words = low >> 4 * half & _of_each_byte(4)
        if bits:
            words |= (high >> bits * half & _of_each_byte(bits)) << 4
        eights += [words.view(UINT8)[i::2].copy().view(UINT64) for i in (0, 1)]
    codes = np.stack(eights, -1).view(INT8) - np.int8(_Q6_ZERO if element is Q6_K else 0)
    return codes.reshape(*data.shape[:-1], data.shape[-1] * 8 // element.bits)


def values(
    element: Element, data: np.ndarray, scales: np.ndarray, rows: Sequence[Any], columns: slice
) -> np.ndarray:
    """Some columns of the rows that `rows` indexes, in float32."""
    first, end = columns.start // K_BLOCK, ceil_div(columns.stop, K_BLOCK)
    data, scales = (
        part[(*rows, slice(first * size, end * size))]
        for part, size in ((data, K_BLOCK * element.bits // 8), (scales, K_HEADER_BYTES))
    )
    start = columns.start - first * K_BLOCK
    return _decode(element, data, scales)[..., start : start + columns.stop - columns.start]


def _decode(element: Element, data: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Only the subtraction of the minimum can round."""
    headers = _split(np.ascontiguousarray(scales), K_HEADER_BYTES)
    outer, inner = headers[..., :4].view(FLOAT16).astype(FLOAT32), headers[..., 4:]
    integers = elements(element, data).astype(FLOAT32)
    with np.errstate(invalid="ignore"):  # an infinite scale times 0
        if element is Q6_K:
            groups = _split(integers, _RUN // 2)
            groups *= _joined(outer[..., :1] * inner.view(INT8))[..., None]
        else:
            groups = _split(integers, _RUN)
            groups *= _joined(outer[..., :1] * inner[..., 0::2])[..., None]
            groups -= _joined(outer[..., 1:] * inner[..., 1::2])[..., None]
    return _joined(groups)
