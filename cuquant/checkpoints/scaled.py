"""Layouts that keep `NAME_scale` beside codes: compressed-tensors, ModelOpt, FP8 and int8."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from cuquant.checkpoints.safetensors_file import FP8_DTYPES
from cuquant.checkpoints.stored import Entry, Parts, Stored, present
from cuquant.core.arrays import FLOAT32, FLOAT64, INT8, UINT8, VALUE_DTYPES, Shape, ceil_div
from cuquant.core.formats import E4M3, E5M2, RUN_LENGTHS, Block
from cuquant.quantized.array import QuantizedArray

DEFAULT_TILE = (128, 128)
E8M0 = FP8_DTYPES["F8_E8M0"]
SUFFIXES = (
    *("_scale", "_scale_inv", "_scale_2", "_global_scale"),
    *("_zero_point", "_offset", "_g_idx", "_shape"),
)
BYTE_FORMATS: dict[Any, str] = {INT8: "int8", E4M3.dtype: "fp8_e4m3", E5M2.dtype: "fp8_e5m2"}
MX_FORMATS: dict[Any, str] = {E4M3.dtype: "mxfp8", E5M2.dtype: "mxfp8_e5m2"}


def find(key: str, stored: Parts, tile: Any) -> Entry | None:
    """The weight whose codes are `key`. `tile` is the model's block size for FP8."""
    is_packed = key.endswith("weight_packed")
    name = key.removesuffix("_packed") if is_packed else key
    has_scale = name + "_scale" in stored or name + "_scale_inv" in stored
    if not is_packed and (not has_scale or stored[key].dtype in (*VALUE_DTYPES, FLOAT64)):
        return None
    keys = {suffix: name + suffix for suffix in SUFFIXES}
    keys["pre_quant_scale"] = name.removesuffix("weight") + "pre_quant_scale"
    extras = {role: stored[other] for role, other in keys.items() if other in stored}
    read = partial(_read, stored[key], is_packed, extras, tile)
    return Entry(name, present(stored, key, *keys.values()), read, "scaled")


def _read(codes: Stored, is_packed: bool, extras: Parts, tile: Any) -> QuantizedArray:
    if any(extras[role].read().any() for role in ("_zero_point", "_offset") if role in extras):
        raise ValueError("it has zero points, and cuquant's formats are symmetric")
    if "_g_idx" in extras:
        raise ValueError("g_idx reorders its columns")
    if "pre_quant_scale" in extras:
        raise ValueError("pre_quant_scale rescales its columns")
    scales = list(present(extras, "_scale", "_scale_inv").values())
    if len(scales) != 1:
        raise ValueError("it has both scale and scale_inv" if scales else "its scale is missing")
    (scale,) = scales

    has_outer_scale = "_scale_2" in extras or "_global_scale" in extras
    if codes.dtype == UINT8 and scale.dtype in (E4M3.dtype, UINT8) and has_outer_scale:
        outer = _tensor_scale(extras)
        return QuantizedArray(codes.read(), scale.read(), "nvfp4", tensor_scale=outer)
    if codes.dtype == UINT8 and scale.dtype == E4M3.dtype:
        raise ValueError("it is NVFP4, and its global scale is missing")
    if not has_outer_scale:
        if is_packed and codes.dtype == UINT8 and scale.dtype in (UINT8, E8M0):
            return QuantizedArray(codes.read(), scale.read(), "mxfp4")
        if not is_packed and codes.dtype in MX_FORMATS and scale.dtype == UINT8:
            return QuantizedArray(codes.read(), scale.read(), MX_FORMATS[codes.dtype])
        if not is_packed and codes.dtype in BYTE_FORMATS and scale.dtype in (*VALUE_DTYPES, E8M0):
            block, values = _blocks(codes.shape, scale.read().astype(FLOAT32), tile)
            return QuantizedArray(codes.read(), values, BYTE_FORMATS[codes.dtype], block=block)
    raise ValueError(f"codes of {codes} under scales of {scale} are an unknown layout")


def _tensor_scale(extras: Parts) -> np.ndarray:
    """ModelOpt's second scale multiplies, and compressed-tensors' global scale divides."""
    multiplies = "_scale_2" in extras
    stored = extras["_scale_2" if multiplies else "_global_scale"]
    if prod(stored.shape) != 1:
        raise ValueError(f"its global scale is {stored}, not one number")
    value = stored.read().astype(FLOAT32).reshape(())
    if multiplies:
        return value
    if not value:
        raise ValueError("its global scale, which divides, is 0")
    return np.asarray(np.float32(1) / value)


def _blocks(shape: Shape, scales: np.ndarray, tile: Any) -> tuple[Block, np.ndarray]:
    """What shares a scale, told from the shapes, and the scales as a QuantizedArray has them."""
    if scales.size == 1:
        return "tensor", scales.reshape(())
    if len(shape) >= 2 and scales.size:
        *stack, rows, width = shape
        if scales.shape in (shape[:-1], (*stack, rows, 1)):
            return "row", scales.reshape(*stack, rows, 1)
        if scales.shape in ((*stack,), (*stack, 1, 1)):  # one for each expert
            return "row", scales.reshape(*stack, 1, 1).repeat(rows, axis=-2)
        tile_rows, tile_columns = tile
        if scales.shape == (*stack, ceil_div(rows, tile_rows), ceil_div(width, tile_columns)):
            return tile_columns if tile_rows == 1 else (tile_rows, tile_columns), scales
        if scales.shape[:-1] == shape[:-1] and width / scales.shape[-1] in RUN_LENGTHS:
            return width // scales.shape[-1], scales
    raise ValueError(f"scales of {list(scales.shape)} fit no known blocks of {list(shape)}")
