"""Quantize a checkpoint, unpack one to bfloat16, or write it in another layout."""

import argparse
import math
from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np

import cuquant as cq
from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert.conversion import UNPACKED, Conversion, Report
from cuquant.checkpoints.convert.output import WRITERS
from cuquant.checkpoints.convert.readers.audience import READERS
from cuquant.checkpoints.convert.weights import Tally
from cuquant.checkpoints.layouts.native import LAYOUT as DEFAULT_LAYOUT
from cuquant.cli import devices, patterns, samples, text
from cuquant.core.formats import TARGET_FORMATS, Block
from cuquant.ops.calibration import calibrating_quantizer


def _block(value: str) -> Block:
    """Anything else is left for `Quantizer` to refuse, since it knows the format's blocks."""
    rows, _, columns = value.partition("x")
    if rows.isdecimal() and columns.isdecimal():
        return int(rows), int(columns)
    return int(value) if value.isdecimal() else value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a file or a model folder")
    parser.add_argument(
        "target", type=Path, metavar="TARGET", help="a new folder, or a new .safetensors file"
    )
    parser.add_argument(
        "--format",
        choices=[*TARGET_FORMATS, UNPACKED],
        metavar="NAME",
        help="one of %(choices)s",
    )
    parser.add_argument("--block", type=_block, help="tensor, row, a length, or a tile: 128x128")
    parser.add_argument("--scale-rule", metavar="RULE", help="such as floor for MX, mse for nvfp4")
    parser.add_argument("--asymmetric", action="store_true", help="give int4 zero points")
    parser.add_argument(
        "--layout",
        choices=list(WRITERS),
        help=f"how to store the weights (default: {DEFAULT_LAYOUT}). transformers and vLLM open "
        "compressed-tensors. Without --format, only the layout changes",
    )
    parser.add_argument(
        "--reader",
        choices=list(READERS),
        help="write compressed-tensors for this reader alone, even if the other would misread it",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="TEXT_FILE",
        help="fit 4-bit weights to what a language model computes on this text",
    )
    samples.add_arguments(parser)
    patterns.add_arguments(parser)
    devices.add_argument(parser)


def _format(args: argparse.Namespace) -> cq.Quantizer | Literal["bfloat16"] | None:
    if args.format in TARGET_FORMATS:
        return cq.Quantizer(
            args.format, block=args.block, scale_rule=args.scale_rule, symmetric=not args.asymmetric
        )
    if not args.format and not args.layout:
        raise ValueError("say what to change, with --format, --layout or both")
    if args.block or args.scale_rule or args.asymmetric:
        what = f"to {UNPACKED}" if args.format else "without --format"
        raise ValueError(f"--block, --scale-rule and --asymmetric do not apply {what}")
    if args.format and args.layout not in (None, DEFAULT_LAYOUT):
        raise ValueError(f"{UNPACKED} is stored plain, and has no --layout {args.layout}")
    if not args.format and (args.include or args.exclude):
        raise ValueError("--include and --exclude do not apply without --format")
    return UNPACKED if args.format else None


def run(args: argparse.Namespace) -> None:
    format, layout = _format(args), args.layout or DEFAULT_LAYOUT
    if args.calibration and not isinstance(format, cq.Quantizer):
        raise ValueError("--calibration needs a --format to quantize to")
    if not args.calibration and (args.samples, args.length) != (None, None):
        raise ValueError("--samples and --length do not apply without --calibration")
    source = Checkpoint(args.source)
    xp, place = devices.choose(args.device)
    conversion = Conversion(
        source,
        args.target,
        format,
        layout=layout,
        reader=args.reader,
        include=args.include,
        exclude=args.exclude,
        xp=xp,
    )
    notes = _calibrate(args, source, conversion, xp is not np) if args.calibration else []
    with text.progress(conversion.nbytes) as bar:
        report = conversion.run(bar.update)
    text.field("Ran on", place)
    _print_tensors(report, args.format or f"the {layout} layout")
    _print_size(source, args.target.expanduser())
    _print_error(report.converted)
    for label, note in notes:
        text.field(label, note)
    for name in report.left_out:
        text.field("Left out", name)
    for label, line in report.readers:
        text.field(label, line)


def _calibrate(
    args: argparse.Namespace, source: Checkpoint, conversion: Conversion, is_gpu: bool
) -> list[tuple[str, str]]:
    """Give the conversion its weights, and return the report's lines about them."""
    quantizer = calibrating_quantizer("--calibration", _format(args), {})
    samples.check_installed()
    batches = samples.read(args, source, args.calibration)
    from cuquant.nn.calibration.checkpoint import CheckpointCalibration
    from cuquant.nn.calibration.model import NOT_REACHED

    chosen, device = conversion.chosen, samples.torch_device(is_gpu)
    calibration = CheckpointCalibration(source, chosen, quantizer, device)
    with text.steps(len(calibration.layers), "layer") as bar:
        conversion.ready, (ours, nearest) = calibration.run(batches, bar.update)
    tokens = text.count(sum(batch.numel() for batch in batches), "token")
    notes = [
        ("Calibrated", f"{text.count(len(conversion.ready), 'tensor')} on {tokens}"),
        ("Output error", f"{ours:.2%} RMS a layer, where rounding it to nearest has {nearest:.2%}"),
    ]
    if rest := [entry.name for entry in chosen if entry.name not in conversion.ready]:
        rounded = f"{text.count(len(rest), 'tensor')}, such as {rest[0]}"
        notes.append(("Only rounded", f"{rounded} ({NOT_REACHED})"))
    return notes


def _print_tensors(report: Report, result: str) -> None:
    converted, bits = report.converted, Tally.sum(report.converted.values()).bits
    text.field(
        "Converted", f"{text.count(len(converted), 'tensor')} to {result}, {bits:.2f} bits a weight"
    )
    text.field("Left alone", text.count(len(report.left_alone), "tensor"))
    examples = {reason: name for name, reason in reversed(report.left_alone.items())}
    for reason, number in Counter(report.left_alone.values()).most_common():
        text.field("", f"{number:,} {reason}: {examples[reason]}{', ...' * (number > 1)}")
    if decoded := report.decoded:
        weights = text.count(len(decoded), "weight")
        text.field("Unpacked", f"{weights} that readers need plain, such as {decoded[0]}")
    if dropped := report.dropped:
        scales = text.count(len(dropped), "scale")
        text.field("Dropped", f"{scales} for quantizing activations, such as {dropped[0]}")


def _print_size(source: Checkpoint, target: Path) -> None:
    shards = [target] if target.is_file() else target.glob("*.safetensors")
    before, after = (sum(file.stat().st_size for file in each) for each in (source.shards, shards))
    text.field("Size", f"{text.size(after)} in {target}, from {text.size(before)}")


def _print_error(tallies: dict[str, Tally]) -> None:
    total = Tally.sum(tallies.values())
    if not total.noise:
        text.field("Error", "none: every value is the source's")
        return
    error = math.sqrt(total.noise / total.signal)
    text.field("Error", f"{error:.2%} RMS, a signal-to-noise ratio of {total.decibels:.2f} dB")
    worst = min(tallies, key=lambda name: tallies[name].decibels)
    text.field("Worst", f"{tallies[worst].decibels:.2f} dB, {worst}")
