"""A GGUF model's settings, as the values of a transformers config."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from cuquant.nn import private
from cuquant.nn.transformers.gguf_models.inventory import Inventory
from cuquant.nn.transformers.gguf_models.rotary import ORIGINAL_LENGTH, USUAL_BASE, read_rope

Config: TypeAlias = dict[str, Any]

SIZES = ("context_length", "embedding_length", "block_count", "attention.head_count")
EPSILON, WINDOW = "attention.layer_norm_rms_epsilon", "attention.sliding_window"
SHARED_WIDTH = "expert_shared_feed_forward_length"
# Values that change nothing, which some converters write for every model.
IDLE = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "rope.scaling.attn_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
# A file names one token that ends a text, and a chat model may end its turn with another.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>")


class Architecture(NamedTuple):
    model_type: str
    complete: Callable[[Inventory, Config], None]  # adds what sets it apart
    turn_ends: tuple[str, ...] = TURN_ENDS


def config_values(file: Inventory) -> Config:
    if not (architecture := ARCHITECTURES.get(file.architecture)):
        raise ValueError(
            f"{file.path} has the architecture {file.architecture!r}, and cuquant runs GGUF files "
            f"of {', '.join(ARCHITECTURES)}"
        )
    config = {"model_type": architecture.model_type, "dtype": "bfloat16", **_decoder(file)}
    config |= _token_ids(file, config["vocab_size"], architecture.turn_ends)
    architecture.complete(file, config)
    file.expect("attention.value_length", config["head_dim"])
    file.expect("rope.dimension_count", config["head_dim"])
    file.settings.pop("pooling_type", None)  # of hidden states, which is the caller's to do
    for key, value in IDLE.items():
        file.expect(key, value)
    file.check_no_setting_left()
    return config


def _decoder(file: Inventory) -> Config:
    """What all the architectures share with Llama."""
    names: Any = private.gguf_config_names("llama")
    config = {names[key]: file.number(key) for key in (*SIZES, EPSILON)}
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    if not any(name.startswith(f"blk.{layers - 1}.") for name in file.tensors):
        raise ValueError(f"{file.path} lacks the tensors of blk.{layers - 1}")
    if "token_embd.weight" not in file.tensors:
        raise ValueError(f"{file.path} lacks the tensor token_embd.weight")
    for key, default in (("attention.head_count_kv", heads), ("feed_forward_length", None)):
        if value := file.number(key, default):
            config[names[key]] = value
    file.expect("vocab_size", rows := file.tensors["token_embd.weight"].shape[0])
    head_dim = file.number("attention.key_length", config["hidden_size"] // heads)
    is_tied = "output.weight" not in file.tensors
    return config | {"vocab_size": rows, "head_dim": head_dim, "tie_word_embeddings": is_tied}


def _token_ids(file: Inventory, vocabulary: int, turn_ends: tuple[str, ...]) -> Config:
    def named(role: str) -> int | None:
        token = file.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return token if isinstance(token, int) and 0 <= token < vocabulary else None

    tokens = file.metadata.get("tokenizer.ggml.tokens", ())
    found = [*map(named, ("eos", "eot", "eom"))]
    found += [tokens.index(text) for text in turn_ends if text in tokens]
    ends = [token for token in dict.fromkeys(found) if token is not None]
    return {
        "bos_token_id": named("bos"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": named("padding"),
    }


def _with_rope(file: Inventory, config: Config) -> None:
    config["rope_parameters"] = read_rope(file, config["head_dim"])


def _with_partial_rope(file: Inventory, config: Config) -> None:
    width = file.number("rope.dimension_count", config["head_dim"])
    share = {"partial_rotary_factor": width / config["head_dim"]}
    config["rope_parameters"] = read_rope(file, width) | share


def _layer_types(layers: int, period: int, usual: str) -> list[str]:
    return [usual if (layer + 1) % period else "full_attention" for layer in range(layers)]


def _with_experts(file: Inventory, config: Config, count: str, width: str | None) -> None:
    """`count` and `width` are what the config calls those of its experts."""
    config[count] = file.number("expert_count")
    config["num_experts_per_tok"] = file.number("expert_used_count")
    if width:
        config[width] = file.number("expert_feed_forward_length")


def _llama(file: Inventory, config: Config) -> None:
    """Mistral and Mixtral are filed under it too."""
    _with_rope(file, config)
    if file.settings.get("expert_count"):
        config["model_type"] = "mixtral"
        _with_experts(file, config, "num_local_experts", None)
    else:
        config["attention_bias"] = "blk.0.attn_q.bias" in file.tensors
        config["mlp_bias"] = "blk.0.ffn_up.bias" in file.tensors


def _qwen2_moe(file: Inventory, config: Config) -> None:
    _with_rope(file, config)
    _with_experts(file, config, "num_experts", "moe_intermediate_size")
    config["shared_expert_intermediate_size"] = file.number(SHARED_WIDTH)
    config["norm_topk_prob"] = False


def _qwen3_moe(file: Inventory, config: Config) -> None:
    _with_rope(file, config)
    _with_experts(file, config, "num_experts", "moe_intermediate_size")
    file.expect(SHARED_WIDTH, 0)
    config["norm_topk_prob"] = True


def _qwen3_5(file: Inventory, config: Config) -> None:
    layers = config["num_hidden_layers"] - file.number("nextn_predict_layers", 0)
    # transformers has no module for the blocks that predict further tokens, in any checkpoint.
    drafts = tuple(f"blk.{each}." for each in range(layers, config["num_hidden_layers"]))
    file.tensors = {
        name: each for name, each in file.tensors.items() if not name.startswith(drafts)
    }
    _with_partial_rope(file, config)
    sections = file.settings.pop("rope.dimension_sections", None)
    if not isinstance(sections, list) or any(sections[3:]):
        raise file.refusal("rope.dimension_sections", sections)
    config["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    period, heads = file.number("full_attention_interval", 4), file.number("ssm.time_step_rank")
    config |= {
        "num_hidden_layers": layers,
        "layer_types": _layer_types(layers, period, "linear_attention"),
        "linear_conv_kernel_dim": file.number("ssm.conv_kernel"),
        "linear_key_head_dim": file.number("ssm.state_size"),
        "linear_num_key_heads": file.number("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.number("ssm.inner_size") // heads,
    }


def _qwen3_5_moe(file: Inventory, config: Config) -> None:
    _qwen3_5(file, config)
    _with_experts(file, config, "num_experts", "moe_intermediate_size")
    config["shared_expert_intermediate_size"] = file.number(SHARED_WIDTH)


def _gpt_oss(file: Inventory, config: Config) -> None:
    _with_rope(file, config)
    _with_experts(file, config, "num_local_experts", "intermediate_size")
    config["sliding_window"] = file.number(WINDOW)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = False  # as it was trained; GGUF has no key for it


def _phi3(file: Inventory, config: Config) -> None:
    length = file.settings.get(ORIGINAL_LENGTH, config["max_position_embeddings"])
    _with_partial_rope(file, config)
    if config["rope_parameters"]["rope_type"] == "longrope":
        config["rope_parameters"]["factor"] = config["max_position_embeddings"] / length
    config["original_max_position_embeddings"] = length
    config["sliding_window"] = file.number(WINDOW, None)


def _gemma_query_scalar(config: Config, layers_of_27b: int) -> int:
    """No key holds it. Only the 27B models depart from their heads' size."""
    if config["num_hidden_layers"] == layers_of_27b:
        return config["hidden_size"] // config["num_attention_heads"]
    return config["head_dim"]


def _gemma2(file: Inventory, config: Config) -> None:
    _with_rope(file, config)
    config["query_pre_attn_scalar"] = _gemma_query_scalar(config, 46)
    config["sliding_window"] = file.number(WINDOW, 4096)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        config[key] = float(file.number(key))


def _gemma3(file: Inventory, config: Config) -> None:
    local = float(file.number("rope.freq_base_swa", USUAL_BASE))
    config["rope_parameters"] = {
        "full_attention": read_rope(file, config["head_dim"]),
        "sliding_attention": {"rope_type": "default", "rope_theta": local},
    }
    config["query_pre_attn_scalar"] = _gemma_query_scalar(config, 62)
    config["final_logit_softcapping"] = file.number("final_logit_softcapping", None)
    config["sliding_window"] = file.number(WINDOW)
    period = file.number("attention.sliding_window_pattern", 6)
    config["layer_types"] = _layer_types(config["num_hidden_layers"], period, "sliding_attention")


ARCHITECTURES = {
    "llama": Architecture("llama", _llama),
    "qwen2": Architecture("qwen2", _with_rope),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3": Architecture("qwen3", _with_rope),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5_moe),
    "gemma": Architecture("gemma", _with_rope),
    "gemma2": Architecture("gemma2", _gemma2),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "phi3": Architecture("phi3", _phi3, ("<|end|>",)),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, ("<|return|>", "<|call|>")),
}
