"""Everything that depends on vLLM's internals, and so on its release.

Importing this raises ImportError or AttributeError if the release does not fit.
"""

import inspect
import re
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.platforms import current_platform

from cuquant.core.arrays import round_up
from cuquant.core.formats import MX_BLOCK, Block
from cuquant.vllm.weights import Shard

__all__ = ["FusedMoEMethodBase", "InductorPass", "LinearMethodBase"]

logger = init_logger("vllm.cuquant")  # under vLLM's own handlers

CHECKPOINT_METHODS = re.compile(
    r"compressed-tensors|gptq|awq|modelopt\w*|(deepseek_v4_|mx)?fp8|(gpt_oss_)?mxfp4"
)
# Methods, and compressed-tensors' schemes, that compute nothing but x @ W.T from their parameters.
# Others have the same parameters but also rotate x, or quantize the result.
_PLAIN_METHODS = re.compile(
    r"CompressedTensors(WNA16|W8A(8|16)Fp8|W8A8(Int8|Mxfp8)|W4A4(Fp4|Nvfp4)|W4A[48]Mxfp4)"
    r"((Marlin)?MoEMethod)?"
    r"|Auto(GPTQ|AWQ)(Marlin)?(Linear|MoE)Method|MoeWNA16Method"
    r"|ModelOpt(Fp8(PcPt|PbWo)?|NvFp4(W4A16)?|MxFp8)?(LinearMethod|MoEMethod|FusedMoE)"
    r"|Fp8(Linear|MoE)Method|(GptOss|Packed)?Mxfp4MoEMethod"
)
# Parameters that do not bear on a weight's values. Static input scales are among them, since
# inputs get a scale per token. So are column orders, which `_is_reordered` rules out.
_UNUSED = re.compile(r"input_\w+|weight_shape|w_zp|(weight_)?g_idx(_sort_indices)?")
EXPERT_PREFIXES = ("w13_", "w2_")
_MOE_ARGUMENTS = ["x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input"]

if list(inspect.signature(FusedMoEMethodBase.apply).parameters)[2:] != _MOE_ARGUMENTS:
    raise ImportError("FusedMoEMethodBase.apply takes other arguments")


class Engine(NamedTuple):
    """The engine's settings that bear on a layer."""

    max_tokens: int  # in one call
    batch_invariant: bool
    has_lora: bool
    layers: dict[str, Any]  # those that vLLM's own operators look up; it fills as they are built


def current_engine() -> Engine:
    """Only while vLLM builds the model."""
    config = get_current_vllm_config()
    # Experts get the tokens of all data-parallel ranks.
    tokens = config.scheduler_config.max_num_batched_tokens
    tokens *= config.parallel_config.data_parallel_size
    layers = config.compilation_config.static_forward_context
    return Engine(tokens, envs.VLLM_BATCH_INVARIANT, config.lora_config is not None, layers)


def check_platform() -> None:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        name = current_platform.device_name
        raise ValueError(f"--quantization cuquant needs an NVIDIA GPU, and vLLM runs on {name}")


def stock_config(settings: dict[str, Any]) -> Any:
    """The config that vLLM would make without the flag."""
    name = settings["quant_method"]
    if name.startswith("modelopt"):  # a class for each algorithm, which says whether it applies
        for each in quantization.QUANTIZATION_METHODS:
            if each.startswith("modelopt"):
                config_class = quantization.get_quantization_config(each)
                if chosen := config_class.override_quantization_method(settings, None):
                    name = chosen
                    break
    return quantization.get_quantization_config(name).from_config(settings)


def add_compiler_pass(graph_pass: InductorPass) -> None:
    """vLLM has one slot for a pass, and a user's own keeps it."""
    passes = get_current_vllm_config().compilation_config.inductor_compile_config
    passes.setdefault(current_platform.pass_key, graph_pass)


def is_quantized_gemm(method: Any) -> bool:
    is_gemm = isinstance(method, LinearMethodBase | FusedMoEMethodBase)
    return is_gemm and "Unquantized" not in type(method).__name__


def _scheme(layer: torch.nn.Module, method: Any) -> Any:
    """What knows the layer's format. compressed-tensors has one method for all linear layers."""
    return layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method


def _setting(layer: torch.nn.Module, method: Any, name: str) -> Any:
    """Each method keeps its settings in a place of its own."""
    for holder in (layer, _scheme(layer, method), getattr(method, "quant_config", None)):
        if (value := getattr(holder, name, None)) is not None:
            return value
    return None


def check_method(layer: torch.nn.Module, method: Any) -> None:
    """Raise ValueError unless the layer is a GEMM with the weight that its parameters hold."""
    name = type(_scheme(layer, method)).__name__
    if not _PLAIN_METHODS.fullmatch(name):
        raise ValueError(f"cuquant has no counterpart of {name}")
    if _is_reordered(layer, method):
        raise ValueError("act-order permutes its columns")
    if getattr(layer, "is_bmm", False):
        raise ValueError("the model uses it as a batch of matrices")
    if hasattr(layer, "expert_substitution"):
        raise ValueError("constants stand in for some of its experts")


def _is_reordered(layer: torch.nn.Module, method: Any) -> bool:
    """0.36 refuses such checkpoints itself."""
    is_group_order = _setting(layer, method, "actorder") in ("group", "dynamic")
    return is_group_order or any(_setting(layer, method, n) for n in ("desc_act", "has_g_idx"))


def check_experts(layer: RoutedExperts, method: Any, engine: Engine) -> None:
    """Raise ValueError if the layer needs something that only vLLM's modular kernels do."""
    check_method(layer, method)
    gate_options(layer)
    parallel = layer.moe_config.moe_parallel_config
    if engine.has_lora:
        raise ValueError("LoRA needs vLLM's own expert kernels")
    if parallel.enable_eplb:
        raise ValueError("EPLB moves experts between ranks")
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        raise ValueError(f"the all-to-all back end {parallel.all2all_backend} has its own kernels")


def gate_options(layer: RoutedExperts) -> dict[str, Any]:
    """The layer's activation, as keywords of `moe`."""
    name = layer.activation.value
    clamp = {
        "limit": layer.swiglu_limit,
        "alpha": layer.swiglu_alpha,
        "linear_offset": layer.swiglu_beta,
    }
    given = {key: value for key, value in clamp.items() if value is not None}
    gpt_oss = {"limit": 7.0, "alpha": 1.702, "linear_offset": 1.0}
    if name == "silu" and not given:
        return {"activation": "swiglu"}
    if name == "silu" and given.keys() == {"limit"}:
        options = {**given, "alpha": 1.0, "linear_offset": 0.0}
        return {"activation": "clamped_swiglu", "activation_options": options}
    if name in ("gelu", "gelu_tanh") and not given:
        return {"activation": "geglu", "activation_options": {"approximate": name == "gelu_tanh"}}
    if name == "swigluoai" and given.items() <= gpt_oss.items():
        return {"activation": "clamped_swiglu", "activation_options": gpt_oss, "interleave": 1}
    if name == "swigluoai_uninterleave" and given == clamp:
        return {"activation": "clamped_swiglu", "activation_options": given}
    raise ValueError(f"moe has no activation {name}" + (f" with {given}" if given else ""))


def remove_padding(method: Any) -> None:
    """vLLM pads MXFP4 experts to its kernels' tiles, and gpt-oss's 2880 would become 3072."""
    if hasattr(method, "mxfp4_backend"):
        method.maybe_roundup_sizes = lambda hidden, inner, *_: (hidden, round_up(inner, MX_BLOCK))


def route_on_dense_logits(layer: RoutedExperts, engine: Engine) -> None:
    """vLLM's top-k kernels ignore strides, and 0.26 lets Inductor hand them padded rows.

    Inductor pads the router's GEMM to a multiple of 8 experts whenever that times faster.
    """
    for runner in engine.layers.values():
        if getattr(runner, "routed_experts", None) is layer:
            runner.router.select_experts = partial(_select, runner.router.select_experts)


def _select(
    select: Any, hidden_states: torch.Tensor, router_logits: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    return select(hidden_states, router_logits.contiguous(), *args, **kwargs)


def quantizes_inputs(layer: torch.nn.Module, method: Any) -> bool:
    """For an 8-bit weight: whether the checkpoint asks for symmetric 8-bit inputs too."""
    scheme = _scheme(layer, method)
    if hasattr(scheme, "spec"):  # 0.36's one method for all of ModelOpt's linear layers
        return scheme.spec.activation is not None
    inputs = getattr(scheme, "input_quant", None)
    is_symmetric = getattr(scheme, "input_symmetric", True) and getattr(inputs, "symmetric", True)
    return is_symmetric and bool(re.search(r"W8A8|^(ModelOpt)?Fp8", type(scheme).__name__))


def linear_shard(layer: torch.nn.Module, method: Any) -> Shard:
    if hasattr(layer, "embedding_dim"):  # an output head
        widths, depth = [layer.num_embeddings_per_partition], layer.embedding_dim
    else:
        widths = layer.output_partition_sizes
        depth = getattr(layer, "input_size_per_partition", layer.input_size)
    return _shard(layer, method, "", (sum(widths), depth), widths)


def expert_shards(layer: RoutedExperts, method: Any) -> list[Shard]:
    """gate_up, then down."""
    count, hidden = layer.local_num_experts, layer.hidden_size
    inner, (first, second) = layer.intermediate_size_per_partition, EXPERT_PREFIXES
    is_interleaved = "interleave" in gate_options(layer)
    halves = [2 * inner] if is_interleaved else [inner, inner]
    return [
        _shard(layer, method, first, (count, 2 * inner, hidden), halves),
        _shard(layer, method, second, (count, hidden, inner), [hidden]),
    ]


def _shard(
    layer: torch.nn.Module, method: Any, prefix: str, shape: tuple[int, ...], widths: list[int]
) -> Shard:
    name, tensors = type(method).__name__, {}
    for key, parameter in _weight_parameters(layer, prefix).items():
        if parameter is None or not parameter.numel() or _UNUSED.fullmatch(key):
            continue
        # 0.26 transposes compressed-tensors' integer experts as it loads them.
        is_flipped = "Compressed" in name and getattr(parameter, "is_transposed", False)
        tensors[key] = parameter.data.mT if is_flipped else parameter.data
    layout = "gptq" if "GPTQ" in name else "awq" if "AWQ" in name else None
    if layout == "gptq":
        tensors.pop("qzeros")  # vLLM takes only symmetric GPTQ, and may load these as floats
    return Shard(prefix, tensors, shape, widths, _block(layer, method), layout)


def _block(layer: torch.nn.Module, method: Any) -> Block | None:
    # 0.36 cuts an expert's FP8 tiles into smaller ones where a shard's edge would cross them.
    tile = getattr(method, "scale_block_size", None) or _setting(layer, method, "weight_block_size")
    if tile:
        return tile[0], tile[1]
    size = _setting(layer, method, "group_size")
    return size if size and size > 0 else None


def _weight_parameters(layer: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor | None]:
    return {
        name.removeprefix(prefix): parameter
        for name, parameter in layer._parameters.items()
        if name.startswith(prefix) and name != prefix + "bias"
    }


def release(layer: torch.nn.Module, prefix: str) -> None:
    """Remove what the stock method put on the layer for one weight."""
    for name in _weight_parameters(layer, prefix):
        delattr(layer, prefix + name)
    # By a key, the layer before would quantize x for vLLM's kernel. The log would name the scheme.
    for name in ("input_quant_key", "_input_quant_key", "scheme"):
        vars(layer).pop(name, None)
