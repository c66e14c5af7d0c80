"""Finds out whether a command can use a GPU."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    architecture: int
    memory: int
    planned_for: int  # the architecture whose kernels it gets


def find_gpu() -> Gpu | str:
    """The first GPU, or why there is none to use."""
    try:
        from cuquant.cuda.runtime import cupy, open_gpu

        planned_for = open_gpu(0).device.architecture
    except (ImportError, RuntimeError, ValueError) as error:
        return " ".join(str(error).split())
    properties = cupy.cuda.runtime.getDeviceProperties(0)
    architecture = 10 * properties["major"] + properties["minor"]
    return Gpu(properties["name"].decode(), architecture, properties["totalGlobalMem"], planned_for)
