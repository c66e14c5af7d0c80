"""What a tensor's name says about its job in a model.

Only the name of the module that owns a tensor counts, and not those of its parents: the linear
layer `norm1.linear` is no norm.
"""

import re
from collections.abc import Container
from typing import NamedTuple

EXPERT_STACK = re.compile(r"(?P<module>.*\bexperts)\.(?P<layer>gate_up|down)_proj")
EXPERT = re.compile(r"(?P<layer>.*\bexperts)\.\d+\.(?P<projection>\w+)")  # the module of one
LLAMA_4 = ("llama4", "llama4_text")  # model types
# What a layer calls the matrix that it multiplies by, or a stack of them.
WEIGHT_LEAF = re.compile(r"(?:\w+_)?weight|\w+_proj|kernel|weight_[ih][hr]\w*|[wv]_?\w?\d?", re.I)
# vLLM makes one GEMM of each set, so its layers need one scheme and one nvfp4 global scale.
FUSED_IN_SOME_MODELS = ("g_proj", "b_proj", "f_a_proj", "g_a_proj", "output_gate_proj")
FUSED = (
    ("q_proj", "q_gate_proj", "k_proj", "v_proj", *FUSED_IN_SOME_MODELS),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("key_proj", "value_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

EMBEDDING, HEAD, NORM, ROUTER = "embedding", "output head", "norm", "router"
BIAS, CONVOLUTION, OTHER = "bias or scale", "convolution", "not a layer's weight"
TASK_HEAD = "task head"

# A module named for what it projects, such as `embedding_projection`, is a linear layer.
_LINEAR = re.compile(
    r"(?:^|_)(?:proj(?!_out$)[a-z]*|linear|dense|fc|mapping)(?:_?\d+|_in|_layer)?$"
)
_HEADS = re.compile(
    r"(?:^|[._])lm_head(?:\.decoder)?$|^(?:output|head|proj_out|vocab_projector)$"
    r"|^(?:output_projection|pred_layer\.proj)$|(?:^|\.)(?:embed_out|unembed\w*|predictions\.decoder)$"
)
# Those of classifiers and extractive question answering, which fine-tuning trains whole.
_TASK_HEADS = re.compile(
    r"(?P<word>score|(?:pre_)?classifier|classification_head|qa_outputs)(?:\.dense|\.out_proj)?"
)
_ROUTERS = re.compile(
    r"(?:^|[._])(?:router(?:\.\w+|_gate)?|expert_gate|gate_inp\w*)$|(?:^|\.)gate(?:\.wg)?$"
)
_OWNERS = {
    EMBEDDING: re.compile(
        r"emb(?:ed|d|$|_)|^(?:wte|wpe|shared|codebook)$|attention_bias$|^(?!to_).*_tokens?$"
        r"|^(?:patterns|prompt_ctx|recycle_disto|reference_points|shift|bias_values)$"
        r"|^quer(?:y|ies)_(?:feat|\d+_resolution)"
    ),
    NORM: re.compile(r"norm(?:\d*$|_)|^ln(?:\d*$|_)"),
    BIAS: re.compile(r"(?:^|_)(?:bias|scales?|a_log)(?:$|_table|_inv)"),
}
# Embeddings, of CTRL and EoMT, whose own names are those of linear layers elsewhere.
_EMBEDDINGS = re.compile(r"transformer\.w|query")
_TABLES = re.compile(r"(?:cos|sin)_cached|mel_filters|inv_freq|^pe$")
_HEAD_WORDS = re.compile(r"lm_head|output|head|proj_out|pred_layer|vocab|embed|decoder")
_ROUTER_WORDS = re.compile(r"router|expert_gate|gate_inp|gate")


class Role(NamedTuple):
    """Why a tensor is not a linear layer's weight to quantize."""

    kind: str
    word: str  # in its name, that shows it


def owner(name: str) -> str:
    """`down_proj`, of `mlp.down_proj.weight`. A member of a list goes by the list's name."""
    pieces = [piece for piece in name.removesuffix(".weight").split(".") if not piece.isdigit()]
    return pieces[-1].lower() if pieces else ""


def role(name: str, names: Container[str] = ()) -> Role | None:
    """None for a linear layer's weight, as far as names tell. `names` has the model's others."""
    module, own = name.removesuffix(".weight").lower(), owner(name)
    for kind, pattern, words in ((HEAD, _HEADS, _HEAD_WORDS), (ROUTER, _ROUTERS, _ROUTER_WORDS)):
        if found := pattern.search(module):
            return Role(kind, words.findall(found[0])[0])
    if found := _TASK_HEADS.fullmatch(module):
        return Role(TASK_HEAD, found["word"])
    if found := _TABLES.search(own):
        return Role(OTHER, found[0])
    if _EMBEDDINGS.fullmatch(module) and name.endswith(".weight"):
        return Role(EMBEDDING, "embed")
    if _LINEAR.search(own):
        return None
    has_bias = name.endswith(".weight") and name.removesuffix("weight") + "bias" in names
    for kind, pattern in _OWNERS.items():
        if (found := pattern.search(own)) and not (has_bias and kind != NORM):
            return Role(kind, found[0].strip("_0123456789"))
    return None


def fused_with(weight: str) -> list[str]:
    """The weights that vLLM would fuse with this one, if the model has them, and it among them."""
    parent, dot, layer = weight.removesuffix(".weight").rpartition(".")
    # transformers calls an attention's `g_proj` by the name of an MLP's gate.
    sets = [(*FUSED[0], "gate_proj"), *FUSED] if parent.endswith("attn") else FUSED
    layers = next((each for each in sets if layer in each), ())
    return [f"{parent}{dot}{each}.weight" for each in layers]


def is_embedding(name: str) -> bool:
    found = role(name)
    return found is not None and found.kind == EMBEDDING
