"""Plans what multiplies the values of a Hadamard transform: its signs and its scale."""

from functools import partial
from typing import NamedTuple

import numpy as np

from cuquant.core.arrays import FLOAT32, UINT8, ceil_div
from cuquant.cuda.elementwise.drivers import VECTOR, WARP_VALUES
from cuquant.cuda.runtime.params import Buffer, Derived, Struct, struct
from cuquant.cuda.runtime.plan import UPLOAD_BYTES, UPLOAD_THREADS, Plan, kernel

NO_SIGNS = struct("NoSigns")


class Factors(NamedTuple):
    signs: Struct
    transposed: bool  # the signs come after the transform
    scale: Struct  # a Scalar

    @property
    def struct(self) -> Struct:
        arguments = (self.signs, self.transposed, self.scale)
        return struct("Factors", *arguments, signs=self.signs, scale=self.scale)


def constant(value: float) -> Struct:
    return struct("Scalar", FLOAT32, pointer=None, value=value)


def plan_signs(plan: Plan, signs: Buffer | None, padded_length: int) -> Struct:
    """Up to a warp's worth need no launch. More are packed into scratch memory first."""
    if signs is None:
        return NO_SIGNS
    if padded_length > WARP_VALUES:
        return _packed(plan, signs, padded_length)
    if signs.on_host:
        return struct("InlineSigns", bits=Derived(signs, _repeated_bits, WARP_VALUES // 8, 8))
    return _listed(signs)


def _packed(plan: Plan, signs: Buffer, padded_length: int) -> Struct:
    packed = plan.scratch((ceil_div(padded_length, VECTOR),), UINT8)
    if signs.on_host:
        for start in range(0, packed.size, UPLOAD_BYTES):
            chunk = Derived(signs, partial(_bits_from, 8 * start), UPLOAD_BYTES, 1)
            count = min(UPLOAD_BYTES, packed.size - start)
            plan.launch(kernel("copy.cu", "upload"), 1, UPLOAD_THREADS, packed, start, count, chunk)
    else:
        blocks = ceil_div(packed.size, UPLOAD_THREADS)
        packer = kernel("hadamard/signs.cu", "pack_signs")
        plan.launch(packer, blocks, UPLOAD_THREADS, _listed(signs), packed, packed.size)
    return struct("PackedSigns", bits=packed)


def _listed(signs: Buffer) -> Struct:
    item_bytes, count = np.uint32(signs.dtype.itemsize), np.uint32(signs.size)
    return struct("ListedSigns", bytes=signs, item_bytes=item_bytes, count=count)


def _bits_from(start: int, signs: np.ndarray) -> bytes:
    return np.packbits(signs[start : start + 8 * UPLOAD_BYTES] < 0, bitorder="little").tobytes()


def _repeated_bits(signs: np.ndarray) -> bytes:
    """Blocks shorter than a vector repeat within it."""
    return _bits_from(0, signs if signs.size >= VECTOR else np.tile(signs, VECTOR))
