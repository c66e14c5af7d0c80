"""Finds a model's stacks of blocks, and records their arguments so that they can run one at a time.

A stack is a chain if each block takes what the one before it returns, beside arguments that do not
depend on any block, such as masks. Blocks may also share a mapping, as Gemma 4's do for keys and
values. That a stack is a chain is a guess, which `matches_model` checks.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from cuquant.nn.calibration.calls import Call, Stop, cloned, first_of, replaced

Stack = list[torch.nn.Module]


@dataclass(frozen=True)
class Returned:
    """Stands for one of the results of the block before."""

    index: int


@dataclass(frozen=True, eq=False)
class Shared:
    """Stands for a mapping that the blocks may write to."""

    initial: Any


class Stream(NamedTuple):
    """What one batch carries from block to block, in the original model or the quantized one."""

    results: tuple[Any, ...] = ()
    mappings: dict[Shared, Any] = {}  # noqa: RUF012 (it is copied, and never changed)

    def bind(self, call: Call) -> tuple[Call, dict[Shared, Any]]:
        """A call that can run, with copies that the block may change, and its mappings."""
        mappings = {key: copy.copy(mapping) for key, mapping in self.mappings.items()}

        def bound(value: Any) -> Any:
            if isinstance(value, Shared):
                return mappings.setdefault(value, copy.copy(value.initial))
            return cloned(self.results[value.index] if isinstance(value, Returned) else value)

        return call.each(bound), mappings

    @staticmethod
    def after(output: Any, mappings: dict[Shared, Any]) -> "Stream":
        return Stream(_as_tuple(output), mappings)


def find_stacks(model: torch.nn.Module) -> Iterator[Stack]:
    """The outermost lists of modules that can be called."""
    if isinstance(model, torch.nn.ModuleList) and all(map(_has_forward, model)):
        if len(model):
            yield list(model)
        return
    for child in model.children():
        yield from find_stacks(child)


def record_calls(model: torch.nn.Module, stack: Stack, sample: Call) -> list[Call | None] | None:
    """Each block's call, or None for a block that `sample` skips. None if they make no chain.

    Only the first block that is called runs, and its results stand in for the others'.
    """
    calls: list[Call | None] = [None] * len(stack)
    outputs: list[Any] = []
    shared: dict[int, tuple[Any, Shared]] = {}  # by id, which holding the mapping keeps unique
    is_chain = len(set(stack)) == len(stack)

    def recorded(value: Any) -> Any:
        if isinstance(value, dict | UserDict):
            return shared.setdefault(id(value), (value, Shared(copy.copy(value))))[1]
        for index, result in enumerate(_as_tuple(outputs[0]) if outputs else ()):
            if _is_alias(value, result):
                return Returned(index)
        return value

    def record(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal is_chain
        call = Call(args, kwargs).each(recorded)
        takes_a_result = any(isinstance(value, Returned) for value in call.values)
        if outputs and (any(calls[index:]) or not takes_a_result):
            is_chain = False
            raise Stop
        calls[index] = call
        if index == len(stack) - 1:
            raise Stop
        if not outputs:  # on copies, since a block may change its hidden state in place
            given = Call(args, kwargs).each(lambda x: x.clone() if torch.is_tensor(x) else x)
            outputs.append(forward(*given.args, **given.kwargs))
        return outputs[0]

    with ExitStack() as patches, suppress(Stop):
        for index, block in enumerate(stack):
            patches.enter_context(replaced(block, "forward", partial(record, index, block.forward)))
        sample.run(model)
    return calls if is_chain else None


def matches_model(
    model: torch.nn.Module, stack: Stack, sample: Call, calls: Collection[Call | None]
) -> bool:
    """Whether the recorded calls, run in turn, give what the stack gives inside the model."""
    steps = [(block, call) for block, call in zip(stack, calls, strict=True) if call]
    found = []

    def stop(module: torch.nn.Module, args: Any, output: Any) -> None:
        found.append(first_of(output))
        raise Stop

    with steps[-1][0].register_forward_hook(stop), suppress(Stop):
        sample.run(model)
    stream = Stream()
    try:
        for block, call in steps:
            bound, mappings = stream.bind(call)
            stream = Stream.after(bound.run(block), mappings)
    except (RuntimeError, LookupError, TypeError, ValueError):  # the model has just run them
        return False
    want, got = first_of(found or None), stream.results[0]
    if not (torch.is_tensor(want) and torch.is_tensor(got)) or want.shape != got.shape:
        return False
    tolerance = max(4 * torch.finfo(want.dtype).eps, 1e-4)  # atomics may reorder sums
    return not (want.float() - got.float()).norm() > tolerance * want.float().norm()


def _has_forward(module: torch.nn.Module) -> bool:
    return type(module).forward is not torch.nn.Module.forward


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return tuple(output) if isinstance(output, tuple | list) else (output,)


def _is_alias(a: Any, b: Any) -> bool:
    """The same tensor, or a view of the whole of it."""
    if not (torch.is_tensor(a) and torch.is_tensor(b) and a.numel()):
        return False
    return len({(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in (a, b)}) == 1
