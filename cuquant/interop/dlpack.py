"""Takes any DLPack producer as a NumPy or CuPy array over the same memory."""

from typing import Any

import numpy as np

from cuquant.arrays import Array

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged


def from_dlpack(producer: Any) -> Array:
    device_type, _ = producer.__dlpack_device__()
    if device_type in _HOST_DEVICES:
        return np.from_dlpack(producer)
    if device_type in _CUDA_DEVICES:
        from cuquant.cuda.runtime import cupy

        return cupy.from_dlpack(producer)
    raise ValueError(f"DLPack device type {device_type} is neither the host nor a CUDA GPU")
