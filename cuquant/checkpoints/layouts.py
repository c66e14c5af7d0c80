"""Recognizes other libraries' quantized weights by the names and types of their parts."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from cuquant.checkpoints import bitsandbytes, scaled
from cuquant.checkpoints.stored import Entry, Parts, Stored, present, refusal
from cuquant.core.arrays import FLOAT64, UINT8, VALUE_DTYPES
from cuquant.quantized.array import QuantizedArray

GPT_OSS = "gpt-oss"
GPT_OSS_BLOCK_BYTES = 16

# Schemes that cuquant has no format for: the part that gives one away, the others, and the reason.
UNDECODABLE = {
    "qweight": (("qzeros", "scales", "g_idx"), "it is GPTQ or AWQ, with zero points"),
    "W_q": (("scale", "zero"), "it is HQQ, with zero points"),
    "SCB": (("weight", "weight_format"), "it is bitsandbytes' LLM.int8, an unknown layout"),
    "bitmask": (("compressed", "shape", "row_offsets", "weight_scale"), "it is sparse"),
}
# Codes beside one of these must not pass as values.
UNKNOWN_SCALES = ("scale", "scales", "biases", "scale_weight", "weight_scales", "weight.absmax")


def entries(stored: Parts, config: Mapping[str, Any]) -> Iterator[Entry]:
    """Every stored tensor, in exactly one entry."""
    left = dict(stored)
    find_scaled = partial(scaled.find, tile=_tile(config))
    for find in (bitsandbytes.find, _gpt_oss, _undecodable, find_scaled, _unknown):
        for key in stored:
            if key in left and (entry := find(key, left)):
                for part in entry.parts:
                    del left[part]
                yield entry
    for key, tensor in left.items():
        yield Entry(key, {key: tensor}, tensor.read)


def _tile(config: Mapping[str, Any]) -> tuple[int, int]:
    match config:
        case {"quantization_config": {"weight_block_size": [int(rows), int(columns)]}}:
            if min(rows, columns) > 0:
                return rows, columns
    return scaled.DEFAULT_TILE


def _gpt_oss(key: str, stored: Parts) -> Entry | None:
    blocks = stored[key]
    if not key.endswith(("_blocks", ".blocks")) or blocks.dtype != UINT8:
        return None
    scales_key = key.removesuffix("blocks") + "scales"
    if scales_key not in stored and blocks.shape[-1:] != (GPT_OSS_BLOCK_BYTES,):
        return None
    read = partial(_read_gpt_oss, blocks, stored.get(scales_key))
    return Entry(key[: -len("_blocks")], present(stored, key, scales_key), read, GPT_OSS)


def _read_gpt_oss(blocks: Stored, scales: Stored | None) -> QuantizedArray:
    if scales is None:
        raise ValueError("its scales are missing")
    if scales.dtype not in (UINT8, scaled.E8M0):
        raise ValueError(f"its scales are {scales}, not E8M0 bytes")
    return QuantizedArray(blocks.read(), scales.read(), "mxfp4")


def _undecodable(key: str, stored: Parts) -> Entry | None:
    leaf = key.rpartition(".")[2]
    if leaf not in UNDECODABLE:
        return None
    module, (others, reason) = key.removesuffix(leaf), UNDECODABLE[leaf]
    parts = present(stored, key, *[module + other for other in others])
    return Entry(module + "weight", parts, refusal(reason), "unknown") if len(parts) > 1 else None


def _unknown(key: str, stored: Parts) -> Entry | None:
    if not key.endswith("weight") or stored[key].dtype in (*VALUE_DTYPES, FLOAT64):
        return None
    scales = present(stored, *[key.removesuffix("weight") + leaf for leaf in UNKNOWN_SCALES])
    if not scales:
        return None
    reason = f"codes of {stored[key]} beside {' and '.join(scales)} are an unknown layout"
    return Entry(key, {key: stored[key], **scales}, refusal(reason), "unknown")
