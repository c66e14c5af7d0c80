"""Low-precision GPU kernels with a NumPy-like API.

The kind of array that goes in comes out: GPU arrays run CUDA kernels, and host arrays run a NumPy
reference that gives the same answer.
"""

from cuquant.checkpoints import *  # noqa: F403
from cuquant.delayed import DelayedScaling
from cuquant.ops.activations import *  # noqa: F403
from cuquant.ops.hadamard import *  # noqa: F403
from cuquant.ops.matmul import mxfp4_matmul
from cuquant.ops.moe import *  # noqa: F403
from cuquant.ops.prune import prune
from cuquant.ops.quantization import dequantize, fake_quantize, quantize, swizzle_scales
from cuquant.ops.softmax import *  # noqa: F403
from cuquant.quantized import QuantizedArray
from cuquant.quantizer import Quantizer

__version__ = "0.1.0"

__all__ = [
    "DelayedScaling",
    "QuantizedArray",
    "Quantizer",
    "dequantize",
    "fake_quantize",
    "mxfp4_matmul",
    "prune",
    "quantize",
    "swizzle_scales",
]
