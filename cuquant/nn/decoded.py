"""A packed layer's `weight`, for code that expects a matrix of values there."""

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cuquant.core.arrays import FLOAT32
from cuquant.quantized.array import QuantizedArray


def decode(weight: QuantizedArray, dtype: torch.dtype) -> torch.Tensor:
    return weight.astype(FLOAT32).to(dtype)


def refuse_change(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a packed weight cannot be changed, so an adapter cannot be merged into it: merge into "
        "the model's 16-bit weights, and pack the result with cuquant.nn.quantize_model"
    )


class DecodedWeight(torch.Tensor):
    """Has the values' shape, dtype and device, and no memory. Each use of it decodes them."""

    _is_hf_initialized = True
    _weight: QuantizedArray

    @staticmethod
    def __new__(cls: Any, weight: QuantizedArray, dtype: torch.dtype) -> "DecodedWeight":
        self = cls._make_wrapper_subclass(cls, weight.shape, dtype=dtype, device=weight.device)
        self._weight = weight
        return self

    data = property(lambda self: self, refuse_change)
    __setitem__ = refuse_change

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this keeps torch's fused layers from reading the weight's memory."""
        with torch._C.DisableTorchFunctionSubclass():
            if func in _NEED_MEMORY:
                return func(args[0].clone(), *args[1:], **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(argument.name)
                if any(isinstance(each, cls) for each in tree_leaves(written)):
                    refuse_change()
        if func is torch.ops.aten.detach.default:
            return cls(args[0]._weight, args[0].dtype)
        args, kwargs = tree_map_only(cls, lambda w: decode(w._weight, w.dtype), (args, kwargs))
        return func(*args, **kwargs)


_NEED_MEMORY = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)
