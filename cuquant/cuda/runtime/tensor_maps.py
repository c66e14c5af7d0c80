"""Descriptions of tensors for sm_90's copy engine (TMA), which kernels take as parameters."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

from cuquant.cuda.runtime.params import Buffer, Derived

MAP_BYTES = 128
MAP_ALIGNMENT = 64


class Boxes(NamedTuple):
    """A dense tensor, cut into boxes whose rows are 16 to 128 bytes, and swizzled to match."""

    item_bytes: int
    layers: int
    rows: int
    columns: int
    box_rows: int
    box_columns: int
    interleaves_halves: bool = False  # a box takes rows from the first half and the second in turn


def tensor_map(buffer: Buffer, boxes: Boxes | None) -> Derived:
    """A `TensorMap`. With no boxes, or no values, it is blank and must not be copied from."""

    def make(address: int) -> bytes:
        return encode(boxes, address) if boxes and buffer.size else b""

    return Derived(buffer, make, MAP_BYTES, MAP_ALIGNMENT)


@lru_cache(maxsize=4096)  # encoding costs as much as a launch
def encode(boxes: Boxes, address: int) -> bytes:
    from cuquant.cuda.runtime.launcher import cupy, driver

    if not int(driver.cuCtxGetCurrent()[1]):  # a new thread has no context until it asks for one
        cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())
    pitch = boxes.columns * boxes.item_bytes
    box_bytes = boxes.box_columns * boxes.item_bytes
    swizzle = "NONE" if box_bytes == 16 else f"{box_bytes}B"
    # From the fastest axis. The first has no stride.
    lengths, strides = [boxes.columns, boxes.rows, boxes.layers], [pitch, boxes.rows * pitch]
    box = [boxes.box_columns, boxes.box_rows, 1]
    if boxes.interleaves_halves:
        lengths[1:2], box[1:2] = (2, boxes.rows // 2), (2, boxes.box_rows // 2)
        strides.insert(0, boxes.rows // 2 * pitch)
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.item_bytes}"),
        len(lengths),
        address,
        [driver.cuuint64_t(length) for length in lengths],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(length) for length in box],
        [driver.cuuint32_t(1)] * len(lengths),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"cuquant: {status.name} describing {boxes}")
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
