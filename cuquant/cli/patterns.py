"""The arguments that choose tensors."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only tensors that match, such as 'mlp' or '*_proj'; may be repeated. What is not a "
        "linear layer is left alone unless a pattern names it, as '*embed*' does",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave alone the tensors that match; may be repeated",
    )
