"""The quantization methods that take the place of vLLM's own.

The stock method creates, shards and loads a layer's parameters. Where it would then repack them for
its kernel, the layer changes hands. If that fails, the stock method carries on untouched.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

import cuquant as cq
from cuquant.core.arrays import FLOAT32, INT32, Array, DType, Shape
from cuquant.interop.torch.arrays import TENSORS, TORCH_DTYPES, numpy_dtype
from cuquant.vllm import compat, ops, warmup, weights

# vLLM finds a quantized layer's device by the first of these names.
PART_NAMES = ("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point")

Parts = list[torch.Tensor | None]
Empty = Callable[[Shape, DType], Array]


def _parts(layer: torch.nn.Module, prefix: str = "") -> Parts:
    return [getattr(layer, prefix + name) for name in PART_NAMES]


class _Loaded:
    """What vLLM asks of a method before the layer is ready, which is the stock method's job."""

    def create_weights(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("the stock method creates the weights")

    def process_weights_after_loading(self, layer: torch.nn.Module) -> NoReturn:
        raise NotImplementedError("--quantization cuquant cannot reload a running model's weights")


class CuquantLinearMethod(_Loaded, compat.LinearMethodBase):
    def __init__(self, layer: torch.nn.Module, gemms: Sequence[ops.Gemm]) -> None:
        (self.gemm,) = gemms
        self.key = self.gemm.text
        self.dtype = numpy_dtype(layer.params_dtype)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return ops.linear(x, self.key, _parts(layer), bias, False)

    def sample(self, parts: Sequence[Parts], empty: Empty, tokens: int) -> None:
        """Make each call that the layer can make for so many tokens."""
        x = empty((tokens, self.gemm.shape[-1]), self.dtype)
        for swiglu in {False, self.gemm.has_halves}:
            ops.multiply(x, self.gemm, parts[0], None, swiglu)


class CuquantMoEMethod(_Loaded, compat.FusedMoEMethodBase):
    """vLLM routes the tokens, runs any shared experts, and sums over ranks."""

    def __init__(self, layer: torch.nn.Module, gemms: Sequence[ops.Gemm]) -> None:
        super().__init__(layer.moe_config)
        self.gate_up, self.down = gemms
        self.gate = compat.gate_options(layer)
        self.dtype, self.topk = numpy_dtype(layer.params_dtype), layer.top_k
        self.key = repr((gemms, self.gate, self.topk))

    def apply(
        self,
        layer: torch.nn.Module,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: Any = None,
    ) -> torch.Tensor:
        """vLLM calls this inside an operator of its own, so it is not traced."""
        warmup.wait()
        if layer.expert_map is not None:  # -1 for another rank's expert, which moe skips
            topk_ids = layer.expert_map[topk_ids]
        if layer.apply_router_weight_on_input:  # Llama 4, which has one expert a token
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        parts = [_parts(layer, prefix) for prefix in compat.EXPERT_PREFIXES]
        biases = [getattr(layer, prefix + "bias", None) for prefix in compat.EXPERT_PREFIXES]
        routed = x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous()
        return self._moe(routed, parts, biases)

    def sample(self, parts: Sequence[Parts], empty: Empty, tokens: int) -> None:
        x, slots = empty((tokens, self.gate_up.shape[-1]), self.dtype), (tokens, self.topk)
        self._moe((x, empty(slots, INT32), empty(slots, FLOAT32)), parts, ())

    def _moe(self, routed: Sequence[Array], parts: Sequence[Parts], biases: Sequence[Any]) -> Array:
        operands = [*routed, self.gate_up.weight(parts[0]), self.down.weight(parts[1]), *biases]
        options: dict[str, Any] = {**self.gate, **self.gate_up.options(routed[0].shape[0])}
        return cq.moe(*operands, **options)

    def get_fused_moe_quant_config(self, layer: torch.nn.Module) -> None:
        """Only vLLM's modular kernels need one."""

    def maybe_make_prepare_finalize(self, *args: Any, **kwargs: Any) -> None:
        """With none, tokens travel between data-parallel ranks by all-gather and reduce-scatter."""


def take_over_after_loading(layer: torch.nn.Module, stock: Any, name: str) -> None:
    """Called while vLLM builds the layer, before it has any parameters."""
    engine, repack = compat.current_engine(), stock.process_weights_after_loading

    def take_over(layer: torch.nn.Module) -> None:
        try:
            method, decoded = _prepare(layer, stock, engine)
        except (TypeError, ValueError) as reason:
            _log_refusal(name, reason)
            repack(layer)
        else:
            _install(layer, method, decoded, engine)

    try:
        if isinstance(stock, compat.FusedMoEMethodBase):
            compat.check_experts(layer, stock, engine)
            compat.remove_padding(stock)
    except ValueError as reason:
        _log_refusal(name, reason)
    else:
        stock.process_weights_after_loading = take_over


def _log_refusal(name: str, reason: Exception) -> None:
    compat.logger.warning("cuquant leaves %s to vLLM's own kernel: %s", name, reason)


def _prepare(
    layer: torch.nn.Module, stock: Any, engine: compat.Engine
) -> tuple[Any, dict[str, Parts]]:
    """Our method, and the parts of each weight by its prefix. The layer does not change."""
    compat.check_method(layer, stock)
    is_moe = isinstance(stock, compat.FusedMoEMethodBase)
    shards = compat.expert_shards(layer, stock) if is_moe else [compat.linear_shard(layer, stock)]
    is_w8a8 = compat.quantizes_inputs(layer, stock)
    gemms, decoded = [], {}
    for shard in shards:
        q = weights.decode(shard)
        gemms.append(ops.Gemm.of(q, shard.widths, is_w8a8, engine.batch_invariant))
        decoded[shard.prefix] = [q.data, q.scales, q.tensor_scale, q.zero_points]
    method = (CuquantMoEMethod if is_moe else CuquantLinearMethod)(layer, gemms)

    def empty(shape: Shape, dtype: DType) -> torch.Tensor:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=q.device)

    method.sample(list(decoded.values()), empty, 0)  # raises whatever a real call would
    compat.logger.info_once(
        "Using cuquant for %s %s", q.format, "experts" if is_moe else "linear layers"
    )
    return method, decoded


def _install(
    layer: torch.nn.Module, method: Any, decoded: dict[str, Parts], engine: compat.Engine
) -> None:
    for prefix, parts in decoded.items():
        compat.release(layer, prefix)
        for name, part in zip(PART_NAMES, parts, strict=True):
            parameter = None if part is None else torch.nn.Parameter(part, requires_grad=False)
            layer.register_parameter(prefix + name, parameter)
    layer.quant_method = method
    if isinstance(method, CuquantMoEMethod):
        compat.route_on_dense_logits(layer, engine)
    codes = _parts(layer, next(iter(decoded)))[0]
    if codes is not None and codes.is_cuda:
        call = partial(method.sample, list(decoded.values()))
        key = method.key, method.dtype
        warmup.start(TENSORS.gpu(codes.get_device()), key, call, engine.max_tokens)
