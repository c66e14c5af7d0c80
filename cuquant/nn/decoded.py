"""A packed layer's `weight`, for code that expects a matrix of values there."""

from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch

from cuquant.core.arrays import FLOAT32
from cuquant.interop.torch import private
from cuquant.nn.private import Initialized
from cuquant.quantized.array import QuantizedArray


def decode(weight: QuantizedArray, dtype: torch.dtype) -> torch.Tensor:
    return weight.astype(FLOAT32).to(dtype)


class ReadOnlyWeight(RuntimeError):
    """Something tried to write to a packed weight's values."""


def refuse_change(*_: Any) -> NoReturn:
    raise ReadOnlyWeight(
        "a packed weight cannot be changed in place, and adapters cannot be merged into it: change "
        "or merge into the 16-bit weights, and pack the result with cuquant.nn.quantize_model"
    )


class DecodedWeight(torch.Tensor, Initialized):
    """Has the values' shape, dtype and device, and no memory. Each use of it decodes them."""

    _weight: QuantizedArray

    @staticmethod
    def __new__(cls: Any, weight: QuantizedArray, dtype: torch.dtype) -> "DecodedWeight":
        self = private.tensor_without_storage(cls, weight.shape, dtype, weight.device)
        self._weight = weight
        return self

    data = property(lambda self: self, refuse_change)
    __setitem__ = refuse_change

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this keeps torch's fused layers from reading the weight's memory."""
        with private.without_subclass_overrides():
            if func in _NEED_MEMORY:
                return func(args[0].clone(), *args[1:], **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, cls) for each in private.written_arguments(func, args, kwargs)):
            refuse_change()
        if func is torch.ops.aten.detach.default:
            return cls(args[0]._weight, args[0].dtype)
        args, kwargs = private.map_instances(
            cls, lambda each: decode(each._weight, each.dtype), (args, kwargs)
        )
        return func(*args, **kwargs)


_NEED_MEMORY = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)
_IN_USE: WeakValueDictionary[Any, DecodedWeight] = WeakValueDictionary()


def stand_in(weight: QuantizedArray, dtype: torch.dtype) -> DecodedWeight:
    """The same object for the same parts, since accelerate finds tied weights with ``is``."""
    key = *map(id, weight.parts), weight.scheme, weight.shape, weight.device, dtype
    return _IN_USE.setdefault(key, DecodedWeight(weight, dtype))
