"""The GGUF types that are exactly one of cuquant's formats.

Each decoder takes blocks as ``[..., bytes]``, and gives a code for each value, and the format's
`scales`, in order. Within a block, GGUF spreads neighbouring values over neighbouring bytes.
"""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np

from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType
from cuquant.core.formats import FORMATS, K_BLOCK
from cuquant.quantized.array import QuantizedArray
from cuquant.reference import elements, k_quants

_SLAB_BYTES = 2**18  # small enough that the temporaries of decoding stay in the cache

CodesAndScales = tuple[np.ndarray, np.ndarray]


class Type(NamedTuple):
    decode: Callable[[np.ndarray], CodesAndScales]
    format: str
    group_size: int = 32
    dtype: DType = FLOAT32  # which the gguf package decodes to


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes gives their lowest `bits`, then their next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = data.reshape(*data.shape[:-1], data.shape[-1] // run, 1, run)
    return (runs >> shifts & (2**bits - 1)).reshape(*data.shape[:-1], data.shape[-1] * len(shifts))


def _half(data: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(data).view(FLOAT16)


def _centered(codes: np.ndarray, middle: int) -> np.ndarray:
    return codes.view(INT8) - np.int8(middle)


def _iq4(data: np.ndarray) -> np.ndarray:
    return np.array(gguf.quants.IQ4_NL.kvalues, INT8)[_fields(data, 4, 16)]


def _mxfp4(blocks: np.ndarray) -> CodesAndScales:
    return _fields(blocks[..., 1:], 4, 16), blocks[..., :1]


def _q4_0(blocks: np.ndarray) -> CodesAndScales:
    return _fields(blocks[..., 2:], 4, 16), _half(blocks[..., :2])


def _q5_0(blocks: np.ndarray) -> CodesAndScales:
    codes = _fields(blocks[..., 6:], 4, 16) | _fields(blocks[..., 2:6], 1, 1) << 4
    return _centered(codes, 16), _half(blocks[..., :2]).astype(FLOAT32)


def _q8_0(blocks: np.ndarray) -> CodesAndScales:
    return blocks[..., 2:].view(INT8), _half(blocks[..., :2]).astype(FLOAT32)


def _iq4_nl(blocks: np.ndarray) -> CodesAndScales:
    return _iq4(blocks[..., 2:]), _half(blocks[..., :2]).astype(FLOAT32)


def _q3_k(blocks: np.ndarray) -> CodesAndScales:
    """The codes' high bits and low pairs, the 6-bit scales' low nibbles and high pairs, and d."""
    high, low, scales_low, scales_high, d = np.split(blocks, [32, 96, 104, 108], axis=-1)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    scales = _fields(scales_low, 4, 8) | _fields(scales_high, 2, 4) << 4
    return _centered(codes, 4), _half(d).astype(FLOAT32) * _centered(scales, 32)


def _iq4_xs(blocks: np.ndarray) -> CodesAndScales:
    d, scales_high, scales_low, data = np.split(blocks, [2, 4, 8], axis=-1)
    scales = _fields(scales_low, 4, 1) | _fields(scales_high, 2, 1) << 4
    return _iq4(data), _half(d).astype(FLOAT32) * _centered(scales, 32)


def _header_with_minimums(head: np.ndarray) -> np.ndarray:
    """d and dmin, then eight 6-bit scales and minimums, each of which gets a byte of its own.

    The first four of each kind have a byte whose top two bits belong to the last four.
    """
    outer, first_scales, first_minimums, low = np.split(head, 4, axis=-1)
    scales = np.concatenate([first_scales & 63, low & 15 | first_scales >> 6 << 4], axis=-1)
    minimums = np.concatenate([first_minimums & 63, low >> 4 | first_minimums >> 6 << 4], axis=-1)
    in_turn = np.stack([scales, minimums], axis=-1).reshape(head.shape)
    return np.concatenate([outer, in_turn], axis=-1)


def _q4_k(blocks: np.ndarray) -> CodesAndScales:
    return _fields(blocks[..., 16:], 4, 32), _header_with_minimums(blocks[..., :16])


def _q5_k(blocks: np.ndarray) -> CodesAndScales:
    head, high, low = np.split(blocks, [16, 48], axis=-1)
    return _fields(low, 4, 32) | _fields(high, 1, 32) << 4, _header_with_minimums(head)


def _q6_k(blocks: np.ndarray) -> CodesAndScales:
    low, high, scales, d = np.split(blocks, [128, 192, 208], axis=-1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return codes, np.concatenate([d, np.zeros_like(d), scales], axis=-1)


TYPES = {
    "MXFP4": Type(_mxfp4, "mxfp4", dtype=BFLOAT16),
    "Q4_0": Type(_q4_0, "int4"),
    "Q5_0": Type(_q5_0, "int8"),
    "Q8_0": Type(_q8_0, "int8"),
    "Q3_K": Type(_q3_k, "int8", 16),
    "IQ4_NL": Type(_iq4_nl, "int8"),
    "IQ4_XS": Type(_iq4_xs, "int8"),
    "Q4_K": Type(_q4_k, "q4_k", K_BLOCK),
    "Q5_K": Type(_q5_k, "q5_k", K_BLOCK),
    "Q6_K": Type(_q6_k, "q6_k", K_BLOCK),
}


def as_quantized(data: np.ndarray, kind: gguf.GGMLQuantizationType) -> QuantizedArray:
    """`data` has the bytes of each row."""
    _, format, group_size, dtype = TYPES[kind.name]
    (*leading, row_bytes), block_bytes = data.shape, gguf.GGML_QUANT_SIZES[kind][1]
    blocks = data.reshape(-1, block_bytes)
    slabs = np.array_split(blocks, blocks.size // _SLAB_BYTES + 1)
    decoded = zip(*(_packed(TYPES[kind.name], slab) for slab in slabs), strict=True)
    codes, scales = (
        part.reshape(*leading, row_bytes // block_bytes * part.shape[-1])
        for part in map(np.concatenate, decoded)
    )
    return QuantizedArray(codes, scales, format, dtype=dtype, block=group_size)


def as_q5_0(q: QuantizedArray) -> QuantizedArray:
    """A Q5_0 tensor in 6 bits a weight, from the 9 of the int8 that `as_quantized` gives."""
    low, high = k_quants.planes((q.data + np.int8(16)).view(UINT8), high_bits=1)
    scales = q.scales.astype(FLOAT16).view(np.uint16).ravel().astype(high.dtype)
    *leading, width = q.shape
    data = low.view(UINT8).reshape(*leading, width // 2)
    headers = np.stack([scales, high], -1).view(UINT8).reshape(*leading, width // 4)
    return QuantizedArray(data, headers, "q5_0", dtype=q.dtype)


def _packed(type: Type, blocks: np.ndarray) -> CodesAndScales:
    (codes, scales), format = type.decode(blocks), FORMATS[type.format]
    if format.is_k_quant:
        return k_quants.pack(format.element, codes), scales
    return elements.pack(format.element, codes), scales
