"""Plans hadamard."""

from typing import Any


def hadamard(*arguments: Any) -> None:
    raise NotImplementedError("hadamard has no GPU kernel yet")
