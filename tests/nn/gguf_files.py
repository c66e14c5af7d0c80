"""Writes a transformers model as a GGUF file, in the form that llama.cpp's converter gives it."""

import re
from typing import NamedTuple

import gguf
import numpy as np
import torch

from tests.nn.models import tiny

WINDOW = {"sliding_window": 5}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
ORIGINAL = "original_max_position_embeddings"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, ORIGINAL: 64}
LONG = {"rope_type": "longrope", "rope_theta": 1e3, "attention_factor": 1.25, ORIGINAL: 64}
FACTORS = {"short_factor": [1.0 + i for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
# By transformers' name: GGUF's, and what the file must carry for the logits to come out right.
FAMILIES = {
    "llama": (
        "llama",
        {
            "attention_bias": True,
            "max_position_embeddings": 16384,
            "rope_parameters": {**LLAMA_3, "rope_theta": 5e5, ORIGINAL: 8192},
        },
    ),
    "mixtral": ("llama", {}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen2_moe": ("qwen2moe", {**EXPERTS, "shared_expert_intermediate_size": 96}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3moe", {**EXPERTS, "norm_topk_prob": True}),
    "qwen3_5_text": ("qwen35", DELTA_NET),
    "qwen3_5_moe_text": (
        "qwen35moe",
        DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 96},
    ),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {**WINDOW, "query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0}),
    "gemma3_text": (
        "gemma3",
        {
            **WINDOW,
            "query_pre_attn_scalar": 32,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            },
        },
    ),
    "phi3": (
        "phi3",
        {
            ORIGINAL: 64,
            "hidden_size": 128,
            "rope_parameters": {**LONG, **FACTORS, "partial_rotary_factor": 0.5},
        },
    ),
    "gpt_oss": ("gpt-oss", {**WINDOW, "rope_parameters": YARN | {"truncate": False}}),
}
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "vocab_size": "vocab_size",
}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    **{f"linear_attn.{x}": f"ssm_{x}" for x in ("dt", "conv1d", "norm")},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
}
# Where a block has its float16 scales, and the size that gives values of about 0.1.
K_SCALES = {"Q4_K": {0: 4e-4, 2: 3e-3}, "Q5_K": {0: 2e-4, 2: 3e-3}, "Q6_K": {208: 7e-5}}


class Source(NamedTuple):
    values: np.ndarray  # flat, and a view of the model's parameter if that is a matrix
    places: np.ndarray


def as_source(values):
    return Source(np.array(values, np.float32), np.arange(len(values)))


def original(family, **changes):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    sizes |= {"initializer_range": 0.1}
    model = tiny(family, torch.float32, **sizes | FAMILIES[family][1] | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "sinks" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model


def contents(model):
    """The architecture, its settings, and its tensors, each with the places of its values."""
    config, architecture = model.config, FAMILIES[model.config.model_type][0]
    settings = {key: value for key, name in KEYS.items() if (value := getattr(config, name, None))}
    if "expert_used_count" in settings:
        settings["expert_count"] = len(model.model.layers[0].mlp.experts.down_proj)
    if architecture == "gpt-oss":
        settings["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "gemma3":
        settings["attention.sliding_window_pattern"] = (
            config.layer_types.index("full_attention") + 1
        )
    if architecture.startswith("qwen35"):
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        settings["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        settings["rope.dimension_sections"] = [*config.rope_parameters["mrope_section"], 0]
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy().ravel()
        if name.endswith("A_log"):
            values = -np.exp(values)
        is_offset = architecture.startswith(("gemma", "qwen35")) and "linear_attn" not in name
        if is_offset and "norm" in name:
            values = values + 1
        places = np.arange(values.size).reshape(parameter.shape)
        for key, own in _stored(architecture, name, places, config).items():
            tensors[key] = Source(values, own)
    _add_rope(model, settings, tensors)
    return architecture, settings, tensors


def _stored(architecture, name, values, config):
    pattern = r"(?:model\.layers\.(\d+)\.)?(.*?)(?:[._](weight|bias))?"
    layer, module, leaf = re.fullmatch(pattern, name).groups()
    stored = ("{}" if layer is None else f"blk.{layer}.{{}}") + f".{leaf or 'weight'}"
    if module.startswith("mlp.experts"):
        is_gpt_oss = architecture == "gpt-oss"
        values = values.mT if is_gpt_oss and values.ndim == 3 else values
        if "down" in module:
            return {stored.format("ffn_down_exps"): values}
        gate, up = (values[:, ::2], values[:, 1::2]) if is_gpt_oss else np.split(values, 2, axis=1)
        return {stored.format("ffn_gate_exps"): gate, stored.format("ffn_up_exps"): up}
    own = NAMES[module]
    if module == "post_attention_layernorm" and architecture in (
        "gemma2",
        "gemma3",
        "gpt-oss",
        "qwen35",
        "qwen35moe",
    ):
        own = "post_attention_norm"
    if architecture == "llama" and own in ("attn_q", "attn_k"):
        halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    if own == "ssm_out":
        values = _heads_in_turn(values.T, config).T
    elif module.startswith("linear_attn") and own != "ssm_norm":
        values = _heads_in_turn(values, config)
    key = stored.format(own).removesuffix(".weight" if own == "ssm_a" else "")
    return {key: values.squeeze()}


def _heads_in_turn(rows, config):
    heads, keys = config.linear_num_value_heads, config.linear_num_key_heads
    count = min(len(rows), heads * config.linear_value_head_dim)
    others, own = np.split(rows, [len(rows) - count])
    by_key = own.reshape(keys, heads // keys, -1)
    return np.concatenate([others, by_key.swapaxes(0, 1).reshape(own.shape)])


def _add_rope(model, settings, tensors):
    rope = model.config.rope_parameters
    rope, width = rope.get("full_attention", rope), model.config.head_dim
    settings["rope.freq_base"] = float(rope["rope_theta"])
    settings["rope.dimension_count"] = int(width * rope.get("partial_rotary_factor", 1))
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, width, 2) / width)
        tensors["rope_freqs.weight"] = as_source(plain / model.model.rotary_emb.inv_freq.numpy())
        return
    if ORIGINAL in rope:
        settings["rope.scaling.original_context_length"] = rope[ORIGINAL]
    if rope["rope_type"] == "longrope":
        settings["rope.scaling.attn_factor"] = rope["attention_factor"]
        for each in ("long", "short"):
            tensors[f"rope_factors_{each}.weight"] = as_source(rope[f"{each}_factor"])
    elif rope["rope_type"] != "default":
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}


def _blocks(values, type_name, rng):
    """The gguf package cannot make the K types, so their blocks are random."""
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in K_SCALES:
        return gguf.quantize(values, kind)
    blocks = rng.integers(0, 256, (values.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    for start, size in K_SCALES[type_name].items():
        scales = (size * rng.uniform(0.5, 1, (len(blocks), 1))).astype(np.float16)
        blocks[:, start : start + 2] = scales.view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write(path, architecture, settings, tensors, types=(("", "Q8_0"),), metadata=(), **options):
    """A matrix gets the type of the first pair in `types` whose word is in its name.

    The stored values are written back into `tensors`, and so into the model that they came from.
    """
    writer, rng = gguf.GGUFWriter(path, architecture, **options), np.random.default_rng(0)
    own = {f"{architecture}.{key}": value for key, value in settings.items()}
    for key, value in (own | dict(metadata)).items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for name, (flat, places) in tensors.items():
        values = np.ascontiguousarray(flat[places])
        is_matrix = values.ndim > 1 and name.endswith("weight") and not re.search("_inp|conv", name)
        type_name = next(each for word, each in types if word in name) if is_matrix else "F32"
        stored, kind = _blocks(values, type_name, rng), gguf.GGMLQuantizationType[type_name]
        flat[places] = gguf.dequantize(stored, kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
