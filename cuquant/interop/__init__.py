"""Finds the kind of an array, and sends a call to it. A framework's module loads on first use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cuquant.arrays import FLOAT32, Array, DType, Spec
from cuquant.checks import blame
from cuquant.interop.kind import Kind
from cuquant.op import Op

KINDS: dict[type, Kind] = {}


def call(
    op: Op, options: Any, operands: tuple[Array, ...], outs: tuple[Array, ...] = ()
) -> Sequence[Array]:
    """Run `op` where its first operand is. `outs` stand for its first results."""
    kind = KINDS.get(type(operands[0]))
    if kind is None:
        lead = as_array(op.name, op.operands[0].name, operands[0], op.operands[0].dtypes[0])
        kind, operands = kind_of(lead), (lead, *operands[1:])
    return kind.call(op, options, operands, outs)


def call_one(op: Op, options: Any, operands: tuple[Array, ...], out: Array | None) -> Array:
    """`call` for an op with one result."""
    return call(op, options, operands, () if out is None else (out,))[0]


def find_kind(array: object) -> Kind | None:
    kind = KINDS.get(type(array)) or _load_kind(type(array))
    if kind is not None:
        KINDS[type(array)] = kind
    return kind


def _load_kind(array_type: type) -> Kind | None:
    names = {(base.__module__.partition(".")[0], base.__name__) for base in array_type.__mro__}
    if ("numpy", "ndarray") in names:
        from cuquant.interop.numpy_arrays import NUMPY

        return NUMPY
    if ("cupy", "ndarray") in names:
        from cuquant.interop.cupy_arrays import CUPY

        return CUPY
    return None


def kind_of(array: Array) -> Kind:
    """The kind of something that `as_array` returned."""
    kind = KINDS.get(type(array)) or find_kind(array)
    assert kind is not None
    return kind


def spec_of(array: Array) -> Spec:
    return kind_of(array).spec(array)


def to_host(array: Array) -> np.ndarray:
    return kind_of(array).to_host(array)


def as_array(function: str, name: str, value: Any, dtype: DType = FLOAT32) -> Array:
    """`value` as an array of a known kind, with no copy. Lists and numbers become `dtype`."""
    if type(value) in KINDS or find_kind(value):
        return value
    if isinstance(value, list | tuple | range | int | float):
        with blame(f"{function}: {name}"):
            return _from_python(value, dtype)
    if isinstance(value, np.generic):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        from cuquant.interop.dlpack import from_dlpack

        with blame(f"{function}: {name}"):
            return from_dlpack(value)
    raise TypeError(f"{function}: {name} must be an array, not {type(value).__name__}")


def _from_python(value: Any, dtype: DType) -> np.ndarray:
    array = np.asarray(value)
    allowed = "biu" if dtype.kind in "biu" else "biufV"
    if array.size and array.dtype.kind not in allowed:
        raise TypeError(f"cannot make {dtype} from values of type {array.dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise ValueError(f"values from {array.min()} to {array.max()} do not fit {dtype}")
    return converted
