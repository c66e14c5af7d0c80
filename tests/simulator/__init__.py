"""A GPU that is not there: a kind of array whose kernels are the real sources, run on the CPU.

It checks indexing, tails, packing, alignment and stray writes. It cannot check PTX, races or speed.
"""

import ctypes
import platform
import shutil
import threading
from dataclasses import dataclass

import numpy as np

from cuquant.core.arrays import UINT8, VECTOR_BYTES
from cuquant.cuda.params import pack_field
from cuquant.cuda.plan import Device
from cuquant.interop import KINDS
from cuquant.interop.gpu_kind import GpuKind
from tests.simulator.build import build_kernel, scheduler
from tests.simulator.tensor_maps import simulated_tensor_maps
from tests.sketch import check_limits

AVAILABLE = (platform.system(), platform.machine()) == ("Linux", "x86_64") and shutil.which("g++")
GUARD_BYTES = 256
GUARD = 0xFF  # NaN as a value and as a scale, so that stray reads show too

_one_launch = threading.Lock()


class Allocation:
    def __init__(self, size, fill):
        self._all = np.full(size + 3 * GUARD_BYTES, GUARD, UINT8)
        self._start = GUARD_BYTES + -self._all.ctypes.data % GUARD_BYTES
        self.bytes = self._all[self._start : self._start + size]
        self.bytes[:] = fill
        self.address = self._all.ctypes.data + self._start

    def check(self):
        assert (self._all[: self._start] == GUARD).all(), "a write before a buffer"
        assert (self._all[self._start + self.bytes.size :] == GUARD).all(), "a write past a buffer"


class SimulatedArray:
    """Enough of an array to make views. Nothing computes on it but kernels."""

    def __init__(self, values, allocation, device):
        self.values, self.allocation, self.device = values, allocation, device
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def _view(self, values):
        assert not values.size or np.may_share_memory(values, self.values)
        return SimulatedArray(values, self.allocation, self.device)

    def __getitem__(self, key):
        return self._view(self.values[key])

    def __len__(self):
        return len(self.values)

    def reshape(self, *shape):
        return self._view(self.values.reshape(*shape))

    def view(self, dtype):
        return self._view(self.values.view(dtype))

    def get(self):
        return self.values.copy()

    def __dlpack__(self, **options):
        raise BufferError("simulated memory stays in the simulator")


@dataclass
class SimulatedGpu:
    device: Device

    def enter(self):
        return False

    def compile(self, kernels):
        pass

    def load(self, launch, parameters):
        check_limits(self.device, launch)
        library = build_kernel(launch.kernel, self.device.architecture)
        sizes = (ctypes.c_int * 64)()
        declared = sizes[: library.parameter_sizes(sizes)]
        planned = [pack_field(parameter).size for parameter in launch.parameters]
        assert planned == declared, f"parameter sizes of {launch.kernel.name}"
        shape = (ctypes.c_uint * 6)(*launch.grid, *launch.block)

        def run(stream):
            with _one_launch:
                error = scheduler().run_grid(
                    library.run_thread, parameters, shape, launch.cluster, launch.shared_bytes
                )
            assert error is None, f"{error.decode()} in {launch.kernel.name}"

        return run


class SimulatedKind(GpuKind):
    array_type = SimulatedArray

    def __init__(self):
        self.devices = []
        self.stale_byte = 0xA5  # what new memory holds

    def number_of(self, device):
        if device not in self.devices:
            self.devices.append(device)
        return self.devices.index(device)

    def call(self, op, options, operands, outs):
        results = super().call(op, options, operands, outs)
        for array in (*operands, *results):
            if isinstance(array, SimulatedArray):
                array.allocation.check()
        return results

    def describe(self, array):
        address, values = array.values.ctypes.data, array.values
        return address, (*self.spec(array), values.strides, address % VECTOR_BYTES, array.device)

    def adopt(self, array):
        return array

    def gpu(self, device):
        return SimulatedGpu(self.devices[device])

    def empty(self, spec, like):
        allocation = Allocation(spec.nbytes, self.stale_byte)
        values = allocation.bytes.view(spec.dtype).reshape(spec.shape)
        return SimulatedArray(values, allocation, like.device), allocation.address

    def launch(self, program, addresses, like):
        scratch = Allocation(program.scratch_bytes, self.stale_byte)
        with simulated_tensor_maps():
            program.run(addresses, scratch.address, 0)
        scratch.check()

    def device(self, array):
        return array.device

    def to_host(self, array):
        return array.get()


SIMULATED = KINDS[SimulatedArray] = SimulatedKind()
