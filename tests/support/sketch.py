"""Arrays with a shape and no memory. A call on them is planned, and nothing runs."""

from dataclasses import dataclass
from math import prod

import numpy as np

from cuquant.core.arrays import Spec
from cuquant.cuda.elementwise import drivers
from cuquant.cuda.runtime.plan import WARP, Device
from cuquant.interop.gpu_kind import GpuKind
from cuquant.interop.registry import KINDS

H100 = Device(90, 132, 227 * 1024, 16)
SMALL_GPU = Device(80, 20, 99 * 1024)
DEVICES = {
    75: Device(75, 40, 64 * 1024),
    80: Device(80, 108, 163 * 1024),
    89: Device(89, 128, 99 * 1024),
    90: H100,
    100: Device(100, 148, 227 * 1024, 16),
    120: Device(120, 170, 99 * 1024, 8),
}


def check_limits(device, launch):
    name = launch.kernel.name
    assert launch.grid[0] < 2**31 and max(launch.grid[1:]) < 2**16, f"the grid of {name}"
    assert prod(launch.block) <= 1024, f"the block of {name}"
    if name.startswith("rows<"):
        assert prod(launch.block) <= drivers.MAX_THREADS, f"the launch bounds of {name}"
    assert launch.block[0] % WARP == 0, f"lane_index() is wrong in the block of {name}"
    assert launch.shared_bytes <= device.shared_bytes, f"the shared memory of {name}"
    assert launch.cluster <= device.largest_cluster, f"the cluster of {name}"
    assert launch.grid[0] % launch.cluster == 0, f"the cluster of {name}"


@dataclass
class Sketch:
    shape: tuple
    dtype: np.dtype
    planner: "Planner"

    def __dlpack__(self, **options):
        raise BufferError("a sketch has no memory")


class Planner(GpuKind):
    """Makes sketches, and collects the launches and scratch memory of the calls made on them."""

    array_type = Sketch

    def __init__(self, device=H100):
        self._gpu = RecordingGpu(device, [])
        self.launches = self._gpu.launches
        self.scratch_bytes = 0

    def __call__(self, shape, dtype):
        return Sketch(tuple(shape), np.dtype(dtype), self)

    def call(self, op, options, operands, outs):
        return GpuKind.call(operands[0].planner, op, options, operands, outs)

    def describe(self, array):
        # Far apart and aligned, so that no two overlap.
        return id(array) << 48, (*self.spec(array), self.spec(array).dense_strides, 0, 0)

    def adopt(self, array):
        return array

    def gpu(self, device):
        return self._gpu

    def empty(self, spec: Spec, like):
        return self(*spec), 0

    def run(self, program, addresses, like):
        self.scratch_bytes = max(self.scratch_bytes, program.scratch_bytes)
        return self.allocate(program.allocations, addresses, like)

    def device(self, array):
        return 0

    def to_host(self, array):
        raise AssertionError("a call copied to the host")


@dataclass
class RecordingGpu:
    device: Device
    launches: list

    def enter(self):
        return False

    def compile(self, kernels):
        pass

    def load(self, launch, parameters):
        check_limits(self.device, launch)
        self.launches.append(launch)


KINDS[Sketch] = Planner()
