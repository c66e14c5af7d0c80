"""What `attention` and `append_kv` share: a cache as three operands, and the checks of shapes."""

from collections.abc import Sequence
from typing import Any

from cuquant.core.arrays import BFLOAT16, FLOAT16, INT8, INT32, INT64, UINT8, Array, Shape, Spec
from cuquant.core.checks import length_at_most
from cuquant.core.formats import FORMATS, Scheme
from cuquant.core.op import Operand
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.decoding import check_parts

HEAD_DIM_UNIT = 32
LARGEST_HEAD_DIM = 256
LONGEST = 2**30  # kernels count keys, and the heads of a sequence's queries, in 32 bits
CACHE_BLOCKS = {"int8": "row", "fp8_e4m3": "row", "int4": 32}

Q = Operand("q", (BFLOAT16, FLOAT16), strided=True)
POSITIONS = Operand("positions", (INT64, INT32), small=True, alignment=1, strided=True)


def cache_operands(name: str, mutated: bool) -> tuple[Operand, Operand, Operand]:
    """A plain cache or its codes, then its scales and its zero points."""
    codes = Operand(name, (*Q.dtypes, INT8, UINT8), mutated=mutated, strided=True)
    scales = Operand(f"{name}.scales", optional=True, mutated=mutated, alignment=1, strided=True)
    return codes, scales, scales._replace(name=f"{name}.zero_points", dtypes=(UINT8,))


def split_cache(function: str, name: str, cache: Any) -> tuple[Scheme | None, tuple[Array, ...]]:
    """The cache's scheme, which is None if it is plain, and the arrays for `cache_operands`."""
    if not isinstance(cache, QuantizedArray):
        return None, (cache, None, None)
    if CACHE_BLOCKS.get(cache.format) != cache.block or cache.axis != -1:
        raise ValueError(
            f"{function}: {name} must be a plain array, int8 or fp8_e4m3 with block='row', or int4 "
            f"with block=32, along the last axis; it is {cache.format} with "
            f"block={cache.block!r} along axis {cache.axis}"
        )
    return cache.scheme, (cache.data, cache.scales, cache.zero_points)


def check_query(q: Spec) -> None:
    if len(q.shape) != 4:
        raise ValueError(f"q must be [B, T, H, D], not {list(q.shape)}")
    _, tokens, heads, head_dim = q.shape
    if head_dim % HEAD_DIM_UNIT or not 0 < head_dim <= LARGEST_HEAD_DIM:
        raise ValueError(
            f"the head size D must be a multiple of {HEAD_DIM_UNIT} up to {LARGEST_HEAD_DIM}, "
            f"not {head_dim}"
        )
    length_at_most("T * H", tokens * heads, LONGEST)


def cache_shape(q: Spec, schemes: Sequence[Scheme | None], parts: Sequence[Any]) -> Shape:
    """[B, L, G, D], once the six `parts` of the keys and the values are seen to fit q."""
    shape = _shape("keys", q, schemes[0], *parts[:3])
    if (other := _shape("values", q, schemes[1], *parts[3:6])) != shape:
        raise ValueError(f"values must have the shape of keys, {list(shape)}, not {list(other)}")
    heads, kv_heads = q.shape[2], shape[2]
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"the {kv_heads} heads of keys must divide the {heads} heads of q")
    length_at_most("L", shape[1], LONGEST)
    return shape


def _shape(
    name: str, q: Spec, scheme: Scheme | None, data: Spec, scales: Spec, zero_points: Spec
) -> Shape:
    if scheme is None and data.dtype != q.dtype:
        raise TypeError(f"{name} must be {q.dtype} as q is, or a QuantizedArray, not {data.dtype}")
    per_item = 1 if scheme is None else 8 // FORMATS[scheme.format].element.bits
    shape = (*data.shape[:-1], *[width * per_item for width in data.shape[-1:]])
    if len(shape) != 4 or shape[0] != q.shape[0] or shape[3] != q.shape[3]:
        raise ValueError(
            f"{name} must be [B, L, G, D] with q's B = {q.shape[0]} and D = {q.shape[3]}, "
            f"not {list(shape)}"
        )
    if scheme is not None:
        check_parts(scheme, shape, data, scales, None, None, zero_points)
    return shape


def check_positions_shape(positions: Spec, q: Spec) -> None:
    if positions.shape != q.shape[:2]:
        raise ValueError(
            f"positions must be [B, T] = {list(q.shape[:2])}, not {list(positions.shape)}"
        )
