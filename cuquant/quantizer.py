"""Where pickles of version 0.1 look for `Quantizer`."""

from cuquant.quantized.quantizer import Quantizer

__all__ = ["Quantizer"]
