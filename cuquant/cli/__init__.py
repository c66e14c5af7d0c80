"""The `cuquant` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

import cuquant
from cuquant.cli import demo, info

COMMANDS = {"demo": demo, "info": info}
INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("cuquant", description="Low-precision GPU kernels.")
    parser.add_argument("--version", action="version", version=f"cuquant {cuquant.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input gets one line on standard error."""
    args = _parser().parse_args(argv)
    try:
        COMMANDS[args.command].run(args)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"cuquant {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
