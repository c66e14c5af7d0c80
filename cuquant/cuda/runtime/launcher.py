"""Compiles kernels with `cupy.RawModule` and launches them. Importing this needs CuPy."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from threading import Thread
from typing import Any

from cuquant.cuda.runtime.plan import PORTABLE_CLUSTER, TURING, WARP, Device, Kernel, Launch
from cuquant.cuda.runtime.sources import compile_options

INSTALL_HINT = (
    "install cuquant with its cuda13 extra, as in pip install '.[cuda13]' "
    "(cuda12 for an NVIDIA driver older than 580)"
)

try:
    import cupy
    from cuda.bindings import driver
except ImportError as error:
    raise ImportError(f"cuquant needs CuPy and cuda-bindings on a GPU: {INSTALL_HINT}") from error

PORTABLE_ARCHITECTURE = 80  # whose kernels every later GPU can run
LARGEST_CLUSTER = 16  # of any GPU
HOPPER_NVRTC = (12, 9)  # older ones may refuse -arch=sm_90a beside the -arch that CuPy adds

_get_device, _set_device = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
_launch_kernel = driver.cuLaunchKernelEx
_Attribute = driver.CUlaunchAttributeID
_ALLOW_LARGE_CLUSTERS = (
    driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
)


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    """What a function of the driver gives, if anything."""
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"cuquant: {status.name} from {function.__name__}")
    return results[0] if results else None


@cache
def _primary_context(number: int) -> Any:
    return _checked(driver.cuDevicePrimaryCtxRetain, _checked(driver.cuDeviceGet, number))


def _push_context(number: int) -> None:
    """Setting the device, and then setting the old one again, would create a context on that."""
    _checked(driver.cuCtxPushCurrent, _primary_context(number))


@contextmanager
def _on_gpu(number: int) -> Iterator[None]:
    _push_context(number)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class CudaGpu:
    def __init__(self, number: int, device: Device) -> None:
        self.number = number
        self.device = device
        self._compiled: dict[tuple[Kernel, int], Any] = {}

    def enter(self) -> bool:
        if _get_device() == self.number:
            return False
        _push_context(self.number)
        return True

    def leave(self) -> None:
        driver.cuCtxPopCurrent()

    def compile(self, kernels: set[Kernel]) -> None:
        """Side by side, so that a first call waits only for its slowest kernel."""
        keys = {(kernel, self.device.architecture) for kernel in kernels}
        threads = []
        # Once the main thread has ended, a pool takes no work, and some Pythons start no thread.
        with suppress(RuntimeError):
            for key in keys.difference(self._compiled):
                thread = Thread(target=self._try_to_compile, args=(key,))
                thread.start()
                threads.append(thread)
        for thread in threads:
            thread.join()
        for key in keys.difference(self._compiled):
            with _on_gpu(self.number):
                self._compile(key)

    def _try_to_compile(self, key: tuple[Kernel, int]) -> None:
        with suppress(Exception):  # the caller compiles what is left, and gets the error itself
            _set_device(self.number)
            self._compile(key)

    def _compile(self, key: tuple[Kernel, int]) -> None:
        self._compiled.setdefault(key, self.build(*key))

    @staticmethod
    def build(kernel: Kernel, architecture: int) -> Any:
        """CuPy keeps the binary on disk for the next process."""
        options = compile_options(kernel, architecture)
        module = cupy.RawModule(code=kernel.code, options=options, name_expressions=[kernel.name])
        return module.get_function(kernel.name)

    def load(self, launch: Launch, parameters: int) -> Callable[[int], None]:
        compiled = self._compiled[launch.kernel, self.device.architecture]
        with _on_gpu(self.number):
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


def _largest_cluster(number: int, shared_bytes: int) -> int:
    """The driver tells this only of a kernel. Here each block fills a multiprocessor."""
    with _on_gpu(number):
        probe = cupy.RawKernel('extern "C" __global__ void probe() {}', "probe")
        probe.max_dynamic_shared_size_bytes = shared_bytes
        function = driver.CUfunction(probe.kernel.ptr)
        _checked(driver.cuFuncSetAttribute, function, _ALLOW_LARGE_CLUSTERS, 1)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = LARGEST_CLUSTER, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = WARP, 1, 1
        config.sharedMemBytes = shared_bytes
        return max(_checked(driver.cuOccupancyMaxPotentialClusterSize, function, config), 1)


def _warn_of_old_compiler(number: int, architecture: int) -> None:
    found, needed = ("{}.{}".format(*version) for version in (nvrtc_version(), HOPPER_NVRTC))
    warnings.warn(
        f"cuquant: NVRTC {found} is older than {needed}, so GPU {number} (sm_{architecture}) gets "
        f"the slower kernels of sm_{PORTABLE_ARCHITECTURE}; {INSTALL_HINT}",
        RuntimeWarning,
        stacklevel=1,
    )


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
    if architecture < TURING:
        raise ValueError(f"cuquant needs sm_{TURING} or later; GPU {number} is sm_{architecture}")
    if os.environ.get("CUQUANT_PORTABLE") == "1":
        architecture = min(architecture, PORTABLE_ARCHITECTURE)
    elif has_old_compiler and architecture > PORTABLE_ARCHITECTURE:
        if architecture >= 89:
            _warn_of_old_compiler(number, architecture)
        architecture = PORTABLE_ARCHITECTURE
    shared_bytes = properties["sharedMemPerBlockOptin"]
    cluster = _largest_cluster(number, shared_bytes) if architecture >= 90 else 1
    device = Device(architecture, properties["multiProcessorCount"], shared_bytes, cluster)
    return CudaGpu(number, device)
