"""The `cuquant` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import cuquant
from cuquant.cli import compare, convert, demo, evaluate, info, text

COMMANDS = {
    "demo": demo,
    "info": info,
    "convert": convert,
    "compare": compare,
    "evaluate": evaluate,
}
SIGNALLED = 128  # plus the signal's number is the exit status, as in a shell
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]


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


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {text.printable(message)}", file=sys.stderr)


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Have signals that would end the process at once unwind it, so that drafts are removed."""

    def stop(number: int, frame: object) -> NoReturn:
        raise SystemExit(SIGNALLED + number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for each in STOP_SIGNALS:
                if signal.getsignal(each) == signal.SIG_DFL:  # nohup has SIGHUP ignored
                    handlers.callback(signal.signal, each, signal.signal(each, stop))
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input gets one line on standard error."""
    args = _parser().parse_args(argv)
    try:
        with _stopping_cleanly(), warnings.catch_warnings():
            warnings.filterwarnings("always", category=UserWarning, module="cuquant")
            warnings.showwarning = _show_warning
            COMMANDS[args.command].run(args)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"cuquant {args.command}: {text.printable(_cause(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT
    return 0
