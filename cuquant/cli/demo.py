"""Quantize a layer, multiply by it, and print the memory, error and time."""

import argparse
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import cuquant as cq
from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.convert.choice import choose
from cuquant.cli import text
from cuquant.cli.devices import Gpu, find_gpu
from cuquant.core import checks
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, ceil_div
from cuquant.core.formats import TARGET_FORMATS
from cuquant.cuda.runtime.plan import TURING
from cuquant.ops.gemm.weights import K_MULTIPLE

GPT_OSS_LAYER = (5760, 2880)  # one expert's gate_up projection
SMALL_LAYER = (256, 2880)
MOST_HOST_VALUES = 2**24  # past this, the host checks evenly spaced rows
TOLERANCE = 2**-7  # of a result's norm: bfloat16's rounding, and the order of accumulation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=TARGET_FORMATS,
        default="mxfp4",
        metavar="NAME",
        help=f"{checks.either(TARGET_FORMATS)} (default: mxfp4)",
    )
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="use this checkpoint's largest weight matrix (default: a seeded layer)",
    )


def run(args: argparse.Namespace) -> None:
    gpu = find_gpu()
    random = np.random.default_rng(0)
    if args.weights:
        name, weight = _largest_matrix(args.weights)
    else:
        shape = GPT_OSS_LAYER if isinstance(gpu, Gpu) else SMALL_LAYER
        name = "seeded normal weights"
        weight = (0.02 * random.standard_normal(shape, np.float32)).astype(BFLOAT16)
    dtype = FLOAT16 if isinstance(gpu, Gpu) and gpu.planned_for == TURING else BFLOAT16
    x = random.standard_normal((1, weight.shape[1]), np.float32).astype(dtype)

    text.field("Layer", f"{name}, {weight.shape[0]} x {weight.shape[1]}, one token")
    if isinstance(gpu, Gpu):
        text.field("Ran on", gpu.name)
        _run_on_gpu(x, weight, args.format)
    else:
        text.field("Ran on", "the host, with the NumPy reference: no GPU kernel ran")
        text.field("No GPU", gpu)
        packed = cq.quantize(weight, args.format)
        _print_cost(x, weight, packed, x @ packed.T)


def _largest_matrix(path: Path) -> tuple[str, np.ndarray]:
    """The largest weight that a matmul can take, unpacked. Of a stack, the first expert."""
    checkpoint = Checkpoint(path)
    for entry in sorted(choose(checkpoint).chosen, key=lambda entry: -entry.nbytes):
        tensor = checkpoint.orientation.as_in_model(entry).load()
        if checkpoint.orientation.unpacks_in_out(entry.name):
            tensor = tensor.mT
        if tensor.ndim not in (2, 3) or 0 in tensor.shape:
            continue
        if isinstance(tensor, cq.QuantizedArray):
            slices = tensor.ndim == 3 and tensor.axis == -1
            weight = cq.dequantize(tensor[:1] if slices else tensor)
        else:
            weight = tensor
        name = entry.name
        if weight.ndim == 3:
            name = f"{name}[0]"
            weight = weight[0]
        if entry.layout:
            name += " (quantized already, and unpacked first)"
        if weight.shape[1] % K_MULTIPLE == 0:
            if not np.isfinite(weight).all():
                raise ValueError(f"{name} holds NaN or infinity")
            return name, weight.copy()
    raise ValueError(f"{path} has no weight matrix whose rows are a multiple of {K_MULTIPLE} long")


def _run_on_gpu(x: np.ndarray, weight: np.ndarray, format: str) -> None:
    from cuquant.cuda.runtime.launcher import cupy

    gpu_x = cupy.asarray(x)
    packed = cq.quantize(cupy.asarray(weight), format)
    y = (gpu_x @ packed.T).get()
    _print_cost(x, weight, packed.get(), y)
    _check_against_host(x, weight, packed.get(), y)
    _print_times(gpu_x, packed, y)


def _host_rows(weight: np.ndarray) -> slice:
    return slice(None, None, ceil_div(weight.size, MOST_HOST_VALUES))


def _relative_error(got: np.ndarray, want: np.ndarray) -> float:
    difference = np.linalg.norm(got.astype(FLOAT64) - want.astype(FLOAT64))
    return float(difference and difference / np.linalg.norm(want.astype(FLOAT64)))


def _print_cost(x: np.ndarray, weight: np.ndarray, q: cq.QuantizedArray, y: np.ndarray) -> None:
    before, after = text.size(weight.nbytes), text.size(q.nbytes)
    saved = 1 - q.nbytes / weight.nbytes
    text.field("Memory", f"{before} in {weight.dtype}, {after} in {q.format}: {saved:.0%} saved")
    rows = _host_rows(weight)
    error = _relative_error(y[:, rows], x.astype(FLOAT32) @ weight[rows].astype(FLOAT32).T)
    text.field("Error", f"{error:.1%} of the result with unquantized weights")


def _check_against_host(
    x: np.ndarray, weight: np.ndarray, q: cq.QuantizedArray, y: np.ndarray
) -> None:
    rows = _host_rows(weight)
    want = cq.quantize(weight, q.format)  # whole, since one scale may cover every row
    if not (np.array_equal(q.data, want.data) and np.array_equal(q.scales, want.scales)):
        raise ValueError("the GPU's quantized bytes differ from the host's")
    want = want[rows]
    error = _relative_error(y[:, rows], x @ want.T)
    if not error <= TOLERANCE:
        raise ValueError(f"the GPU's result differs from the host's by {error:.1e}")
    checked = text.count(len(want), "row")
    text.field("Host check", f"passed on {checked}: the same bytes, and results {error:.1e} apart")


def _print_times(x: Array, q: cq.QuantizedArray, y: np.ndarray) -> None:
    from cuquant.cli.cublas import Cublas
    from cuquant.cuda.runtime import timing

    def copies(nbytes: int) -> range:
        return range(timing.copies_for_cold_cache(nbytes))

    ours = timing.microseconds(
        [partial(cq.linear, x, q.map(lambda part: part.copy())) for _ in copies(q.nbytes)]
    )
    text.field("x @ w.T", f"{ours:.1f} us")
    label = "fp16 cuBLAS" if x.dtype == FLOAT16 else "bf16 cuBLAS"
    try:
        cublas = Cublas()
    except (RuntimeError, OSError):
        text.field(label, "not timed: it is not installed (CuPy's ctk extra has it)")
        return
    with closing(cublas):
        dense = cq.dequantize(q, x.dtype)
        if not _relative_error(cublas.linear(x, dense).get(), y) <= TOLERANCE:
            raise ValueError("cuBLAS gives another result for the same weights")
        theirs = timing.microseconds(
            [partial(cublas.linear, x, dense.copy()) for _ in copies(dense.nbytes)]
        )
    text.field(label, f"{theirs:.1f} us, {theirs / ours:.2f} times as long")
