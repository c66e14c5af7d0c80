"""CuPy arrays: CuPy's current stream and memory pool."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from cuquant.arrays import VECTOR_BYTES, Array, Spec
from cuquant.cuda.program import Gpu, Program
from cuquant.cuda.runtime import cupy, open_gpu
from cuquant.interop.dlpack import from_dlpack
from cuquant.interop.gpu_kind import GpuKind

_current_stream = cupy.cuda.get_current_stream


class CupyKind(GpuKind):
    array_type = cupy.ndarray

    def describe(self, array: Array) -> tuple[int, Hashable]:
        memory = array.data
        address = memory.ptr
        misalignment = address % VECTOR_BYTES
        return address, (array.shape, array.dtype, array.strides, misalignment, memory.device_id)

    def adopt(self, array: Array) -> Array:
        return array if isinstance(array, cupy.ndarray) else from_dlpack(array)

    def gpu(self, device: int) -> Gpu:
        return open_gpu(device)

    def empty(self, spec: Spec, like: Array) -> tuple[Array, int]:
        array = cupy.ndarray(*spec)
        return array, array.data.ptr

    def launch(self, program: Program, addresses: list[Any], like: Array) -> None:
        stream = _current_stream()
        if not program.scratch_bytes:
            program.run(addresses, 0, stream.ptr)
        elif stream.is_capturing():
            # The pool would hand this memory out again while the graph still uses it.
            scratch = cupy.cuda.runtime.mallocAsync(program.scratch_bytes, stream.ptr)
            try:
                program.run(addresses, scratch, stream.ptr)
            finally:
                cupy.cuda.runtime.freeAsync(scratch, stream.ptr)
        else:
            memory = cupy.cuda.alloc(program.scratch_bytes)
            program.run(addresses, memory.ptr, stream.ptr)

    def device(self, array: Array) -> int:
        return array.data.device_id

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()


CUPY = CupyKind()
