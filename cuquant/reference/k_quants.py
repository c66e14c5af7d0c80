"""The bytes of q4_k, q5_k and q6_k, GGUF's "K-quants", as docs/formats.md lays them out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuquant.core.arrays import FLOAT16, FLOAT32, INT8, UINT8, ceil_div
from cuquant.core.formats import K_BLOCK, K_HEADER_BYTES, Q6_K, Element

_RUN = 32  # codes whose low nibbles fill 16 bytes
_LOW_BYTES = K_BLOCK // 2
_Q6_ZERO = 32

# The index within its run of the code that is field f of byte b, as [f, b]. A run's fields are
# counted through its words: see `_to_plane`. This is the order of a tensor core's A operand.
_FIELD, _BYTE = np.ogrid[:8, :4]
_ORDER = 16 * (_FIELD % 2) + 8 * (_BYTE % 2) + 2 * (_FIELD // 2) + _BYTE // 2


def _split(rows: np.ndarray, length: int) -> np.ndarray:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // length, length)


def _joined(pieces: np.ndarray) -> np.ndarray:
    return pieces.reshape(*pieces.shape[:-2], pieces.shape[-2] * pieces.shape[-1])


def _shifts(bits: int) -> np.ndarray:
    return np.arange(0, 8, bits, dtype=UINT8)[:, None]


def _to_plane(fields: np.ndarray, bits: int) -> np.ndarray:
    """Each four values of `bits` go to the next free field of a word's four bytes."""
    words = fields.reshape(*fields.shape[:-1], 8 * bits, 8 // bits, 4)
    return _joined(np.bitwise_or.reduce(words << _shifts(bits), axis=-2))


def _from_plane(plane: np.ndarray, bits: int) -> np.ndarray:
    return _joined(_joined(_split(plane, 4)[..., None, :] >> _shifts(bits) & 2**bits - 1))


def pack(element: Element, codes: np.ndarray) -> np.ndarray:
    """`data`, from an unsigned code for each value."""
    fields = _joined(_split(_split(codes, K_BLOCK), _RUN)[..., _ORDER.ravel()])
    planes = [_to_plane(fields & 0xF, 4)]
    if element.bits > 4:
        planes.append(_to_plane(fields >> 4, element.bits - 4))
    return _joined(np.concatenate(planes, axis=-1))


def elements(element: Element, data: np.ndarray) -> np.ndarray:
    """The integer that each value's scale multiplies."""
    blocks = _split(data, K_BLOCK * element.bits // 8)
    fields = _from_plane(blocks[..., :_LOW_BYTES], 4)
    if element.bits > 4:
        fields |= _from_plane(blocks[..., _LOW_BYTES:], element.bits - 4) << 4
    codes = _joined(_joined(_split(fields, _RUN)[..., np.argsort(_ORDER, axis=None)]))
    return codes.view(INT8) - np.int8(_Q6_ZERO if element is Q6_K else 0)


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
