"""Measures the error that formats would give a checkpoint's weights."""

from collections.abc import Callable, Container
from typing import Any, TypeAlias

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert.weights import Tally, Weight
from cuquant.checkpoints.files.stored import Entry
from cuquant.core.formats import TARGET_FORMATS, Block
from cuquant.quantized.quantizer import Quantizer

# Beside each format's default block: the others that models are published with.
OTHER_BLOCKS: dict[str, tuple[Block, ...]] = {"int8": ("row",), "fp8_e4m3": ("row", (128, 128))}

Trial: TypeAlias = tuple[Quantizer, int | None]  # and the block of a Hadamard transform before it


def quantizers(formats: Container[str]) -> list[Quantizer]:
    found = []
    for name, format in TARGET_FORMATS.items():
        if name in formats:
            found += [Quantizer(name, scale_rule=rule) for rule in format.scale_rules]
            found += [Quantizer(name, block=block) for block in OTHER_BLOCKS.get(name, ())]
    return found


def measure(
    source: Checkpoint,
    chosen: list[Entry],
    trials: list[Trial],
    xp: Any,
    on_progress: Callable[[int], object],
) -> list[dict[str, Tally]]:
    """Each trial's tally of each tensor. Trials with the same rotation must be adjacent."""
    tallies: list[dict[str, Tally]] = [{} for _ in trials]
    for entry in chosen:
        tensor, measured = source.orientation.as_in_model(entry).load(), []
        is_in_out = source.orientation.unpacks_in_out(entry.name)
        for rotation in dict.fromkeys(rotation for _, rotation in trials):
            weight = Weight(entry.name, tensor, xp, is_in_out, rotation or 1)
            measured += weight.measure([q for q, each in trials if each == rotation])
        for by_name, tally in zip(tallies, measured, strict=True):
            by_name[entry.name] = tally
        on_progress(entry.nbytes)
    return tallies
