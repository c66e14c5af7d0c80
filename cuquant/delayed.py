"""Where pickles of version 0.1 look for `DelayedScaling`."""

from cuquant.quantized.delayed import DelayedScaling

__all__ = ["DelayedScaling"]
