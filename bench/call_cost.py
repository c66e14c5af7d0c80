"""The host time of small calls beside a framework's own, and the time spent compiling."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import cupy

import cuquant as cq
from bench.harness import normal
from cuquant.core.arrays import FLOAT32

CALLS = 500  # too few to fill the launch queue
ROUNDS = 15

FIRST_CALL = """
import time, cupy, ml_dtypes, numpy, cuquant as cq
x = cupy.asarray(numpy.ones((8, 64), ml_dtypes.bfloat16))
start = time.perf_counter()
q = cq.quantize(x, "mxfp4")
middle = time.perf_counter()
cq.linear(x, q)
end = time.perf_counter()
shapes = ((2048, 64), ml_dtypes.bfloat16), ((2048, 1), "i4"), ((2048, 1), "f4")
routed = [cupy.asarray(numpy.zeros(*shape)) for shape in shapes]
halves = (cupy.asarray(numpy.zeros((2, rows, 64), ml_dtypes.bfloat16)) for rows in (128, 64))
experts = [cq.quantize(half, "mxfp4") for half in halves]
before = time.perf_counter()
cq.moe(*routed, *experts)
print(f"quantize {middle - start:.2f} s, linear {end - middle:.2f} s", end=" ")
print(f"and a large moe, the slowest, {time.perf_counter() - before:.2f} s")
"""

# As a server meets them: the largest batch first, and then the others.
NEW_BATCH_SIZES = """
import sys, time, cupy, ml_dtypes, numpy, cuquant as cq
x = cupy.asarray(numpy.zeros((4096, 4096), ml_dtypes.bfloat16))
w = cq.quantize(cupy.asarray(numpy.zeros((14336, 4096), ml_dtypes.bfloat16)), sys.argv[1])
def seconds(tokens):
    start = time.perf_counter()
    cq.linear(x[:tokens], w)
    return time.perf_counter() - start
seconds(4096)
times = map(seconds, [*range(1, 512), *range(512, 4096, 16)])
print(sum(each for each in times if each > 0.05))  # the others only planned
"""
STALLED_FORMATS = ("mxfp4", "nvfp4", "int4", "nf4", "fp8_e4m3")


def host_microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The best round of each call. Calls take turns, so that all meet the same clock speeds."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            cupy.cuda.Device().synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            best[name] = min(best[name], 1e6 * (time.perf_counter() - start) / CALLS)
    return best


def cupy_calls() -> dict[str, Callable[[], Any]]:
    wide, x, bias = normal((4, 256), FLOAT32), normal((4, 256)), normal((4,))
    q = cq.quantize(x, "mxfp4")
    return {
        "cupy.tanh": lambda: cupy.tanh(wide),
        "gelu": lambda: cq.gelu(x),
        "softmax": lambda: cq.softmax(x),
        "hadamard": lambda: cq.hadamard(x, 0.0625),
        "swiglu to mxfp8": lambda: cq.swiglu(x, quantize="mxfp8"),
        "quantize mxfp4": lambda: cq.quantize(x, "mxfp4"),
        "quantize fp8_e4m3": lambda: cq.quantize(x, "fp8_e4m3"),
        "quantize with options": lambda: cq.quantize(x, "int8", block="row"),
        "dequantize": lambda: cq.dequantize(q),
        "fake_quantize": lambda: cq.fake_quantize(x, "mxfp4"),
        "linear": lambda: cq.linear(x, q, bias),
    }


def torch_calls() -> dict[str, Callable[[], Any]]:
    import torch

    x, bias = torch.from_dlpack(normal((4, 256))), torch.from_dlpack(normal((4,)))
    leaf = x.clone().requires_grad_()
    q = cq.quantize(x, "mxfp4")
    return {
        "torch's gelu": lambda: torch.nn.functional.gelu(x),
        "gelu": lambda: cq.gelu(x),
        "softmax": lambda: cq.softmax(x),
        "hadamard": lambda: cq.hadamard(x, 0.0625),
        "quantize mxfp4": lambda: cq.quantize(x, "mxfp4"),
        "swiglu to mxfp8": lambda: cq.swiglu(x, quantize="mxfp8"),
        "dequantize": lambda: cq.dequantize(q),
        "linear": lambda: cq.linear(x, q, bias),
        "gelu, recording a gradient": lambda: cq.gelu(leaf),
    }


def _output_with_cache(cache: str, script: str, *arguments: str) -> str:
    environment = {**os.environ, "CUPY_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, env=environment, text=True).strip()


def stall_seconds(format: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return float(_output_with_cache(cache, NEW_BATCH_SIZES, format))


def measure() -> dict[str, Any]:
    costs = {"CuPy": host_microseconds(cupy_calls())}
    if find_spec("torch"):
        costs["torch"] = host_microseconds(torch_calls())
    with tempfile.TemporaryDirectory() as cache:
        first_calls = {
            when: _output_with_cache(cache, FIRST_CALL)
            for when in ("with an empty cache", "in the next process")
        }
    with ThreadPoolExecutor(len(STALLED_FORMATS)) as pool:
        stalls = dict(zip(STALLED_FORMATS, pool.map(stall_seconds, STALLED_FORMATS), strict=True))
    return {"call_cost": costs, "first_call": first_calls, "stalls": stalls}
