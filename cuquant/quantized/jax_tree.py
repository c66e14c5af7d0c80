"""Importing this makes `QuantizedArray` a JAX pytree, whose leaves are its parts.

Only the length of the blocked axis is static. The others are read from `data`, so `vmap` and `scan`
may add or remove leading axes.
"""

from collections.abc import Sequence
from typing import Any

import jax

from cuquant.core.arrays import DType, Shape, Spec
from cuquant.core.formats import PART_NAMES, Scheme
from cuquant.quantized.array import QuantizedArray

_KEYS = [jax.tree_util.GetAttrKey(name) for name in PART_NAMES]


def _flatten(q: QuantizedArray) -> tuple[Any, tuple[Scheme, Shape, DType]]:
    from_end = q.axis if q.axis < 0 else q.axis - q.ndim
    blocked = q.shape[from_end:][:1]
    static = (q._scheme._replace(axis=from_end), blocked, q.dtype)
    return list(zip(_KEYS, q._parts, strict=True)), static


def _unflatten(static: tuple[Scheme, Shape, DType], parts: Sequence[Any]) -> QuantizedArray:
    scheme, blocked, dtype = static
    after = -1 - scheme.axis
    # JAX also builds trees of placeholders, which have no shape.
    others = tuple(getattr(parts[0], "shape", ()))[:-1] if blocked else ()
    others = (1,) * (after - len(others)) + others
    split = len(others) - after
    shape = (*others[:split], *blocked, *others[split:])
    return QuantizedArray._of(parts, scheme, Spec(shape, dtype))


jax.tree_util.register_pytree_with_keys(QuantizedArray, _flatten, _unflatten)
