"""What code that torch.compile may be reading needs to know, without importing torch."""

import sys
from collections.abc import Callable
from typing import Any


def is_compiling() -> bool:
    """While it is, callers keep away from caches and NumPy calls, which it cannot follow."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` kept from torch.compile, which would put its own arithmetic in NumPy's place."""
    if "torch._dynamo" not in sys.modules:
        return function
    return sys.modules["torch"].compiler.disable(function)
