"""Measure the size and error of a checkpoint's weights in each format."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import cuquant as cq
from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert import comparison
from cuquant.checkpoints.convert.choice import choose
from cuquant.checkpoints.convert.weights import Tally
from cuquant.cli import devices, patterns, text
from cuquant.cli.result import Result
from cuquant.core.formats import RUN_LENGTHS, TARGET_FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE", help="a file or a model folder")
    parser.add_argument(
        "--format",
        action="append",
        choices=list(TARGET_FORMATS),
        metavar="NAME",
        help="only this format, one of %(choices)s; may be repeated",
    )
    parser.add_argument(
        "--hadamard",
        nargs="?",
        const=32,
        type=int,
        choices=RUN_LENGTHS,
        metavar="BLOCK",
        help="also measure each after a Hadamard transform of this block (default: %(const)s)",
    )
    parser.add_argument(
        "--worst", type=int, metavar="N", help="list N worst tensors (default: 1, or 5 with --json)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw a chart")
    patterns.add_arguments(parser)
    devices.add_argument(parser)


def run(args: argparse.Namespace) -> None:
    worst = (5 if args.json else 1) if args.worst is None else args.worst
    if worst < 1:
        raise ValueError(f"--worst must be at least 1, not {worst}")
    if args.plot:
        from cuquant.cli import plot

        plot.check_path(args.plot)
    source = Checkpoint(args.source)
    chosen = choose(source, args.include, args.exclude).chosen
    xp, place = devices.choose(args.device)

    trials: list[comparison.Trial] = [
        (q, None) for q in comparison.quantizers(args.format or TARGET_FORMATS)
    ]
    if args.hadamard:
        trials += [(q, args.hadamard) for q, _ in trials]
    with text.progress(sum(entry.nbytes for entry in chosen)) as bar:
        tallies = comparison.measure(source, chosen, trials, xp, bar.update)
    results = [_result(*trial, each, worst) for trial, each in zip(trials, tallies, strict=True)]
    values = sum(tally.values for tally in tallies[0].values())

    if args.json:
        summary = {"source": str(args.source), "tensors": len(chosen), "weights": values}
        print(json.dumps({**summary, "results": list(map(_as_json, results))}, indent=2))
    else:
        text.field(
            "Measured", f"{text.count(values, 'weight')} in {text.count(len(chosen), 'tensor')}"
        )
        text.field("Ran on", place)
        if packed := sum(entry.layout is not None for entry in chosen):
            text.field("Note", f"{packed} of them are quantized already; errors add to theirs")
        _print_tables(results)
    if args.plot:
        plot.draw(results, args.source.name, args.plot)


def _result(
    quantizer: cq.Quantizer, hadamard: int | None, tallies: dict[str, Tally], worst: int
) -> Result:
    total = Tally.sum(tallies.values())
    ranked = sorted(((name, each.decibels) for name, each in tallies.items()), key=lambda p: p[1])
    block = quantizer.block
    return Result(
        quantizer.format,
        "x".join(map(str, block)) if isinstance(block, tuple) else str(block),
        str(quantizer.scale_rule),
        hadamard,
        total.bits,
        total.decibels,
        ranked[:worst],
    )


def _as_json(result: Result) -> dict[str, Any]:
    def number(decibels: float) -> float | None:
        return decibels if math.isfinite(decibels) else None  # JSON has no infinity

    worst = [{"name": name, "snr_db": number(decibels)} for name, decibels in result.worst]
    return result._asdict() | {"snr_db": number(result.snr_db), "worst": worst}


def _print_tables(results: list[Result]) -> None:
    for hadamard in dict.fromkeys(result.hadamard for result in results):
        print(f"\nAfter a Hadamard transform of block {hadamard}:" if hadamard else "")
        print(f"{'format':<12}{'block':<9}{'rule':<8}{'bits':>5}{'SNR dB':>8}{'worst':>8}  in")
        for row in results:
            if row.hadamard == hadamard:
                _print_row(row)


def _print_row(row: Result) -> None:
    lead = f"{row.format:<12}{row.block:<9}{row.scale_rule:<8}"
    lead += f"{row.bits_per_weight:5.2f}{row.snr_db:8.2f}"
    for name, decibels in row.worst:
        print(f"{lead}{decibels:8.2f}  {text.printable(name)}")
        lead = " " * len(lead)
