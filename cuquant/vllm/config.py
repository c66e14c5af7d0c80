"""The checkpoint's own vLLM config, extended to hand its layers over to cuquant."""

from functools import cache
from typing import Any

import torch

from cuquant.vllm import compat, fusion, methods

OLDEST_ARCHITECTURE = 80  # sm_75 has no bfloat16, and no 8-bit inputs


class _Extension:
    """Mixed into the stock class, because vLLM's models test a config's class and name."""

    stock_class: type

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_ARCHITECTURE

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if compat.is_quantized_gemm(method):
            methods.take_over_after_loading(layer, method, prefix)
            compat.add_compiler_pass(fusion.FuseSwiglu())
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the config as a pickle, which cannot name a class made at run time."""
        return _empty_config, (self.stock_class,), vars(self)


@cache
def _extended(stock: type) -> type:
    return type(stock.__name__, (_Extension, stock), {"stock_class": stock})


def _empty_config(stock: type) -> Any:
    return object.__new__(_extended(stock))


def config_for(settings: dict[str, Any]) -> Any:
    """From a model's `quantization_config`."""
    method = settings.get("quant_method")
    if method == "cuquant":
        raise ValueError(
            "vLLM cannot shard a model in cuquant's own layout. Rewrite it with: "
            "cuquant convert MODEL NEW --layout compressed-tensors"
        )
    if not compat.CHECKPOINT_METHODS.fullmatch(str(method)):
        raise ValueError(
            "--quantization cuquant takes compressed-tensors, GPTQ, AWQ, ModelOpt, FP8 and gpt-oss "
            f"checkpoints, and this one's quant_method is {method!r}. Leave the flag out."
        )
    compat.check_platform()
    stock = compat.stock_config(settings)
    config = _empty_config(type(stock))
    vars(config).update(vars(stock))
    return config
