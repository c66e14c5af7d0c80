"""Works through a weight in slabs of rows, so that temporaries stay small on the host or a GPU."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import cuquant as cq
from cuquant.checkpoints.stored import Tensor
from cuquant.core.arrays import BFLOAT16, FLOAT32, FLOAT64, Array, Shape, Spec, ceil_div, round_up
from cuquant.core.checks import blame
from cuquant.core.formats import TILE_SIDES
from cuquant.interop import to_host

HOST_SLAB_VALUES = 2**19
GPU_SLAB_VALUES = 2**25
TALLEST_TILE = max(TILE_SIDES)


@dataclass
class Tally:
    """The size and error of one or more weights in some format."""

    values: int = 0
    nbytes: int = 0
    signal: float = 0.0  # the sum of the squared values
    noise: float = 0.0  # and of the squared errors

    def add(self, other: "Tally") -> None:
        self.values += other.values
        self.nbytes += other.nbytes
        self.signal += other.signal
        self.noise += other.noise

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    @property
    def bits(self) -> float:
        return 8 * self.nbytes / max(self.values, 1)

    @property
    def decibels(self) -> float:
        """The signal-to-noise ratio, which is infinite if nothing was lost."""
        return 10 * math.log10(self.signal / self.noise) if self.noise else math.inf


def _energy(values: Array) -> float:
    wide = values.astype(FLOAT64)
    wide *= wide
    return float(wide.sum())


class Weight:
    """A tensor's values, in float32 on the device of `xp`, which is numpy or cupy.

    `transposed` swaps its last two axes. `rotation` applies an orthogonal Hadamard transform to
    each run of that many values, or of as many as divide a row.
    """

    def __init__(
        self, name: str, tensor: Tensor, xp: Any, transposed: bool = False, rotation: int = 1
    ) -> None:
        self.name, self._xp = name, xp
        self._dtype = tensor.dtype
        self._swapped = transposed and tensor.ndim == 3
        if isinstance(tensor, cq.QuantizedArray) and not _slices_into_rows(tensor):
            tensor = to_host(cq.dequantize(tensor.map(xp.asarray), FLOAT32))
        self._tensor = tensor
        self.shape: Shape = tensor.shape
        if self._swapped:
            self.shape = (tensor.shape[0], tensor.shape[2], tensor.shape[1])
        *stack, self._rows, self._width = (1, 1, *self.shape)
        self._count = math.prod(stack)
        self._rotation = math.gcd(rotation, self._width)

    def _matrices(self) -> Iterator[Any]:
        tensor = self._tensor
        if isinstance(tensor, np.ndarray) and not self._swapped:
            yield from tensor.reshape(self._count, self._rows, self._width)
        elif tensor.ndim == 2:
            yield tensor
        else:
            for index in range(self._count):
                yield self._float32(tensor[index]).T if self._swapped else tensor[index]

    def _float32(self, piece: Any) -> Array:
        if isinstance(piece, cq.QuantizedArray):
            return cq.dequantize(piece.map(self._xp.asarray), FLOAT32)
        return self._xp.asarray(piece).astype(FLOAT32, order="C")

    def _slabs(self) -> Iterator[tuple[int, int, Array]]:
        """The matrix's number, the first row's, and the values. No tile spans two slabs."""
        most = HOST_SLAB_VALUES if self._xp is np else GPU_SLAB_VALUES
        height = round_up(ceil_div(most, max(self._width, 1)), TALLEST_TILE)
        for index, matrix in enumerate(self._matrices()):
            for start in range(0, self._rows if self._width else 0, height):
                slab = self._float32(matrix[start : start + height])
                if self._rotation > 1:
                    slab = cq.hadamard(slab, self._rotation**-0.5, block=self._rotation)
                yield index, start, slab

    @cached_property
    def _peak(self) -> float:
        return max((float(abs(slab).max()) for _, _, slab in self._slabs()), default=0.0)

    def _as_if_whole(self, slab: Array, quantizer: cq.Quantizer) -> Array:
        """`slab` with a row after its last tile that gives it the whole tensor's scale."""
        if quantizer.block != "tensor" and quantizer.format != "nvfp4":
            return slab
        rows = round_up(len(slab), _tile_rows(quantizer)) + 1
        padded = self._xp.zeros((rows, self._width), FLOAT32)
        padded[: len(slab)] = slab
        padded[-1, :1] = self._peak
        return padded

    def _signal(self, slab: Array) -> float:
        signal = _energy(slab)
        if not math.isfinite(signal):
            raise ValueError(f"{self.name} holds NaN or infinity; --exclude leaves it alone")
        return signal

    def _noise(self, slab: Array, rounded: Array, format: str) -> float:
        noise = _energy(rounded[: len(slab)] - slab)
        if not math.isfinite(noise):
            raise ValueError(
                f"{self.name} rounds up to infinity in {format}; --exclude leaves it alone"
            )
        return noise

    def _parts(self, quantizer: cq.Quantizer) -> tuple[Spec, ...]:
        with blame(self.name):
            return quantizer._recipe.scheme.parts(self.shape, None, np.dtype(np.float32))

    def measure(self, quantizers: list[cq.Quantizer]) -> list[Tally]:
        tallies = []
        for parts in map(self._parts, quantizers):
            tallies.append(Tally(math.prod(self.shape), sum(p.nbytes for p in parts if p)))
        for _, _, slab in self._slabs():
            signal = self._signal(slab)
            for quantizer, tally in zip(quantizers, tallies, strict=True):
                rounded = cq.fake_quantize(self._as_if_whole(slab, quantizer), quantizer)
                tally.add(Tally(signal=signal, noise=self._noise(slab, rounded, quantizer.format)))
        return tallies

    def quantize(self, quantizer: cq.Quantizer) -> tuple[cq.QuantizedArray, Tally]:
        """The bytes that `cuquant.quantize` gives for the whole tensor, on the host."""
        specs = self._parts(quantizer)
        data, scales = np.empty(*specs[0]), np.empty(*specs[1])
        tile_rows = _tile_rows(quantizer)
        tensor_scale, tally = None, Tally(math.prod(self.shape))
        for index, start, slab in self._slabs():
            signal = self._signal(slab)
            packed = cq.quantize(self._as_if_whole(slab, quantizer), quantizer)
            noise = self._noise(slab, cq.dequantize(packed), quantizer.format)
            tally.add(Tally(signal=signal, noise=noise))
            packed = packed.get()
            self._place(data, index, start, packed.data[: len(slab)])
            if scales.ndim:
                real = packed.scales[: ceil_div(len(slab), tile_rows)]
                self._place(scales, index, start // tile_rows, real)
            else:
                scales = packed.scales
            tensor_scale = packed.tensor_scale
        whole = cq.QuantizedArray(
            data,
            scales,
            quantizer.format,
            shape=self.shape,
            dtype=self._dtype,
            block=quantizer.block,
            tensor_scale=tensor_scale,
        )
        tally.nbytes = whole.nbytes
        return whole, tally

    def _place(self, whole: np.ndarray, index: int, start: int, rows: np.ndarray) -> None:
        whole.reshape(self._count, -1, rows.shape[-1])[index, start : start + len(rows)] = rows

    def unpack(self, transposed: bool = False) -> tuple[np.ndarray, Tally]:
        """The values in bfloat16 on the host, with the last two axes swapped if `transposed`."""
        swap = transposed and len(self.shape) == 3
        shape = (self.shape[0], self._width, self._rows) if swap else self.shape
        whole = np.empty(shape, BFLOAT16)
        stack = (
            whole.swapaxes(1, 2) if swap else whole.reshape(self._count, self._rows, self._width)
        )
        tally = Tally(whole.size, whole.nbytes)
        for index, start, slab in self._slabs():
            signal, rounded = self._signal(slab), slab.astype(BFLOAT16)
            noise = self._noise(slab, rounded.astype(FLOAT32), BFLOAT16.name)
            tally.add(Tally(signal=signal, noise=noise))
            stack[index, start : start + len(slab)] = to_host(rounded)
        return whole, tally


def _slices_into_rows(q: cq.QuantizedArray) -> bool:
    return q.ndim in (2, 3) and q.axis == -1 and q.groups is None


def _tile_rows(quantizer: cq.Quantizer) -> int:
    return quantizer.block[0] if isinstance(quantizer.block, tuple) else 1
