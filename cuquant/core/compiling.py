"""What code that torch.compile may be reading needs to know, without importing torch."""

import sys
from collections.abc import Callable
from typing import Any


def is_compiling() -> bool:
    """While it is, callers keep away from caches, NumPy calls and `sys.modules`."""
    return False


# torch.compile reads this in the function's place. Asking torch itself would mean finding it in
# sys.modules, which the compiler then walks while its own imports change it.
is_compiling._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` kept from torch.compile, which would put its own arithmetic in NumPy's place."""
    if is_compiling() or "torch._dynamo" in sys.modules:
        import torch

        return torch.compiler.disable(function)
    return function
