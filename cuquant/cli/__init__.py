"""The `cuquant` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

import cuquant
from cuquant.cli import compare, convert, demo, info, text

COMMANDS = {"demo": demo, "info": info, "convert": convert, "compare": compare}
INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cuquant", description="Low-precision GPU kernels.")
    parser.add_argument("--version", action="version", version=f"cuquant {cuquant.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input gets one line on standard error."""
    args = _parser().parse_args(argv)
    try:
        COMMANDS[args.command].run(args)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"cuquant {args.command}: {text.printable(_cause(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
