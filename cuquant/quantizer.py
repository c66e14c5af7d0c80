"""Where pickles look for `Quantizer`."""

from cuquant.quantized.quantizer import Quantizer

__all__ = ["Quantizer"]
