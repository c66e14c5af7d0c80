"""Chooses the tensors that a command works on."""

import argparse
import re
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.stored import Entry
from cuquant.core.arrays import VALUE_DTYPES

SHORTEST_ROW = 16  # shorter ones are convolution kernels and the like

# Embeddings, norms, routers, and matrices that no input is multiplied by.
LEFT_ALONE = re.compile(
    r"emb(?:ed|d|\b|_)|\b(?:wte|wpe|shared|lm_head)\b|^output\b"
    r"|norm|\bln(?:\b|_)"
    r"|router|\bgate\b|expert_gate|gate_inp"
    r"|bias|scale|a_log",
    re.IGNORECASE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only tensors that match, such as 'mlp' or '*_proj'; may be repeated. Embeddings, "
        "norms, routers and biases are left alone unless a pattern names them, as '*embed*' does",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave alone the tensors that match; may be repeated",
    )


def matches(name: str, pattern: str) -> bool:
    """Whether a shell pattern matches the name, or any run of its dot-separated pieces."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def is_matrix(entry: Entry) -> bool:
    """Whether it holds a matrix of values, or a stack of them. A packed weight is taken to."""
    shape, dtype = entry.first.shape, entry.first.dtype
    if entry.layout:
        return True
    return (
        dtype in VALUE_DTYPES and len(shape) in (2, 3) and all(shape) and shape[-1] >= SHORTEST_ROW
    )


def is_wanted(name: str, include: Sequence[str], exclude: Sequence[str], spare: bool) -> bool:
    """`spare` leaves alone the usual tensors, unless a matching pattern names their kind."""
    if any(matches(name, pattern) for pattern in exclude):
        return False
    kinds = [kind.lower().rstrip("_") for kind in LEFT_ALONE.findall(name)] if spare else []
    return any(
        matches(name, pattern) and (not kinds or any(kind in pattern.lower() for kind in kinds))
        for pattern in include or ["*"]
    )


def choose(
    checkpoint: Checkpoint,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    unpacking: bool = False,
) -> list[Entry]:
    """The weights to quantize or, if `unpacking`, to turn into bfloat16."""
    for pattern in (*include, *exclude):
        if not any(matches(name, pattern) for name in checkpoint):
            if pattern in include:
                raise ValueError(f"--include {pattern!r} matches no tensor of {checkpoint._path}")
            print(f"warning: --exclude {pattern!r} matches no tensor", file=sys.stderr)

    chosen = [
        entry
        for entry in checkpoint._entries.values()
        if is_matrix(entry)
        and (entry.layout or include or not unpacking)
        and is_wanted(entry.name, include, exclude, spare=not (unpacking and entry.layout))
    ]
    if not chosen:
        what = "packed weight" if unpacking else "weight matrix"
        raise ValueError(f"{checkpoint._path} has no {what} to work on")
    return chosen
