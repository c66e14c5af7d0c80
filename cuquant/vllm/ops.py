"""How a layer's weight reaches `linear` and `moe`, from inside vLLM's compiled graphs.

vLLM traces one graph for all batch sizes, so the choice of 8-bit inputs is made inside an operator.
The weight's parts are its arguments, since offloading moves them between calls.
"""

from ast import literal_eval
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, Array, Shape
from cuquant.core.formats import Block, Scheme
from cuquant.ops.gemm.inputs import FEW_TOKENS
from cuquant.vllm import warmup

FP8_CAPABILITY = (8, 9)
INPUT_GROUP = 128
# Past this, decoding a dense layer's 8-bit weights to 16 bits costs more than quantizing x.
FEW_DENSE_TOKENS = 32


class Gemm(NamedTuple):
    """All but the arrays of one weight's GEMM, in plain values that a graph can hold as text."""

    scheme: tuple[Any, ...]
    shape: Shape
    has_halves: bool  # whether it joins two equal matrices, as an MLP's gate and up
    input_block: Block | None  # of 8-bit inputs in the weight's format, or None for 16-bit ones
    batch_invariant: bool

    @classmethod
    def of(
        cls, weight: cq.QuantizedArray, widths: Sequence[int], is_w8a8: bool, batch_invariant: bool
    ) -> "Gemm":
        has_halves = len(widths) == 2 and widths[0] == widths[1]
        block = _input_block(weight) if is_w8a8 else None
        return cls(tuple(weight.scheme), tuple(weight.shape), has_halves, block, batch_invariant)

    @property
    def text(self) -> str:
        return repr(tuple(self))

    def weight(self, parts: Sequence[Array]) -> cq.QuantizedArray:
        codes, scales, tensor_scale, zero_points = parts
        parts = codes, scales, tensor_scale, None, zero_points
        return cq.QuantizedArray.from_parts(parts, Scheme(*self.scheme), (self.shape, BFLOAT16))

    def options(self, tokens: int) -> dict[str, Any]:
        """Keywords of `linear` and `moe`."""
        inputs, few = None, FEW_DENSE_TOKENS if len(self.shape) == 2 else FEW_TOKENS
        if self.input_block and (tokens > few or self.batch_invariant):
            inputs = _quantizer(self.scheme[0], self.input_block)
        return {"quantize_inputs": inputs, "batch_invariant": self.batch_invariant}


def _input_block(weight: cq.QuantizedArray) -> Block | None:
    """None where the 8-bit tensor cores cannot take the weight, so that nothing would be gained."""
    if weight.format == "fp8_e4m3":
        if weight.data.is_cuda and torch.cuda.get_device_capability(weight.device) < FP8_CAPABILITY:
            return None
        if weight.block == (INPUT_GROUP, INPUT_GROUP):
            return INPUT_GROUP
    elif weight.format != "int8":
        return None
    return "row" if weight.block in ("tensor", "row") else None


@cache
def _quantizer(format: str, block: Block) -> cq.Quantizer:
    return cq.Quantizer(format, block=block)


@cache
def parse(text: str) -> Gemm:
    return Gemm(*literal_eval(text))


def multiply(x: Array, gemm: Gemm, parts: Sequence[Array], bias: Array, swiglu: bool) -> Array:
    """For x of [M, K]. With `swiglu`, the weight's halves are an MLP's gate and up."""
    activation = "swiglu" if swiglu else None
    return cq.linear(x, gemm.weight(parts), bias, activation=activation, **gemm.options(x.shape[0]))


def _linear(
    x: torch.Tensor,
    gemm: str,
    parts: list[torch.Tensor | None],
    bias: torch.Tensor | None,
    swiglu: bool,
) -> torch.Tensor:
    warmup.wait()
    y = multiply(x.reshape(-1, x.shape[-1]).contiguous(), parse(gemm), parts, bias, swiglu)
    return y.view(*x.shape[:-1], y.shape[-1])


def _linear_result(x: torch.Tensor, gemm: str, parts: Any, bias: Any, swiglu: bool) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], parse(gemm).shape[0] // (2 if swiglu else 1))


# torch.library.custom_op would add its checks and autograd's to every eager call.
_library = torch.library.Library("cuquant_vllm", "DEF")
_library.define("linear(Tensor x, str gemm, Tensor?[] parts, Tensor? bias, bool swiglu) -> Tensor")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("cuquant_vllm::linear", _linear_result, lib=_library)
linear = torch.ops.cuquant_vllm.linear.default
