"""Tensor maps as the twin of async_copy.cuh reads them. The real encoder needs a driver."""

import struct
from unittest import mock

from cuquant.cuda.runtime import tensor_maps


def _encode(boxes, address):
    assert address % 16 == 0 and boxes.columns * boxes.item_bytes % 16 == 0, "a misaligned tensor"
    assert boxes.box_columns * boxes.item_bytes in (16, 32, 64, 128) and boxes.box_rows <= 256
    return struct.pack("8q", address, *boxes)


def simulated_tensor_maps():
    return mock.patch.object(tensor_maps, "encode", _encode)
