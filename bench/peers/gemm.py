"""Other libraries' products. Each repacks or quantizes our weights again, which is not timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy

import cuquant as cq
from bench.harness import Peer

# Weights that a peer quantizes by its own rule differ from ours by about a step of 4 bits.
REQUANTIZED = 0.15


def dense_weight(weight: cq.QuantizedArray, like: Any) -> Any:
    import torch

    return torch.from_dlpack(cq.dequantize(weight.map(cupy.from_dlpack), like.dtype))


def fp8_codes(q: cq.QuantizedArray) -> Any:
    import torch

    return q.data.view(torch.float8_e4m3fn)


def cublas(transpose: bool, x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    import torch

    dense = dense_weight(weight, x)
    return partial(torch.addmm, bias, x, dense if transpose else dense.T)


def _bitsandbytes(x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    import bitsandbytes

    packed, state = bitsandbytes.functional.quantize_4bit(dense_weight(weight, x), quant_type="nf4")
    return partial(bitsandbytes.matmul_4bit, x, packed.t(), state, bias=bias)


def _torch_int4(x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    """It has the even element in the high nibble, and adds an offset. The bias is not timed."""
    import torch

    packed = torch._convert_weight_to_int4pack(weight.data << 4 | weight.data >> 4, 8)
    zeros: Any = weight.zero_points
    offsets = (8 - zeros.float()) * weight.scales.float()
    both = torch.stack([weight.scales.T, offsets.to(x.dtype).T], dim=-1).contiguous()
    return lambda: (torch._weight_int4pack_mm(x, packed, weight.block, both), bias)


def marlin(x: Any, weight: cq.QuantizedArray, bias: Any) -> Callable[[], Any]:
    """vLLM's build, for symmetric int4, which is its fastest."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils as utils
    from vllm.scalar_type import scalar_types

    (n, k), nothing = weight.shape, utils.marlin_make_empty_g_idx(x.device)
    words = weight.data.view(nothing.dtype).T.contiguous()
    packed = ops.gptq_marlin_repack(words, nothing, k, n, 4)
    scales = utils.marlin_permute_scales(weight.scales.T.contiguous(), k, n, weight.block)
    workspace = utils.marlin_make_workspace_new(x.device)
    operands = x, packed, scales, nothing, nothing, nothing, workspace, scalar_types.uint4b8, n, k
    permuted_bias = utils.marlin_permute_bias(bias)
    return partial(utils.apply_gptq_marlin_linear, *operands, True, bias=permuted_bias)


# Those that have one format.
OWN_PEERS = {
    "nf4": {"bitsandbytes": Peer(_bitsandbytes)},
    "int4": {"torch int4": Peer(_torch_int4, sum)},
}
