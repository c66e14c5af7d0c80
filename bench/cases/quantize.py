"""quantize, dequantize, fake_quantize and prune."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np

import cuquant as cq
from bench.harness import Case, assert_close, ends, normal, values_of
from bench.peers import quantize as peers
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape
from cuquant.core.formats import TARGET_FORMATS

SHAPE = (16384, 8192)
EMBEDDINGS = (128256, 4096)
EMBEDDING_BYTES_PER_US = 0.9 * 3.0e6  # the target: 90% of an H100's copy speed

# A format, its options, and the target in microseconds.
QUANTIZERS: list[tuple[str, dict[str, Any], float | None]] = [
    ("mxfp4", {}, 122),
    ("mxfp4", {"scale_rule": "floor"}, 122),
    ("mxfp8", {}, 141),
    ("mxfp8", {"scale_rule": "floor"}, 141),
    ("nvfp4", {}, 220),
    ("nvfp4", {"scale": 0.003}, 130),
    ("nf4", {}, 130),
    ("int4", {}, 125),  # 90% of a copy's speed
    ("int4", {"symmetric": False}, 125),
    *(
        (name, options, 143 if options else 235)
        for name in ("fp8_e4m3", "int8")
        for options in ({}, {"block": "row"}, {"block": 128}, {"block": (128, 128)})
    ),
    ("mxfp8", {"axis": 0}, 160),
    ("mxfp4", {"axis": 0}, None),
    ("int8", {"block": "row", "axis": 0}, None),
    ("int4", {"block": "row"}, None),
    ("int4", {"block": "row", "symmetric": False}, None),
    ("mxfp8_e5m2", {}, None),
    ("fp8_e5m2", {"scale": 0.001}, None),
    ("nvfp4", {"block": (16, 16)}, None),
    ("nvfp4", {"row_scaled": True}, None),
    ("nvfp4", {"scale_rule": "mse"}, None),
    ("mxfp4", {"rounding": "stochastic", "seed": 1}, None),
]
# Widths that are no multiple of 8.
RAGGED: list[tuple[str, dict[str, Any], int, DType]] = [
    ("mxfp4", {}, 1001, BFLOAT16),
    ("mxfp4", {}, 4099, BFLOAT16),
    ("mxfp4", {}, 50257, FLOAT32),
    ("mxfp8", {}, 1027, BFLOAT16),
    ("nvfp4", {}, 2050, BFLOAT16),
    ("nf4", {}, 12291, FLOAT16),
    ("int4", {}, 3001, BFLOAT16),
    ("fp8_e4m3", {}, 30522, BFLOAT16),
    ("fp8_e4m3", {"block": 128}, 5003, BFLOAT16),
    ("fp8_e4m3", {"block": "row"}, 1001, BFLOAT16),
    ("int8", {"block": "row"}, 4099, BFLOAT16),
    ("int8", {"block": "row"}, 30522, BFLOAT16),
]
DEQUANTIZE_TARGETS = {"mxfp4": 124, "nf4": 125, "int4": 125}


def sample(shape: Shape, dtype: DType) -> Array:
    """The peaks are in the first row, so the rows that are checked give every wide scale."""
    x = normal(shape, dtype)
    x[:1].set(np.full((1, shape[1]), 8, dtype))
    return x


def stored_bytes(quantizer: cq.Quantizer, shape: Shape, dtype: DType = BFLOAT16) -> int:
    return sum(part.nbytes for part in quantizer.recipe.scheme.parts(shape, None, dtype) if part)


def _reads(quantizer: cq.Quantizer) -> int:
    whole_columns = quantizer.block == "row" and quantizer.axis == 0
    one_scale = quantizer.block == "tensor" or quantizer.format == "nvfp4" or whole_columns
    if quantizer.block == "row" and not quantizer.symmetric:
        return 2
    return 2 if one_scale and quantizer.scale is None and not quantizer.row_scaled else 1


def _title(op: str, name: str, options: dict[str, Any], shape: Shape, dtype: DType) -> str:
    words = [op, name, *(f"{key}={value}" for key, value in options.items())]
    words += [str(dtype)] * (dtype != BFLOAT16) + [str(list(shape))] * (shape != SHAPE)
    return " ".join(words)


def _check_encoding(quantizer: cq.Quantizer, result: Any, x: Array) -> None:
    got, want = ends(values_of(result)), cq.fake_quantize(ends(x), quantizer)
    rows = len(got) // 2 if quantizer.seed is not None else len(got)  # draws follow the index
    assert_close(got[:rows], want[:rows], 0)


def encoding(
    op: Any,
    name: str,
    options: dict[str, Any],
    target: float | None = None,
    shape: Shape = SHAPE,
    dtype: DType = BFLOAT16,
) -> Case:
    quantizer, size = cq.Quantizer(name, **options), prod(shape) * dtype.itemsize
    written = stored_bytes(quantizer, shape, dtype) if op is cq.quantize else size
    return Case(
        _title(op.__name__, name, options, shape, dtype),
        lambda: (sample(shape, dtype),),
        partial(op, format=quantizer),
        partial(_check_encoding, quantizer),
        _reads(quantizer) * size + written,
        target=target,
        peers=peers.encoders(quantizer) if target and name != "int4" else {},
    )


def _check_decoding(y: Array, q: cq.QuantizedArray) -> None:
    for rows in (slice(None, 128), slice(-128, None)):
        assert_close(y[rows].get(), cq.dequantize(q[rows].get()), 0)


def decoding(
    name: str, options: dict[str, Any], dtype: DType = BFLOAT16, shape: Shape = SHAPE
) -> Case:
    quantizer = cq.Quantizer(name, **options)
    target = DEQUANTIZE_TARGETS.get(name) if (dtype, shape) == (BFLOAT16, SHAPE) else None
    return Case(
        _title("dequantize", name, options, shape, dtype),
        lambda: (cq.quantize(normal(shape, dtype), quantizer),),
        cq.dequantize,
        _check_decoding,
        stored_bytes(quantizer, shape, dtype) + prod(shape) * dtype.itemsize,
        target=target,
        peers=peers.DECODERS.get(name, {}) if target else {},
    )


def lookup(name: str, options: dict[str, Any], tokens: int) -> Case:
    """Llama 3's embedding table. Tokens are distinct, so that no row comes from L2."""
    (rows, width), is_plain = EMBEDDINGS, name == "bfloat16"
    quantizer = None if is_plain else cq.Quantizer(name, **options)
    size = tokens * width * BFLOAT16.itemsize
    nbytes = size + (stored_bytes(quantizer, (tokens, width)) if quantizer else size)

    def table() -> Any:
        return cq.quantize(normal(EMBEDDINGS), quantizer) if quantizer else normal(EMBEDDINGS)

    def check(y: Array, indices: Array, weight: Any) -> None:
        assert_close(ends(y), values_of(weight[ends(indices)].get()), 0)

    return Case(
        _title("embedding", name, options | {"tokens": tokens}, SHAPE, BFLOAT16),
        lambda: (cupy.asarray(np.random.default_rng().choice(rows, tokens, False)), table()),
        cq.embedding,
        check,
        nbytes,
        target=round(nbytes / EMBEDDING_BYTES_PER_US) if tokens > 4096 else None,
        peers=peers.EMBEDDERS if is_plain else {},
    )


def _sweeps() -> Iterator[Case]:
    for power in range(3, 20, 2):  # 64 KB to 4 GB
        yield encoding(cq.quantize, "mxfp4", {}, shape=(2**power, 4096))
    for width in (100, 2880, 8190, 8191):
        shape = (2**27 // width, width)
        yield encoding(cq.quantize, "mxfp4", {}, shape=shape)
        yield decoding("mxfp4", {}, shape=shape)
    for width in (100, 128, 384, 2880, 8191, 14336, 28672, 50257, 131072):
        yield encoding(cq.quantize, "fp8_e4m3", {"block": "row"}, shape=(2**27 // width, width))
    for name, options, width, dtype in RAGGED:
        shape = (2**27 // width | 1, width)  # odd rows leave the whole size ragged too
        yield encoding(cq.quantize, name, options, shape=shape, dtype=dtype)
        yield decoding(name, options, dtype, shape)
        if width == 4099:
            yield encoding(cq.fake_quantize, name, options, shape=shape, dtype=dtype)


def cases() -> Iterator[Case]:
    for name, options, target in QUANTIZERS:
        yield encoding(cq.quantize, name, options, target)
    for name in TARGET_FORMATS:
        yield decoding(name, {})
    yield decoding("int4", {"symmetric": False})
    yield decoding("fp8_e4m3", {"block": (128, 128)})
    yield decoding("mxfp8", {"axis": 0})
    for dtype in (FLOAT16, FLOAT32):
        for name in ("mxfp4", "nf4"):
            yield encoding(cq.quantize, name, {}, dtype=dtype)
        yield encoding(cq.quantize, "fp8_e4m3", {"block": "row"}, dtype=dtype)
        yield decoding("mxfp4", {}, dtype)
    for name in ("bfloat16", "mxfp4", "nvfp4", "nf4"):
        yield lookup(name, {}, 32768)
    yield lookup("int4", {"symmetric": False}, 32768)
    yield lookup("int8", {"block": "row"}, 32768)
    yield lookup("fp8_e4m3", {"block": (128, 128)}, 32768)
    for name in ("mxfp4", "nf4"):
        yield encoding(cq.fake_quantize, name, {})
    yield encoding(cq.fake_quantize, "int8", {"block": "row"})
    yield from (replace(case, name=f"sweep {case.name}") for case in _sweeps())
    yield Case(
        "prune",
        lambda: (normal(SHAPE), normal(SHAPE, FLOAT32) > 0),
        cq.prune,
        lambda y, x, mask: assert_close(ends(y), cq.prune(ends(x), ends(mask)), 0),
        5 * prod(SHAPE),
    )
