"""Measure a language model's perplexity on a text, and how far it strays from the original."""

import argparse
import json
import math
from pathlib import Path

import numpy as np

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.cli import devices, samples, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model folder, packed or not")
    parser.add_argument("--text", type=Path, metavar="TEXT_FILE", required=True, help="in UTF-8")
    parser.add_argument("--against", type=Path, metavar="ORIGINAL", help="a folder to compare with")
    samples.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    devices.add_argument(parser)


def run(args: argparse.Namespace) -> None:
    samples.check_installed()
    from cuquant.nn.evaluation import evaluate
    from cuquant.nn.transformers.language_models import open_to_measure

    sources = [Checkpoint(path) for path in (args.model, args.against) if path]
    batches = samples.read(args, sources[-1], args.text)
    xp, place = devices.choose(args.device)
    device = samples.torch_device(xp is not np)
    model, *originals = (open_to_measure(source, device) for source in sources)
    with text.steps(len(batches), "batch", batches) as bar:
        results = evaluate(model, originals[0] if originals else None, bar)
    if args.json:
        # JSON has no NaN or infinity.
        print(json.dumps({key: x if math.isfinite(x) else None for key, x in results.items()}))
        return
    text.field("Ran on", place)
    text.field("Perplexity", f"{results['perplexity']:.2f}")
    if originals:
        text.field("KL", f"{results['kl']:.4f} nats a token")
        text.field("Top 1", f"{results['top1']:.1%} of first choices are the original's")
