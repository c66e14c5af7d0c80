"""A 16-bit cuBLAS GEMM for the demo to be timed against.

CuPy refuses cuBLAS calls while a graph is captured, so this calls the library that CuPy installs.
"""

import ctypes
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from cuquant.core.arrays import BFLOAT16, FLOAT16, Array
from cuquant.cuda.runtime.launcher import cupy

AS_IS, TRANSPOSED = 0, 1  # cublasOperation_t
VALUE_TYPES = {BFLOAT16: 14, FLOAT16: 2}  # CUDA_R_16BF and CUDA_R_16F
FLOAT32_ACCUMULATORS = 68  # CUBLAS_COMPUTE_32F
DEFAULT_ALGORITHM = -1
WORKSPACE_BYTES = 32 << 20  # without its own, a captured call allocates on every replay


class Cublas:
    """A handle. Raises RuntimeError if the library is not installed."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._workspace = cupy.cuda.alloc(WORKSPACE_BYTES)
        self._handle = c_void_p()
        self._check(self._library.cublasCreate_v2(byref(self._handle)))

    def close(self) -> None:
        cupy.cuda.Device().synchronize()
        self._call("cublasDestroy_v2")

    def linear(self, x: Array, weight: Array) -> Array:
        """``x @ weight.T`` of dense 16-bit matrices, on CuPy's current stream."""
        (m, k), n = x.shape, len(weight)
        y = cupy.empty((m, n), x.dtype)
        self._call("cublasSetStream_v2", c_void_p(cupy.cuda.get_current_stream().ptr))
        self._call(
            "cublasSetWorkspace_v2", c_void_p(self._workspace.ptr), c_size_t(WORKSPACE_BYTES)
        )
        # cuBLAS is column-major, so it sees every matrix transposed: y' = (weight')' x'.
        self._call(
            "cublasGemmEx",
            *(TRANSPOSED, AS_IS, n, m, k),
            *(byref(c_float(1)), *_matrix(weight), *_matrix(x)),
            *(byref(c_float(0)), *_matrix(y)),
            *(FLOAT32_ACCUMULATORS, DEFAULT_ALGORITHM),
        )
        return y

    def _call(self, function: str, *arguments: Any) -> None:
        self._check(getattr(self._library, function)(self._handle, *arguments))

    @staticmethod
    def _check(status: int) -> None:
        if status:
            raise RuntimeError(f"cuBLAS failed with status {status}")


def _matrix(array: Array) -> tuple[c_void_p, int, int]:
    return c_void_p(array.data.ptr), VALUE_TYPES[array.dtype], array.shape[1]
