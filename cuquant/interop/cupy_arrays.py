"""CuPy arrays: CuPy's current stream and memory pool."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cuquant.core.arrays import VECTOR_BYTES, Array, Spec, round_up
from cuquant.cuda.plan import SCRATCH_ALIGNMENT
from cuquant.cuda.program import Gpu, Program
from cuquant.cuda.runtime import cupy, open_gpu
from cuquant.interop.dlpack import from_dlpack
from cuquant.interop.gpu_kind import GpuKind

MOST_CARRIED_BYTES = 2**16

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

    def run(self, program: Program, addresses: list[Any], like: Array) -> list[Array]:
        if 0 < program.scratch_bytes <= MOST_CARRIED_BYTES and _current_stream().is_capturing():
            first, *others = program.allocations or [None]
            if first is not None:
                return self._run_carrying_scratch(program, addresses, first, others)
        return super().run(program, addresses, like)

    def _run_carrying_scratch(
        self, program: Program, addresses: list[Any], first: Spec, others: list[Spec | None]
    ) -> list[Array]:
        """A graph's own allocations keep its kernels from overlapping, which short calls feel.

        A result has to outlive the graph anyway, so the scratch goes behind the first.
        """
        offset = round_up(first.nbytes, SCRATCH_ALIGNMENT)
        memory = cupy.cuda.alloc(offset + program.scratch_bytes)
        results = [cupy.ndarray(*first, memory), *(spec and cupy.ndarray(*spec) for spec in others)]
        addresses += [0 if result is None else result.data.ptr for result in results]
        program.run(addresses, memory.ptr + offset, _current_stream().ptr)
        return results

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

    @contextmanager
    def namespace(self, array: Array) -> Iterator[Any]:
        with array.device:
            yield cupy

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()


CUPY = CupyKind()
