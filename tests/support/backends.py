"""The places where a test body runs."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np

from cuquant import QuantizedArray
from cuquant.core.arrays import UINT8, VECTOR_BYTES
from cuquant.interop import gpu_kind
from cuquant.interop.numpy_arrays import layout_of
from tests.simulator import SIMULATED, SimulatedArray, allocate
from tests.support.sketch import DEVICES, H100, SMALL_GPU

NAN_BYTE = 0xFF  # as a value and as a scale, so that reads between the elements of a view show


@cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


class Backend:
    is_gpu = False

    def put(self, array):
        """A copy on this back end, with the same strides and misalignment. None stays None."""
        if array is None:
            return None
        if isinstance(array, QuantizedArray):
            return array.map(self.put)
        array = np.asarray(array)
        low, high = layout_of(array).extent if array.size else (0, 0)
        offset = (array.ctypes.data + low) % VECTOR_BYTES - low if array.size else 0
        memory = allocate(offset + high, NAN_BYTE)
        values = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
        values[...] = array
        return self.view(self.upload(memory), values, offset)

    def upload(self, memory):
        """Aligned bytes, on this back end."""
        return memory

    def view(self, memory, like, offset):
        """An array over bytes that were uploaded, with the shape, dtype and strides of `like`."""
        return np.ndarray(like.shape, like.dtype, memory, offset, like.strides)

    @contextmanager
    def active(self):
        yield self

    def dirty(self, byte):
        """Make memory that is allocated next start out as `byte`."""


class Simulator(Backend):
    def __init__(self, device):
        self.device = device

    def upload(self, memory):
        return SimulatedArray(memory, SIMULATED.number_of(self.device))

    def view(self, memory, like, offset):
        return SimulatedArray(super().view(memory.values, like, offset), memory.device)

    def dirty(self, byte):
        SIMULATED.stale_byte = byte


class Gpu(Backend):
    """GPU 0, planned for as it is, or as if it were `device`. An older one gets its own PTX."""

    is_gpu = True

    def __init__(self, device=None):
        self._pretend = device

    @property
    def device(self):
        from cuquant.cuda.runtime.launcher import open_gpu

        return self._pretend or open_gpu(0).device

    def upload(self, memory):
        import cupy

        return cupy.asarray(memory)

    def view(self, memory, like, offset):
        import cupy

        return cupy.ndarray(like.shape, like.dtype, memory.data + offset, like.strides)

    @contextmanager
    def active(self):
        from cuquant.cuda.runtime.launcher import open_gpu
        from tests.support.ptx import load_as_ptx

        if not self._pretend:
            yield self
            return
        gpu = open_gpu(0)
        is_older = self._pretend.architecture < gpu.device.architecture
        build = load_as_ptx if is_older else gpu.build
        with mock.patch.multiple(gpu, device=self._pretend, build=build):
            gpu_kind.prepare.cache_clear()
            try:
                yield self
            finally:
                gpu_kind.prepare.cache_clear()

    def dirty(self, byte):
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()
        cupy.full(64 << 20, byte, UINT8)


BACKENDS = {
    "reference": Backend(),
    "simulator": Simulator(H100),
    "gpu": Gpu(),
    # An sm_80 with 20 multiprocessors and 99 KiB of shared memory: every portable path.
    "small-simulator": Simulator(SMALL_GPU),
    "small-gpu": Gpu(SMALL_GPU),
    "turing-simulator": Simulator(DEVICES[75]),
    "turing-gpu": Gpu(DEVICES[75]),
}
