"""Compiles kernels with `cupy.RawModule` and launches them. Importing this needs CuPy."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from cuquant.cuda.plan import Device, Kernel, Launch
from cuquant.cuda.sources import compile_options

INSTALL_HINT = (
    "install cuquant with its cuda13 extra, as in pip install '.[cuda13]' "
    "(cuda12 for an NVIDIA driver older than 580)"
)

try:
    import cupy
    from cuda.bindings import driver
except ImportError as error:
    raise ImportError(f"cuquant needs CuPy and cuda-bindings on a GPU: {INSTALL_HINT}") from error

OLDEST_ARCHITECTURE = 80
PORTABLE_CLUSTER = 8
HOPPER_NVRTC = (12, 9)  # older ones may refuse -arch=sm_90a beside the -arch that CuPy adds

_get_device, _set_device = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
_launch_kernel = driver.cuLaunchKernelEx
_Attribute = driver.CUlaunchAttributeID
_ALLOW_LARGE_CLUSTERS = (
    driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
)


class CudaGpu:
    def __init__(self, number: int, device: Device) -> None:
        self.number = number
        self.device = device
        self._compiled: dict[tuple[Kernel, int], Any] = {}

    def enter(self) -> int | None:
        previous = _get_device()
        if previous == self.number:
            return None
        _set_device(self.number)
        return previous

    def leave(self, previous: int) -> None:
        _set_device(previous)

    def compile(self, kernels: set[Kernel]) -> None:
        """Side by side, so that a first call waits only for its slowest kernel."""
        keys = {(kernel, self.device.architecture) for kernel in kernels}
        if missing := [key for key in keys if key not in self._compiled]:
            with ThreadPoolExecutor(len(missing)) as pool:
                list(pool.map(self._compile, missing))

    def _compile(self, key: tuple[Kernel, int]) -> None:
        """CuPy keeps the binary on disk for the next process."""
        kernel, architecture = key
        _set_device(self.number)
        options = compile_options(kernel, architecture)
        module = cupy.RawModule(code=kernel.code, options=options, name_expressions=[kernel.name])
        self._compiled.setdefault(key, module.get_function(kernel.name))

    def load(self, launch: Launch, parameters: int) -> Callable[[int], None]:
        compiled = self._compiled[launch.kernel, self.device.architecture]
        with cupy.cuda.Device(self.number):
            function = driver.CUfunction(compiled.kernel.ptr)
            if launch.shared_bytes:
                room = self.device.shared_bytes - compiled.shared_size_bytes
                compiled.max_dynamic_shared_size_bytes = room
            if launch.cluster > PORTABLE_CLUSTER:
                driver.cuFuncSetAttribute(function, _ALLOW_LARGE_CLUSTERS, 1)
        config = self._config(launch)
        last_stream = None

        def queue(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            (status,) = _launch_kernel(config, function, parameters, 0)
            if status:
                if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
                    _set_device(self.number)  # a new thread has no context until it asks for one
                    (status,) = _launch_kernel(config, function, parameters, 0)
                if status:
                    raise RuntimeError(f"cuquant: {status.name} launching {launch.kernel.name}")

        return queue

    def _config(self, launch: Launch) -> Any:
        attributes = []
        if self.device.architecture >= 90:
            # The kernel may start while the one before it drains; `await_inputs` orders the two.
            early = driver.CUlaunchAttribute()
            early.id = _Attribute.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            attributes.append(early)
        if launch.cluster > 1:
            cluster = driver.CUlaunchAttribute()
            cluster.id = _Attribute.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = launch.cluster, 1, 1
            attributes.append(cluster)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


def nvrtc_version() -> tuple[int, int]:
    try:
        return cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        raise RuntimeError(f"cuquant cannot load NVRTC: {INSTALL_HINT}") from error


@cache
def open_gpu(number: int) -> CudaGpu:
    try:
        properties = cupy.cuda.runtime.getDeviceProperties(number)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"cuquant cannot open GPU {number}: it needs an NVIDIA GPU, and a driver as new as "
            f"CuPy's CUDA ({error})"
        ) from error
    has_old_compiler = nvrtc_version() < HOPPER_NVRTC
    architecture = 10 * properties["major"] + properties["minor"]
    if architecture < OLDEST_ARCHITECTURE:
        raise ValueError(
            f"cuquant needs sm_{OLDEST_ARCHITECTURE} or later; GPU {number} is sm_{architecture}"
        )
    if has_old_compiler or os.environ.get("CUQUANT_PORTABLE") == "1":
        architecture = OLDEST_ARCHITECTURE
    shared_bytes = properties["sharedMemPerBlockOptin"]
    return CudaGpu(number, Device(architecture, properties["multiProcessorCount"], shared_bytes))
