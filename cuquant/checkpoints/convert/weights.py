"""Works through a weight in slabs of rows, so that temporaries stay small on the host or a GPU."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cuquant.checkpoints.files.stored import Tensor
from cuquant.checkpoints.model import orientation
from cuquant.core.arrays import BFLOAT16, FLOAT32, FLOAT64, Array, Shape, ceil_div, round_up
from cuquant.core.checks import blame
from cuquant.core.formats import FORMATS, TILE_SIDES, Parts
from cuquant.interop import to_host
from cuquant.ops.hadamard import hadamard
from cuquant.ops.quantization import dequantize, fake_quantize, quantize
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.quantizer import Quantizer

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

    `is_in_out` has blocks run along its last axis but one. Results keep the tensor's shape.
    `rotation` applies an orthogonal Hadamard transform to each run of that many values, or of as
    many as divide a row.
    """

    def __init__(
        self, name: str, tensor: Tensor, xp: Any, is_in_out: bool = False, rotation: int = 1
    ) -> None:
        self.name, self._xp = name, xp
        self._dtype, self._is_in_out = tensor.dtype, is_in_out
        rows = orientation.transposed(tensor) if is_in_out else tensor
        if rows is None or (isinstance(rows, QuantizedArray) and not _slices_into_rows(rows)):
            assert isinstance(tensor, QuantizedArray)
            values = to_host(dequantize(tensor.map(xp.asarray), FLOAT32))
            rows = values.mT if is_in_out else values
        self._tensor = rows
        self.shape: Shape = rows.shape
        *stack, self._rows, self._width = (1, 1, *self.shape)
        self._count = math.prod(stack)
        self._rotation = math.gcd(rotation, self._width)

    def _matrices(self) -> Iterator[Any]:
        tensor = self._tensor
        if isinstance(tensor, np.ndarray):
            yield from tensor.reshape(self._count, self._rows, self._width)
        elif tensor.ndim == 2:
            yield tensor
        else:
            yield from (tensor[index] for index in range(self._count))

    def _float32(self, piece: Any) -> Array:
        if isinstance(piece, QuantizedArray):
            return dequantize(piece.map(self._xp.asarray), FLOAT32)
        return self._xp.asarray(piece).astype(FLOAT32, order="C")

    def _slabs(self) -> Iterator[tuple[int, int, Array]]:
        """The matrix's number, the first row's, and the values. No tile spans two slabs."""
        most = HOST_SLAB_VALUES if self._xp is np else GPU_SLAB_VALUES
        height = round_up(ceil_div(most, max(self._width, 1)), TALLEST_TILE)
        for index, matrix in enumerate(self._matrices()):
            for start in range(0, self._rows if self._width else 0, height):
                slab = self._float32(matrix[start : start + height])
                if self._rotation > 1:
                    slab = hadamard(slab, self._rotation**-0.5, block=self._rotation)
                yield index, start, slab

    @cached_property
    def amax(self) -> float:
        amaxes = (self._finite(float(abs(slab).max())) for _, _, slab in self._slabs())
        return max(amaxes, default=0.0)

    def _as_if_whole(self, slab: Array, quantizer: Quantizer, amax: float | None = None) -> Array:
        """What to quantize so that `slab` gets the bytes that it would as part of the tensor."""
        if FORMATS[quantizer.format].scaling.takes_value_dtype:
            return slab.astype(self._dtype)
        if quantizer.recipe.scheme.widest_block != "tensor":
            return slab
        # An extra row that holds the tensor's amax gives the slab the whole tensor's scale. It goes
        # after the last tile, whose own scale it must not change.
        rows = round_up(len(slab), quantizer.recipe.scheme.tile_rows) + 1
        padded = self._xp.zeros((rows, self._width), FLOAT32)
        padded[: len(slab)] = slab
        padded[-1, :1] = self.amax if amax is None else amax
        return padded

    def _signal(self, slab: Array) -> float:
        return self._finite(_energy(slab))

    def _finite(self, measure: float) -> float:
        if not math.isfinite(measure):
            raise ValueError(f"{self.name} holds NaN or infinity; --exclude leaves it alone")
        return measure

    def _noise(self, slab: Array, rounded: Array, format: str) -> float:
        noise = _energy(rounded[: len(slab)] - slab)
        if not math.isfinite(noise):
            raise ValueError(
                f"{self.name} rounds up to infinity in {format}; --exclude leaves it alone"
            )
        return noise

    def _parts(self, quantizer: Quantizer) -> Parts:
        with blame(self.name):
            return quantizer.recipe.scheme.parts(self.shape, None, self._dtype)

    def measure(self, quantizers: list[Quantizer]) -> list[Tally]:
        tallies = []
        for parts in map(self._parts, quantizers):
            tallies.append(Tally(math.prod(self.shape), sum(p.nbytes for p in parts if p)))
        for _, _, slab in self._slabs():
            signal = self._signal(slab)
            for quantizer, tally in zip(quantizers, tallies, strict=True):
                whole = self._as_if_whole(slab, quantizer)
                if whole.dtype == FLOAT32:
                    rounded = fake_quantize(whole, quantizer)
                else:  # fake_quantize would round its result to 16 bits
                    rounded = dequantize(quantize(whole, quantizer), FLOAT32)
                tally.add(Tally(signal=signal, noise=self._noise(slab, rounded, quantizer.format)))
        return tallies

    def tally(self, q: QuantizedArray) -> Tally:
        """The size and error of `q`, which is this tensor as calibration quantized it."""
        tally, theirs = Tally(q.size, q.nbytes), Weight(self.name, q, self._xp, self._is_in_out)
        for (_, _, slab), (_, _, rounded) in zip(self._slabs(), theirs._slabs(), strict=True):
            tally.add(Tally(signal=self._signal(slab), noise=self._noise(slab, rounded, q.format)))
        return tally

    def quantize(
        self, quantizer: Quantizer, amax: float | None = None
    ) -> tuple[QuantizedArray, Tally]:
        """The bytes that `cuquant.quantize` gives for the whole tensor, on the host.

        A scale for the whole tensor is made for `amax`, if that is given in place of its own.
        """
        specs = self._parts(quantizer)._asdict()
        parts: dict[str, Any] = {name: np.empty(*spec) for name, spec in specs.items() if spec}
        tally = Tally(math.prod(self.shape))
        for index, start, slab in self._slabs():
            signal = self._signal(slab)
            packed = quantize(self._as_if_whole(slab, quantizer, amax), quantizer)
            noise = self._noise(slab, dequantize(packed, FLOAT32), quantizer.format)
            tally.add(Tally(signal=signal, noise=noise))
            for name, whole in parts.items():
                part = to_host(getattr(packed, name))
                if whole.ndim:
                    step = 1 if name == "data" else quantizer.recipe.scheme.tile_rows
                    self._place(whole, index, start // step, part[: ceil_div(len(slab), step)])
                else:
                    whole[...] = part
        q = QuantizedArray(
            **parts,
            format=quantizer.format,
            shape=self.shape,
            dtype=self._dtype,
            block=quantizer.block,
        )
        tally.nbytes = q.nbytes
        return q.mT if self._is_in_out else q, tally

    def _place(self, whole: np.ndarray, index: int, start: int, rows: np.ndarray) -> None:
        whole.reshape(self._count, -1, rows.shape[-1])[index, start : start + len(rows)] = rows

    def unpack(self) -> tuple[np.ndarray, Tally]:
        """The values in bfloat16 on the host."""
        if self._is_in_out:
            whole = np.empty((*self.shape[:-2], self._width, self._rows), BFLOAT16)
            stack = whole.reshape(self._count, self._width, self._rows).mT
        else:
            whole = np.empty(self.shape, BFLOAT16)
            stack = whole.reshape(self._count, self._rows, self._width)
        tally = Tally(whole.size, whole.nbytes)
        for index, start, slab in self._slabs():
            signal, rounded = self._signal(slab), slab.astype(BFLOAT16)
            noise = self._noise(slab, rounded.astype(FLOAT32), BFLOAT16.name)
            tally.add(Tally(signal=signal, noise=noise))
            stack[index, start : start + len(slab)] = to_host(rounded)
        return whole, tally


def _slices_into_rows(q: QuantizedArray) -> bool:
    return q.ndim in (2, 3) and q.axis == -1 and q.groups is None
