"""Plans quantize, dequantize, fake_quantize, embedding and swizzle_scales."""

from math import gcd, prod
from typing import Any

from cuquant.core.arrays import Spec, ceil_div
from cuquant.core.checks import axis_index
from cuquant.core.formats import FORMATS, Format, Parts
from cuquant.core.options import Decoding, Lookup, Recipe
from cuquant.cuda.elementwise import copy, drivers, sinks, slots
from cuquant.cuda.elementwise.fusion import Target, emit
from cuquant.cuda.runtime.params import Buffer, Struct, divider, instance, struct
from cuquant.cuda.runtime.plan import Plan, kernel

SWIZZLE_THREADS = 256
GATHER_THREADS, GATHER_WORDS = 128, 8
BYTE_ENCODINGS = {"float8_e8m0fnu": "E8M0Scale", "float8_e4m3fn": "E4M3Scale"}


def pass_through(plan: Plan, options: None, x: Buffer, target: Target) -> None:
    emit(plan, drivers.load(x), target)


def fake_quantize(plan: Plan, recipe: Recipe, x: Buffer, *buffers: Any) -> None:
    scale, seed, groups, multiplier, history, y = buffers
    target = sinks.Quantization(
        recipe, x.spec, scale, seed, groups, multiplier, history, round_trip=y
    )
    emit(plan, drivers.load(x), target)


def k_quant_headers(plan: Plan, format: Format, scales: Buffer) -> Buffer:
    """Kernels load them by the word, and q5_0's two words at once."""
    return copy.aligned(plan, scales, gcd(format.scaling.per_block, 8))


def _decoder(
    plan: Plan, decoding: Decoding, parts: Parts, groups: slots.Groups | None = None
) -> Struct:
    """The `Decode` source of an array's parts."""
    (scheme, shape, dtype), (data, scales, tensor_scale, _, zero_points) = decoding, parts
    format, moved, block = FORMATS[scheme.format], scheme.moved(shape), scheme.block
    if format.is_k_quant:
        headers = k_quant_headers(plan, format, scales)
        return struct("DecodeKQuant", dtype, format.element.name, codes=data, headers=headers)
    byte_type = format.scaling.byte_type
    encoding = BYTE_ENCODINGS[byte_type] if byte_type else instance("FloatScale", scales.dtype)
    inner = _stored(plan, encoding, scales, slots.of_block(block, moved, groups))
    if zero_points is not None:
        inner = struct("StoredScalesAndZeros", encoding, scales=inner, zero_points=zero_points)
    outer = struct("Nothing")
    if tensor_scale is not None:
        each = slots.of_block("row" if scheme.row_scaled else "tensor", moved, groups)
        outer = _stored(plan, "Float32Scale", tensor_scale, each)
    codes = sinks.code_array(format.element, data, moved[-1])
    return struct(
        "Decode", dtype, format.element.name, inner, outer, codes=codes, inner=inner, outer=outer
    )


def dequantize(plan: Plan, decoding: Decoding, *buffers: Any) -> None:
    parts, y = Parts(*buffers[:-1]), buffers[-1]
    if not y.size:
        return
    scheme, shape, dtype = decoding
    moved = scheme.moved(shape)
    groups = None if parts.groups is None else slots.find_groups(plan, parts.groups, moved[0])
    decoder = _decoder(plan, decoding, parts, groups)
    axis = axis_index(scheme.axis, len(shape))
    along_rows = moved[-1] == 1 or prod(shape[axis + 1 :]) == 1
    flat = scheme.joins_rows(moved[-1]) and groups is None
    rows, width = (1, y.size) if flat else (y.size // moved[-1], moved[-1])
    anywhere = along_rows and drivers.is_long_and_ragged(rows, width)
    if anywhere:
        decoder = struct("DecodeAnywhere", decoder, decoder=decoder)
    source = drivers.Source(decoder, Spec(moved, dtype), drivers.vector_words(dtype), flat=flat)
    if groups is not None:
        source = drivers.padded(source, groups.end)

    if anywhere:
        drivers.across_rows(plan, source, drivers.store(y), flat=flat)
    elif along_rows:
        drivers.stream(plan, source, drivers.store(y))
    else:
        drivers.transpose(plan, source, drivers.store(y), (axis, len(shape) - 1))


def embedding(plan: Plan, lookup: Lookup, indices: Buffer, *buffers: Any) -> None:
    parts, y = Parts(*buffers[:-1]), buffers[-1]
    if not y.size:
        return
    scheme, (rows, width), dtype = lookup
    words = drivers.vector_words(dtype)
    if scheme is None:
        plain = drivers.load(parts.data)
        table, words = plain.struct, max(plain.words, words)
    else:
        table = _decoder(plan, Decoding(scheme, (rows, width), dtype), parts)
    on_device = plan.on_device(indices)
    gather = struct(
        "GatherRows",
        dtype,
        table,
        indices.dtype,
        table=table,
        indices=on_device,
        rows=rows,
        width=width,
    )
    # Each load waits for its index, and many small CTAs hide that better than long threads do.
    source = drivers.Source(gather, y.spec, max(words, GATHER_WORDS), header="drivers/gather.cuh")
    drivers.stream(plan, source, drivers.store(y), threads=GATHER_THREADS)


def _stored(plan: Plan, encoding: str, scales: Buffer, each: Struct) -> Struct:
    return struct("StoredScales", encoding, each, scales=plan.on_device(scales), slots=each)


def swizzle_scales(plan: Plan, options: None, scales: Buffer, tiled: Buffer) -> None:
    rows, columns = scales.shape
    units = tiled.size // 16
    plan.launch(
        kernel("quantize/swizzle.cu", "swizzle_scales"),
        ceil_div(units, SWIZZLE_THREADS),
        SWIZZLE_THREADS,
        *(scales, rows, columns, divider(ceil_div(columns, 4)), tiled, units),
    )
