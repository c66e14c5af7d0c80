"""A plan made ready to run: kernels loaded, and parameters packed but for their addresses."""

import ctypes
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

from cuquant.core.arrays import HOST, VECTOR_BYTES, Layout, Spec
from cuquant.core.checks import blame
from cuquant.core.op import Op, Operand, OverlapCheck
from cuquant.cuda.elementwise import copy
from cuquant.cuda.runtime.params import Buffer, Derived, pack_fields
from cuquant.cuda.runtime.plan import Device, Kernel, Launch, Plan

_RESULT = Operand("out", mutated=True, alignment=VECTOR_BYTES)


class Gpu(Protocol):
    """Something that runs kernels."""

    device: Device

    def compile(self, kernels: set[Kernel]) -> None:
        """Get these ready for `load`."""

    def load(self, launch: Launch, parameters: int) -> Callable[[int], None]:
        """A function that queues `launch` on a stream. `parameters` is the address of a void**."""

    def enter(self) -> bool:
        """Make this GPU current. True if another was, which `leave` then restores."""

    def leave(self) -> None: ...


def make_plan(
    device: Device,
    op: Op,
    options: Any,
    layouts: Sequence[Layout | None],
    results: Sequence[Spec | None],
) -> Plan:
    """Plan `op` between the copies that make its arrays dense and aligned.

    `layouts` are the operands', then those of any outs.
    """
    fresh = results[len(layouts) - len(op.operands) :]
    plan = Plan(device, len(layouts) + len(fresh))
    buffers: list[Buffer | None] = []
    write_backs = []
    for slot, layout in enumerate(layouts):
        is_out = slot >= len(op.operands)
        operand = _RESULT._replace(strided=op.strided_out) if is_out else op.operands[slot]
        if layout is None:
            buffers.append(None)
            continue
        view = Buffer(slot, *layout.spec, layout.device == HOST, layout.misalignment)
        alignment = max(operand.alignment, layout.dtype.itemsize)
        is_aligned = layout.misalignment % alignment == 0
        if view.on_host or (is_aligned and layout.is_dense):
            buffers.append(view)
        elif is_aligned and operand.strided and layout.has_dense_rows(alignment):
            buffers.append(replace(view, view_strides=layout.strides))
        else:
            dense = plan.scratch(*layout.spec)
            if not is_out:
                copy.gather(plan, view, layout, dense)
            if operand.mutated:
                write_backs.append((dense, view, layout))
            buffers.append(dense)
    buffers += [spec and Buffer(slot, *spec) for slot, spec in enumerate(fresh, len(layouts))]

    op.plan(plan, options, *buffers)
    for write_back in write_backs:
        copy.scatter(plan, *write_back)
    return plan


@lru_cache(maxsize=1024)
def _choices_so_far(device: Device, family_key: Hashable) -> set[frozenset[Kernel]]:
    return set()


def _kernels_to_compile(plan: Plan) -> set[Kernel]:
    """A second choice from one family shows that sizes vary, as they do in a server.

    The whole family is then compiled side by side, which costs one wait in place of many.
    """
    needed = {launch.kernel for launch in plan.launches}
    if plan.family is None:
        return needed
    choices = _choices_so_far(plan.device, plan.family.key)
    is_second = len(choices) == 1 and frozenset(needed) not in choices
    choices.add(frozenset(needed))
    return needed | plan.family.kernels() if is_second else needed


class Step:
    """One launch. Its parameter block is reused, so a lock covers filling it and launching."""

    def __init__(self, gpu: Gpu, launch: Launch) -> None:
        packing, offsets = pack_fields(launch.parameters)
        self._pack_into = struct.Struct("=" + packing.format).pack_into
        self._values = list(packing.leaves)
        leaves = list(enumerate(packing.leaves))
        self._pointers = [(at, leaf.slot) for at, leaf in leaves if isinstance(leaf, Buffer)]
        self._derived = [(at, leaf) for at, leaf in leaves if isinstance(leaf, Derived)]
        self._block = ctypes.create_string_buffer(packing.size)
        start = ctypes.addressof(self._block)
        self._table = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self._launch = gpu.load(launch, ctypes.addressof(self._table))
        self._lock = threading.Lock()

    def run(self, addresses: list[Any], stream: int) -> None:
        values = self._values
        with self._lock:
            for position, slot in self._pointers:
                values[position] = addresses[slot]
            for position, field in self._derived:
                values[position] = field.make(addresses[field.buffer.slot])
            self._pack_into(self._block, 0, *values)
            self._launch(stream)


class Program:
    def __init__(
        self,
        gpu: Gpu,
        op: Op,
        options: Any,
        layouts: Sequence[Layout | None],
        results: Sequence[Spec | None],
        *,
        pending: set[Kernel] | None = None,
    ) -> None:
        """Given `pending`, it adds its kernels there instead of compiling them, and runs none."""
        with blame(op.name):
            plan = make_plan(gpu.device, op, options, layouts, results)
        self.gpu = gpu
        self.allocations = results[len(layouts) - len(op.operands) :]
        self.scratch_bytes = plan.scratch_bytes
        self.check_overlap = OverlapCheck(op, layouts)
        self.scratch_spans = plan.scratch_spans
        self._scratch_offsets = [span.start for span in plan.scratch_spans]
        self._steps = []
        if pending is None:
            gpu.compile(_kernels_to_compile(plan))
            self._steps = [Step(gpu, launch) for launch in plan.launches]
        else:
            pending.update(launch.kernel for launch in plan.launches)

    def run(self, addresses: list[Any], scratch: int, stream: int) -> None:
        """`addresses` are the operands' (arrays, for host values), then the results'."""
        for offset in self._scratch_offsets:
            addresses.append(scratch + offset)
        for step in self._steps:
            step.run(addresses, stream)
