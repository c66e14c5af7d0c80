"""Gives a packed model's state dict the names of its checkpoints, as transformers does in saving.

Other programs know Mixtral's experts as `block_sparse_moe.experts.0.w1`, and not as the stack that
the model holds. transformers' rules are written for matrices of values, so they are run on empty
stand-ins, and each name that they give is checked by the rules that will load it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from cuquant.checkpoints.layouts import native
from cuquant.nn.packed import PARAMETER_NAMES, read_record, record_tensor
from cuquant.nn.transformers.matching import GATE_UP, Renamer, place_in_stack
from cuquant.quantized.array import QuantizedArray

Tensors: TypeAlias = dict[str, torch.Tensor]


def with_checkpoint_names(revert: Callable[..., Tensors], model: Any, state: Tensors) -> Tensors:
    """`revert` is transformers' own function for this.

    A model keeps its own names if its rules do more to a packed weight than rename it or split it
    into experts. `from_pretrained` opens it under either.
    """
    records = {name: found for name, each in state.items() if (found := read_record(each, name))}
    if not records:
        return revert(model, state)
    try:
        return _reverted(revert, model, state, records)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError):  # or the rules' own
        return state


def _reverted(
    revert: Callable[..., Tensors], model: Any, state: Tensors, records: Mapping[str, Any]
) -> Tensors:
    rename, plain = Renamer(model, state), dict(state)
    weights = {name: _take_weight(name, record, plain) for name, record in records.items()}
    stand_ins = {name: torch.empty(q.shape, device="meta") for name, q in weights.items()}
    rows_left = {name: q.size // q.shape[-1] for name, q in weights.items()}
    tensors: list[tuple[str, torch.Tensor]] = []
    for name, stand_in in revert(model, stand_ins).items():
        if name not in weights and (place := place_in_stack(name, rename)):
            weight, (expert, position) = place
            q = _rows_of_expert(weights[weight], expert, position, weight.endswith(GATE_UP))
            keys = {part: key for part, key in PARAMETER_NAMES.items() if part in _parts(q)}
        else:
            found, is_rearranged = (name, False) if name in weights else rename(name)
            if found is None or is_rearranged:
                raise ValueError(f"{name} is more than renamed")
            weight, q, keys = found, weights[found], records[found]["parts"]
        if stand_in.shape != q.shape and name != weight:
            raise ValueError(f"{name} is reshaped")
        rows_left[weight] -= q.size // q.shape[-1]
        tensors += _stored(name, q, keys)
        if columns := keys.get(native.COLUMNS):
            part = plain.pop(native.module_of(weight) + columns)
            tensors.append((native.module_of(name) + columns, part))
    for name, tensor in revert(model, plain).items():
        if not rename(name)[0]:
            raise ValueError(f"{name} would not load")
        tensors.append((name, tensor))
    if any(rows_left.values()) or len(reverted := dict(tensors)) < len(tensors):
        raise ValueError("a tensor would be lost")
    return reverted


def _take_weight(name: str, record: Mapping[str, Any], tensors: Tensors) -> QuantizedArray:
    del tensors[name]
    module = native.module_of(name)
    keys = {part: key for part, key in record["parts"].items() if part != native.COLUMNS}
    parts = {part: tensors.pop(module + key) for part, key in keys.items()}
    return QuantizedArray(**parts, **{field: record[field] for field in native.FIELDS})


def _rows_of_expert(
    stack: QuantizedArray, expert: int, position: int, has_two_halves: bool
) -> QuantizedArray:
    height = stack.shape[1] // (2 if has_two_halves else 1)
    q = stack[expert][position * height : (position + 1) * height]
    # Pieces may share scales, and safetensors refuses tensors that overlap.
    return q.map(lambda part: part if part is q.data else part.to("cpu", copy=True))


def _parts(q: QuantizedArray) -> Tensors:
    return {part: getattr(q, part) for part in PARAMETER_NAMES if getattr(q, part) is not None}


def _stored(
    name: str, q: QuantizedArray, keys: Mapping[str, str]
) -> Iterator[tuple[str, torch.Tensor]]:
    yield name, record_tensor(q, keys)
    for part, tensor in _parts(q).items():
        yield native.module_of(name) + keys[part], tensor
