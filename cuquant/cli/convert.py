"""Quantize a checkpoint, unpack one to bfloat16, or write it in another layout."""

import argparse
import math
from collections import Counter
from pathlib import Path
from typing import Literal

import cuquant as cq
from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.conversion import UNPACKED, Conversion, Report
from cuquant.checkpoints.output import WRITERS
from cuquant.checkpoints.weights import Tally
from cuquant.cli import devices, patterns, text
from cuquant.core.formats import FORMATS, Block

DEFAULT_LAYOUT = "cuquant"


def _block(value: str) -> Block:
    rows, is_tile, columns = value.partition("x")
    if is_tile:
        return int(rows), int(columns)
    return int(value) if value.isdigit() else value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a file or a model folder")
    parser.add_argument(
        "target", type=Path, metavar="TARGET", help="a new folder, or a new .safetensors file"
    )
    parser.add_argument(
        "--format",
        choices=[*FORMATS, UNPACKED],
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
    patterns.add_arguments(parser)
    devices.add_argument(parser)


def _format(args: argparse.Namespace) -> cq.Quantizer | Literal["bfloat16"] | None:
    if args.format in FORMATS:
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
    source = Checkpoint(args.source)
    xp, place = devices.choose(args.device)
    conversion = Conversion(
        source,
        args.target,
        format,
        layout=layout,
        include=args.include,
        exclude=args.exclude,
        xp=xp,
    )
    with text.progress(conversion.nbytes) as bar:
        report = conversion.run(bar.update)
    text.field("Ran on", place)
    _print_tensors(report, args.format or f"the {layout} layout")
    _print_size(source, args.target.expanduser())
    _print_error(report.converted)
    for name in report.left_out:
        text.field("Left out", name)
    for caution in report.cautions:
        text.field("Caution", caution)
    text.field("Opens in", report.readers)


def _print_tensors(report: Report, result: str) -> None:
    converted, bits = report.converted, Tally.sum(report.converted.values()).bits
    text.field(
        "Converted", f"{text.count(len(converted), 'tensor')} to {result}, {bits:.2f} bits a weight"
    )
    text.field("Left alone", text.count(len(report.left_alone), "tensor"))
    examples = {reason: name for name, reason in reversed(report.left_alone.items())}
    for reason, number in Counter(report.left_alone.values()).most_common():
        text.field("", f"{number:,} {reason}: {examples[reason]}{', ...' * (number > 1)}")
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
