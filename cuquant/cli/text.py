"""How the commands print."""

from typing import Any

from tqdm import tqdm


def printable(value: object) -> str:
    """One line, in which a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def field(label: str, value: object) -> None:
    print(f"{label:<14}{printable(value)}", flush=True)


def progress(nbytes: int) -> Any:
    """A bar on standard error, if that is a terminal."""
    return tqdm(total=nbytes, unit="B", unit_scale=True, leave=False, disable=None)


def steps(total: int, unit: str, items: Any = None) -> Any:
    return tqdm(items, total=total, unit=unit, leave=False, disable=None)


def size(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
