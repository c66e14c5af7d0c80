"""Makes a `QuantizedArray` of the tensors that vLLM has loaded for one rank's share of a weight.

`checkpoints.layouts` works out blocks, scales and zero points, on the host. The codes stay on the
GPU, where most layouts need only a view: a round trip would add minutes to a large model's start.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from cuquant.checkpoints.layouts import awq, blocks, integers
from cuquant.checkpoints.layouts.settings import Declared
from cuquant.core.arrays import Shape
from cuquant.core.formats import Block
from cuquant.interop import to_host
from cuquant.interop.torch.arrays import TENSORS
from cuquant.quantized.array import QuantizedArray

Tensors = dict[str, torch.Tensor]

_ROLES = {
    **dict.fromkeys(("weight", "weight_packed", "qweight"), "codes"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scales"), "scales"),
    **dict.fromkeys(("weight_zero_point", "qzeros"), "zeros"),
    "weight_scale_2": "multiplier",
    "weight_global_scale": "divisor",
}
_BYTE_FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8_e4m3"}


class Shard(NamedTuple):
    prefix: str  # of its parameters' names on the layer
    tensors: Tensors  # by the rest of those names
    shape: Shape  # of the values: [N, K], or [E, N, K]
    widths: Sequence[int]  # the rows of each matrix that vLLM fused into it, such as q, k and v
    block: Block | None  # as the config states it
    layout: str | None = None  # "gptq" or "awq", whose tensors are [K, N]


def decode(shard: Shard) -> QuantizedArray:
    """Raises ValueError, with the reason, for a shard that it cannot represent exactly."""
    if unknown := [name for name in shard.tensors if name not in _ROLES]:
        raise ValueError(f"cuquant does not know its parameter {unknown[0]}")
    parts = {_ROLES[name]: tensor for name, tensor in shard.tensors.items()}
    codes, scales = parts.pop("codes"), parts.pop("scales")
    if codes.dtype == torch.int32 or "qweight" in shard.tensors:
        weight = _integers(shard, codes, scales, parts.pop("zeros", None))
    elif codes.dtype == torch.uint8 and scales.dtype == torch.float8_e4m3fn:
        scale = parts.pop("multiplier") if "multiplier" in parts else 1 / parts.pop("divisor")
        weight = QuantizedArray(codes, scales, "nvfp4", tensor_scale=_per_matrix(shard, scale))
    elif scales.dtype == torch.uint8:
        weight = QuantizedArray(codes, scales, "mxfp4" if codes.dtype == torch.uint8 else "mxfp8")
    elif codes.dtype in _BYTE_FORMATS:
        weight = _bytes(shard, codes, scales.float())
    else:
        raise ValueError(f"its codes are {codes.dtype}, under scales of {scales.dtype}")
    if parts:
        raise ValueError(f"{weight.format} has no {next(iter(parts))}")
    if weight.shape != shard.shape:
        raise ValueError(f"its tensors make {list(weight.shape)}, not {list(shard.shape)}")
    return weight


def _integers(
    shard: Shard, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
) -> QuantizedArray:
    rows, depth = shard.shape[-2:]
    if isinstance(shard.block, int) and depth % shard.block:
        raise ValueError(f"its {depth} input features cut a scale group of {shard.block}")
    if shard.layout == "awq":
        nibbles = _awq_nibbles(codes)
        data = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()
    else:
        data = (codes.mT if shard.layout == "gptq" else codes).contiguous().view(torch.uint8)
    bits = integers.check_bits(round(8 * data.shape[-1] / depth))

    if zeros is None:
        zero_points = None
    elif shard.layout == "awq":
        zero_points = to_host(_awq_nibbles(zeros).contiguous())
    else:  # packed along N
        words = integers.as_words(to_host(zeros.mT.contiguous().view(torch.uint8)))
        zero_points = integers.unpack(words, bits)[..., :rows].mT
    scales = (scales.mT if shard.layout else scales).contiguous()
    declared = [Declared(shard.block or "row")]
    block, groups, zero_points = integers.regroup(
        bits, shard.shape, to_host(scales), zero_points, declared
    )
    scales = _beside(data, groups)
    if bits == 8:
        codes = (data ^ integers.INT8_OFFSET).view(torch.int8)
        return QuantizedArray(codes, scales.float(), "int8", block=block)
    zeros = None if zero_points is None else _beside(data, zero_points)
    return QuantizedArray(data, scales, "int4", block=block, zero_points=zeros)


def _awq_nibbles(words: torch.Tensor) -> torch.Tensor:
    """Words of [..., R, N/8] as a byte for each integer, [..., N, R]."""
    data = words.view(torch.uint8)
    nibbles = torch.stack([data & 0xF, data >> 4], -1).view(*words.shape, -1)
    return nibbles[..., list(awq.NIBBLE_OF_COLUMN)].flatten(-2).mT


def _bytes(shard: Shard, codes: torch.Tensor, scales: torch.Tensor) -> QuantizedArray:
    format = _BYTE_FORMATS[codes.dtype]
    *stack, rows, _ = shard.shape
    if isinstance(shard.block, tuple):
        if any(width % shard.block[0] for width in shard.widths[:-1]):
            raise ValueError(f"its fused parts of {shard.widths} rows cut a tile of {shard.block}")
        if scales.ndim == len(shard.shape) + 2:  # ModelOpt's [N/128, 1, K/128, 1]
            scales = scales[..., 0, :, 0]
        block = blocks.find_block(shard.shape, tuple(scales.shape), [Declared(shard.block)])
        block, tiles = blocks.regrid(shard.shape, block, to_host(scales))
        return QuantizedArray(codes, _beside(codes, tiles), format, block=block)
    if scales.shape[len(stack) :] in ((rows,), (rows, 1)):
        return QuantizedArray(codes, scales.reshape(*stack, rows, 1), format, block="row")
    scales = _per_matrix(shard, scales)
    return QuantizedArray(codes, scales, format, block="row" if scales.ndim else "tensor")


def _per_matrix(shard: Shard, scales: torch.Tensor) -> torch.Tensor:
    """The per-tensor scales of fused parts and experts, as one scale per row unless all agree.

    vLLM's own methods keep only the largest.
    """
    if (scales == scales.max()).all():
        return scales.max()
    scales = scales.reshape(*shard.shape[:-2], -1)
    if scales.shape[-1] != len(shard.widths):
        raise ValueError(f"it has {scales.shape[-1]} scales for {len(shard.widths)} fused parts")
    widths = torch.tensor(shard.widths, device=scales.device)
    return scales.repeat_interleave(widths, -1).unsqueeze(-1)


def _beside(tensor: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    return TENSORS.copy_of(array, tensor.device)
