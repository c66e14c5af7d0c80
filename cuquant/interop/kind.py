"""What cuquant needs to know of a kind of array."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuquant.arrays import Array, Spec
from cuquant.op import Op


class Kind(ABC):
    @abstractmethod
    def call(
        self, op: Op, options: Any, operands: tuple[Array, ...], outs: tuple[Array, ...]
    ) -> Sequence[Array]:
        """Run `op`, whose first operand is of this kind. `outs` stand for the first results."""

    @abstractmethod
    def device(self, array: Array) -> int:
        """The GPU's number, or HOST."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """The values as a NumPy array, which may share memory with a host array."""

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, array.dtype)

    def as_codes(self, array: Array) -> Array:
        """View this kind's own 8-bit float types, if it has any, as uint8."""
        return array
