"""`QuantizedArray`, and the two kinds of quantizer that make one."""

from cuquant.quantized.array import QuantizedArray

__all__ = ["QuantizedArray"]
