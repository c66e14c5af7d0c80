"""Where pickles look for `DelayedScaling`."""

from cuquant.quantized.delayed import DelayedScaling

__all__ = ["DelayedScaling"]
