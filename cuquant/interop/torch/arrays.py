"""torch tensors as memory, on torch's current stream and allocator. No gradient is kept here."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
import torch

from cuquant.core.arrays import HOST, UINT8, VECTOR_BYTES, Array, DType, Layout, Shape, Spec
from cuquant.core.compiling import is_compiling
from cuquant.core.op import Op
from cuquant.cuda.program import Gpu, Program
from cuquant.interop.gpu_kind import CACHED_PROGRAMS, GpuKind
from cuquant.interop.kind import TRACED, Framework
from cuquant.interop.numpy_arrays import NUMPY
from cuquant.interop.torch import private, recomputation

if not hasattr(torch, "float4_e2m1fn_x2"):
    raise ImportError(f"cuquant needs torch 2.11 or later, and this is {torch.__version__}")

# Tensors whose memory holds their values. Subclasses may be fakes, or wrappers of others.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
TORCH_DTYPES = {np.dtype(getattr(ml_dtypes, name, name)): getattr(torch, name) for name in _NAMES}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_NUMPY_DTYPES[torch.float4_e2m1fn_x2] = UINT8  # two codes to a byte, in our order
_INTEGERS = {1: torch.int8, 2: torch.int16}  # by size, to carry the types that NumPy lacks


@lru_cache(maxsize=CACHED_PROGRAMS)
def _allocations(program: Program) -> list[tuple[Shape, Shape, Any] | None]:
    """The shape, the strides in elements and the dtype of each new result."""

    def steps(shape: Shape) -> Shape:
        return tuple(prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))

    return [
        spec and (spec.shape, steps(spec.shape), TORCH_DTYPES[spec.dtype])
        for spec in program.allocations
    ]


def numpy_dtype(dtype: Any) -> DType:
    if dtype not in _NUMPY_DTYPES:
        raise TypeError(f"cuquant takes no tensors of {dtype}")
    return _NUMPY_DTYPES[dtype]


def _check_memory(tensor: Array) -> None:
    """For a tensor at address 0."""
    if tensor.numel():
        raise ValueError(
            f"a tensor of shape {list(tensor.shape)} has no memory; if its storage was freed, as "
            "sharding and offloading do, bring it back before the call"
        )


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode, such as selective checkpointing, must see each call."""
    return private.is_dispatch_observed() or (private.has_function_mode() and _is_recorded())


def _is_recorded() -> bool:
    """Whether `make_fx` is writing a graph, in which a value that we read would be frozen."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


class TorchArrays(GpuKind, Framework):
    array_type = torch.Tensor

    def call(
        self, op: Op, options: Any, operands: tuple[Array, ...], outs: tuple[Array, ...]
    ) -> Sequence[Array]:
        if not operands[0].is_cuda:
            return NUMPY.call(op, options, operands, outs, owner=self)
        for out in outs:
            if isinstance(out, torch.Tensor):
                self.lend(out, "out", written=True)
        return GpuKind.call(self, op, options, operands, outs)

    def describe(self, array: Array) -> tuple[int, Hashable]:
        if not array.is_cuda:
            return 0, None
        address = array.data_ptr()
        if not address:
            _check_memory(array)
        misalignment = address % VECTOR_BYTES
        return address, (array.shape, array.dtype, array.stride(), misalignment, array.get_device())

    def layout(self, description: Any) -> Layout:
        shape, torch_dtype, steps, misalignment, device = description
        dtype = numpy_dtype(torch_dtype)
        strides = tuple(step * dtype.itemsize for step in steps)
        return Layout(tuple(shape), dtype, strides, misalignment, device)

    def adopt(self, array: Array) -> Array:
        if min(getattr(array, "strides", ()), default=0) < 0:
            raise ValueError("a reversed view cannot join a call on torch tensors: copy it first")
        return torch.from_dlpack(array)

    def gpu(self, device: int) -> Gpu:
        from cuquant.cuda.runtime.launcher import open_gpu

        return open_gpu(device)

    def empty(self, spec: Spec, like: Array) -> tuple[Array, int]:
        tensor = like.new_empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])
        return tensor, tensor.data_ptr()

    def _new_results(self, program: Program, addresses: list[Any], like: Array) -> list[Array]:
        if like.get_device() != private.current_gpu():
            return self.allocate(program.allocations, addresses, like)
        results = []
        for arguments in _allocations(program):
            tensor = arguments and private.empty_on_current_gpu(*arguments)
            results.append(tensor)
            addresses.append(0 if tensor is None else tensor.data_ptr())
        return results

    def run(self, program: Program, addresses: list[Any], like: Array) -> list[Array]:
        results = self._new_results(program, addresses, like)
        stream = private.current_stream(like.get_device())
        if program.scratch_bytes:
            scratch = like.new_empty(program.scratch_bytes, dtype=torch.uint8)
            program.run(addresses, scratch.data_ptr(), stream)
        else:
            program.run(addresses, 0, stream)
        return results

    def device(self, array: Array) -> int:
        if is_compiling() or array.is_meta or private.is_fake(array):
            return TRACED
        if is_watched() and _is_recorded():
            return TRACED
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"cuquant runs on the CPU and on CUDA GPUs, not on {array.device}")
        return array.get_device() if array.is_cuda else HOST

    def address(self, array: Array) -> int | None:
        is_traced = self.device(array) == TRACED or private.is_transform_active()
        return None if is_traced else array.data_ptr()

    def copy(self, array: Array) -> Array:
        return array.clone(memory_format=torch.contiguous_format)

    def to_host(self, array: Array) -> np.ndarray:
        if not private.is_zero_tensor(array) and not array.data_ptr():
            _check_memory(array)
        carrier = _INTEGERS.get(array.itemsize, array.dtype)
        values = array.detach().cpu().resolve_conj().resolve_neg().view(carrier)
        # After `.numpy()` a storage can never be resized, which is how FSDP frees a weight.
        return np.from_dlpack(values).view(numpy_dtype(array.dtype))

    def empty_on_host(self, spec: Spec) -> Array:
        """A tensor that owns its memory, as autograd and torch's operators expect."""
        return torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="cpu")

    def copy_of(self, array: np.ndarray, device: torch.device | str = "cpu") -> Array:
        """Copied as bytes, since `torch.from_numpy` refuses the types of ml_dtypes."""
        tensor = torch.empty(array.shape, dtype=TORCH_DTYPES[array.dtype], device=device)
        if array.size and not tensor.is_meta:
            flat = np.require(array, requirements=("C", "W")).ravel()
            tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(flat.view(np.uint8)))
        return tensor

    def spec(self, array: Array) -> Spec:
        return Spec(tuple(array.shape), numpy_dtype(array.dtype))

    @contextmanager
    def namespace(self, array: Array) -> Iterator[Any]:
        yield torch

    def as_codes(self, array: Array) -> Array:
        is_narrow = array.dtype.is_floating_point and array.dtype.itemsize == 1
        return array.view(torch.uint8) if is_narrow else array

    def lend(self, array: Array, name: str, written: bool) -> Array:
        if self.needs_gradient(array):
            raise ValueError(
                f"{name} needs a gradient, and gets one only if the first operand is a tensor too"
            )
        if written:
            torch.autograd.graph.increment_version(array)  # in case a backward pass has saved it
        return array.detach() if array.requires_grad else array

    def needs_gradient(self, array: Array) -> bool:
        return array.requires_grad and torch.is_grad_enabled()

    def detach(self, array: Array) -> Array:
        return array.detach()

    def variable(self, array: Array) -> Array:
        if is_compiling() or not array.is_inference():
            return array
        with torch.inference_mode(False):  # or no training step could change it
            return array.clone()

    def note_change(self, array: Array) -> None:
        torch.autograd.graph.increment_version(array)  # in case a backward pass has saved it
        recomputation.note_change(array)

    def note_read(self, array: Array) -> None:
        recomputation.note_read(array)

    def astype(self, array: Array, dtype: DType) -> Array:
        return array.to(TORCH_DTYPES[dtype])

    def sum(self, array: Array, axis: int) -> Array:
        return array.sum(axis, dtype=torch.float32)


TENSORS = TorchArrays()
