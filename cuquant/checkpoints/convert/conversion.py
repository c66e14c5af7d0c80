"""Quantizes or unpacks a checkpoint, or changes its layout, one tensor at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert import activations, output
from cuquant.checkpoints.convert.choice import choose
from cuquant.checkpoints.convert.weights import Tally, Weight
from cuquant.checkpoints.convert.writers.writer import Planned
from cuquant.checkpoints.files.stored import Entry, Tensor
from cuquant.checkpoints.layouts import native, unknown
from cuquant.checkpoints.model import naming
from cuquant.core.formats import FORMATS
from cuquant.ops.quantization import dequantize
from cuquant.quantized.array import QuantizedArray
from cuquant.quantized.quantizer import Quantizer

UNPACKED: Literal["bfloat16"] = "bfloat16"


class Report(NamedTuple):
    converted: dict[str, Tally]
    left_alone: dict[str, str]  # why, by tensor
    dropped: list[str]  # scales of activations, which belonged to the source's quantization
    decoded: list[str]  # packed weights that the layout's readers need plain
    left_out: list[str]  # files and metadata
    readers: list[tuple[str, str]]  # labelled lines


class Conversion:
    """Turns the chosen weights into `format`, or keeps each as it is packed if that is None.

    Whatever can be refused from the headers and a few tensors is refused by the constructor.
    `xp` is numpy or cupy.
    """

    def __init__(
        self,
        source: Checkpoint,
        target: Path,
        format: Quantizer | Literal["bfloat16"] | None,
        *,
        layout: str = native.LAYOUT,
        reader: str | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        xp: Any = np,
    ) -> None:
        self._source, self._format, self._xp = source, format, xp
        self._quantizer = format if isinstance(format, Quantizer) else None
        self._target = target.expanduser().resolve()
        output.check_target(source, self._target, layout)
        writer = self._writer = output.WRITERS[layout](source, reader)
        self._dropped = account_for(source)
        if format is None:
            self._dropped = writer.keep_activations(self._dropped)
        choice = choose(source, include, exclude, self._quantizer is None, writer.plain_role)
        self._left = {name: why for name, why in choice.left.items() if name not in self._dropped}
        self._decoded = {name for name in source.entries if self._must_decode(name, layout)}

        self._pieces: dict[str, list[Entry]] = {}  # by the source's name
        self._chosen: dict[str, Entry] = {}
        for entry in sorted(source.entries.values(), key=lambda entry: entry.first.file.path):
            if entry.name not in self._dropped:
                is_chosen = entry.name not in choice.left and entry.name not in self._decoded
                stays_packed = entry.layout is not None and entry.name not in self._decoded
                is_quantized = format != UNPACKED if is_chosen else stays_packed
                pieces = writer.pieces(source.orientation.as_in_model(entry), is_quantized)
                self._pieces[entry.name] = pieces
                self._chosen |= {piece.name: piece for piece in pieces if is_chosen}
        writer.plan(self._plan())
        self._shared_amaxes: dict[tuple[str, ...], float | None] = {}
        self._tallies: dict[str, Tally] = {}
        self.ready: dict[str, QuantizedArray] = {}  # calibrated weights, for some of `chosen`

    @property
    def chosen(self) -> list[Entry]:
        return list(self._chosen.values())

    @property
    def nbytes(self) -> int:
        """Of the source's tensors, which `run` counts off."""
        return sum(self._source.entries[name].nbytes for name in self._pieces)

    def run(self, on_progress: Callable[[int], object] = lambda nbytes: None) -> Report:
        def tensors() -> Iterator[tuple[Entry, Tensor]]:
            for name, pieces in self._pieces.items():
                for piece in pieces:
                    yield piece, self._convert(piece)
                on_progress(self._source.entries[name].nbytes)

        left_out = output.write_model(self._source, self._target, self._writer, tensors())
        dropped, decoded = sorted(self._dropped), sorted(self._decoded)
        return Report(self._tallies, self._left, dropped, decoded, left_out, self._writer.readers())

    def _must_decode(self, name: str, layout: str) -> bool:
        """A source that has the layout already was packed with its readers in mind."""
        stays_packed = self._source.entries[name].layout and (
            not self._format or name in self._left
        )
        is_moving = self._source.settings.method != layout
        return bool(stays_packed and is_moving and self._writer.plain_role(name))

    def _plan(self) -> dict[str, Planned]:
        """A packed weight must be read to be known, so one stands for all that are stored alike."""
        samples: dict[Any, Planned] = {}
        plan = {}
        for piece in (piece for pieces in self._pieces.values() for piece in pieces):
            shape, scheme = piece.shape, None
            if piece.layout:
                likeness = (piece.layout, shape, *map(str, piece.parts.values()))
                if likeness not in samples:
                    sample = piece.load()
                    samples[likeness] = Planned(sample.shape, getattr(sample, "scheme", None))
                shape, scheme = samples[likeness]
            if piece.name in self._chosen and self._format is not None:
                scheme = self._quantizer.recipe.scheme if self._quantizer else None
            plan[piece.name] = Planned(shape, None if piece.name in self._decoded else scheme)
        return plan

    def _convert(self, piece: Entry) -> Tensor:
        tensor, name, quantizer = piece.load(), piece.name, self._quantizer
        size = math.prod(tensor.shape)
        if name in self._decoded and isinstance(tensor, QuantizedArray):
            return dequantize(tensor)
        if name not in self._chosen or (quantizer and not size):
            return tensor
        if self._format == UNPACKED:
            unpacked, self._tallies[name] = self._weight(name, tensor).unpack()
            return unpacked
        if name in self.ready:
            self._tallies[name] = self._weight(name, tensor).tally(self.ready[name])
            return self.ready[name]
        amax = self._shared_amax(name)
        if quantizer is None or (amax is None and self._is_converted(name, tensor)):
            self._tallies[name] = Tally(size, tensor.nbytes)
            return tensor
        packed, self._tallies[name] = self._weight(name, tensor).quantize(quantizer, amax)
        return packed

    def _weight(self, name: str, tensor: Tensor) -> Weight:
        return Weight(name, tensor, self._xp, self._source.orientation.unpacks_in_out(name))

    def _is_converted(self, name: str, tensor: Tensor) -> bool:
        """Whether quantizing again could only add error."""
        if not isinstance(tensor, QuantizedArray) or self._quantizer is None:
            return False
        axis = tensor.ndim - 2 if self._source.orientation.unpacks_in_out(name) else -1
        return tensor.scheme == self._quantizer.recipe.scheme._replace(axis=axis)

    def _shared_amax(self, name: str) -> float | None:
        """The amax of the weights that are fused with `name`, unless they share a scale already."""
        if not self._quantizer or not FORMATS[self._quantizer.format].scaling.has_tensor_scale:
            return None
        names = tuple(each for each in naming.fused_with(name) if each in self._chosen)
        if len(names) > 1 and names not in self._shared_amaxes:
            amax, scales = 0.0, set()
            for each in names:
                tensor: Any = self._chosen[each].load()
                scales.add(float(tensor.tensor_scale) if self._is_converted(each, tensor) else None)
                amax = max(amax, self._weight(each, tensor).amax)
            is_shared_already = len(scales) == 1 and None not in scales
            self._shared_amaxes[names] = None if is_shared_already else amax
        return self._shared_amaxes.get(names)


def account_for(source: Checkpoint) -> set[str]:
    """The scales of activations, which go when the source's quantization does.

    Raises if a setting or a tensor of that quantization is not understood.
    """
    settings = source.settings
    if settings.objection and (source.folder or settings.method):
        raise ValueError(settings.objection)
    scales = activations.run_time_scales(source)
    if settings.method not in (None, native.LAYOUT):
        for name, entry in source.entries.items():
            if not entry.layout and name not in scales and unknown.WEIGHT_PART.fullmatch(name):
                raise ValueError(
                    f"{name} belongs to no packed weight, and {settings.method} may apply it"
                )
    return scales
