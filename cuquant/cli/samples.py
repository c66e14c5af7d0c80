"""What the commands that run a model on a text share."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cuquant.checkpoints.checkpoint import Checkpoint

SAMPLES, LENGTH = 128, 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--samples", type=int, help=f"windows of the text (default: {SAMPLES})")
    parser.add_argument("--length", type=int, help=f"tokens in a window (default: {LENGTH})")


def check_installed() -> None:
    """Name all that is missing at once, so that one install is enough."""
    if absent := [name for name in ("torch", "transformers") if not find_spec(name)]:
        advice = "pip install 'cuquant[transformers]'"
        raise ImportError(f"running a model needs {' and '.join(absent)}: {advice}")


def read(args: argparse.Namespace, model: Checkpoint, text: Path) -> list[Any]:
    from cuquant.nn.transformers.language_models import read_batches

    samples = SAMPLES if args.samples is None else args.samples
    return read_batches(model, text, samples, LENGTH if args.length is None else args.length)


def torch_device(is_gpu: bool) -> Any:
    import torch

    if is_gpu and not torch.cuda.is_available():
        raise ValueError("this build of torch cannot use the GPU; pass --device cpu")
    return torch.device("cuda" if is_gpu else "cpu")
