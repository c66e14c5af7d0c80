"""Print versions, the GPU and the kernel path chosen for it, or what to install."""

import argparse
import platform
from importlib import metadata

import cuquant
from cuquant.cli import text
from cuquant.cli.devices import Gpu, find_gpu
from cuquant.cuda.gemm.tilings import HOPPER

PACKAGES = (
    *("numpy", "ml_dtypes", "safetensors"),
    *("cupy", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings"),
    *("torch", "jax", "transformers", "peft", "vllm", "gguf", "matplotlib"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> None:
    text.field("cuquant", cuquant.__version__)
    text.field("Python", platform.python_version())
    for package in PACKAGES:
        for installed in list(metadata.distributions(name=package))[:1]:
            text.field(package, installed.version)

    gpu = find_gpu()
    if isinstance(gpu, Gpu):
        _print_gpu(gpu)
    else:
        text.field("GPU", f"none to use: {gpu}")
        text.field("Kernels", "none; host arrays run the NumPy reference")


def _print_gpu(gpu: Gpu) -> None:
    from cuquant.cuda.runtime.launcher import cupy, nvrtc_version

    driver = cupy.cuda.runtime.driverGetVersion()
    text.field("Driver", f"CUDA {driver // 1000}.{driver % 1000 // 10}")
    text.field("NVRTC", "{}.{}".format(*nvrtc_version()))
    text.field("GPU", f"{gpu.name}, sm_{gpu.architecture}, {text.size(gpu.memory)}")
    if gpu.planned_for == HOPPER:
        text.field("Kernels", "the sm_90 path (CUQUANT_PORTABLE=1 selects the portable one)")
    else:
        text.field("Kernels", "the portable mma.sync path")
