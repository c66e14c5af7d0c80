"""Llama and Qwen on CuPy and cuquant alone: a token is one replay of a CUDA graph.

    pip install tokenizers
    python examples/decoder.py MODEL_FOLDER "What is the capital of France?" [--cache int8] [--cpu]

The folder may be in any layout that `cuquant.load` reads. With --cpu, the same code runs on NumPy.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import cuquant as cq

Array = Any  # NumPy's, CuPy's, or a QuantizedArray over either

CACHES = {
    "int8": cq.Quantizer("int8", block="row"),
    "fp8_e4m3": cq.Quantizer("fp8_e4m3", block="row"),
    "int4": cq.Quantizer("int4", block=32, symmetric=False),
}
# A user's turn, by a token that only the models with that template have.
TURNS = {
    "<|im_start|>": "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "<|eot_id|>": "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
}


def rotary_frequencies(config: Mapping[str, Any], head_dim: int) -> np.ndarray:
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    frequencies = rope.get("rope_theta", 1e4) ** -(np.arange(0, head_dim, 2) / head_dim)
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling == "llama3":  # slows the low frequencies, and blends in between
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return frequencies * (kept + (1 - kept) / rope["factor"])
    if scaling != "default":
        raise ValueError(f"this example has no {scaling} scaling of rotary frequencies")
    return frequencies


class Decoder:
    """One sequence of up to `length` tokens. `xp` is cupy or numpy."""

    def __init__(
        self,
        config: Mapping[str, Any],
        weights: Mapping[str, Array],
        xp: Any,
        length: int,
        cache: cq.Quantizer | None = None,
    ) -> None:
        kind = config["model_type"], config["hidden_act"], bool(config.get("use_sliding_window"))
        if kind not in [(name, "silu", False) for name in ("llama", "qwen2", "qwen3")]:
            raise ValueError(f"this example runs Llama, Qwen2 and Qwen3, not {kind}")
        dtype, unused = ml_dtypes.bfloat16, set(weights)

        def joined(*names: str) -> Array:
            """Tensors side by side, on the device. None if the model has no such ones."""
            unused.difference_update(names)
            if names[0] not in weights:
                return None
            whole: Array = np.concatenate([weights[name] for name in names])
            is_packed = isinstance(whole, cq.QuantizedArray)
            return whole.map(xp.asarray) if is_packed else xp.asarray(whole.astype(dtype))

        def linear(path: str, *layers: str, **options: Any) -> Callable[[Array], Array]:
            weight, bias = (
                joined(*(f"{path}{n}_proj.{p}" for n in layers)) for p in ("weight", "bias")
            )
            return partial(cq.linear, weight=weight, bias=bias, **options)

        def norm(name: str) -> Callable[..., Array]:
            return partial(cq.rms_norm, weight=joined(f"{name}.weight"), eps=config["rms_norm_eps"])

        def empty_cache() -> Array:
            zeros = xp.zeros((1, length, self.kv_heads, head_dim), dtype)
            return zeros if cache is None else cq.quantize(zeros, cache)

        self.xp, self.length = xp, length
        self.token, self.position = xp.zeros((2, 1, 1), int)
        self.graph: Any = None
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        angles = xp.asarray(np.arange(length)[:, None] * rotary_frequencies(config, head_dim))
        cos, sin = xp.cos(angles).astype(np.float32), xp.sin(angles).astype(np.float32)
        append = partial(
            cq.append_kv, cos=cos, sin=sin, eps=config["rms_norm_eps"], hadamard=bool(cache)
        )
        self.layers = [
            (
                norm(f"{at}input_layernorm"),
                linear(f"{at}self_attn.", "q", "k", "v"),
                partial(
                    append, **{n: joined(f"{at}self_attn.{n}.weight") for n in ("q_norm", "k_norm")}
                ),
                (empty_cache(), empty_cache()),
                linear(f"{at}self_attn.", "o"),
                norm(f"{at}post_attention_layernorm"),
                linear(f"{at}mlp.", "gate", "up", activation="swiglu"),
                linear(f"{at}mlp.", "down"),
            )
            for at in (f"model.layers.{index}." for index in range(config["num_hidden_layers"]))
        ]
        table, head = joined("model.embed_tokens.weight"), joined("lm_head.weight")
        if head is None and not config.get("tie_word_embeddings"):
            raise ValueError("the model lacks lm_head.weight")
        self.embed, self.norm = partial(cq.embedding, weight=table, dtype=dtype), norm("model.norm")
        self.head = partial(cq.linear, weight=table if head is None else head, dtype=np.float32)
        # Scales of activations belong to other engines' kernels.
        if strays := [name for name in unused if name.endswith(("weight", "bias"))]:
            raise ValueError(f"this example has no place for {min(strays)}")

    def __call__(self, tokens: Array, positions: Array) -> Array:
        """The logits after the last of `tokens`, which are [1, T] like their `positions`."""
        h = x = self.embed(tokens)
        for index, (attn_norm, qkv, append, cache, out, mlp_norm, gate_up, down) in enumerate(
            self.layers
        ):
            h, x = attn_norm(h, residual=x) if index else (attn_norm(h), x)
            heads = qkv(h).reshape(*tokens.shape, self.heads + 2 * self.kv_heads, -1)
            q, k, v = self.xp.split(heads, [self.heads, self.heads + self.kv_heads], axis=2)
            q = append(q, k, v, *cache, positions)
            h = out(cq.attention(q, cache[0], cache[1], positions).reshape(*tokens.shape, -1))
            h, x = mlp_norm(h, residual=x)
            h = down(gate_up(h))
        return self.head(self.norm(h[0, -1], residual=x[0, -1])[0])

    def step(self) -> None:
        self.token[...] = self(self.token, self.position).argmax()
        self.position += 1

    def generate(self, prompt: list[int]) -> Iterator[int]:
        """Greedy tokens, until the cache is full. A GPU needs a stream other than the default."""
        xp = self.xp
        self.token[...] = self(xp.asarray([prompt]), xp.arange(len(prompt))[None]).argmax()
        self.position[...] = len(prompt)
        for _ in range(self.length - len(prompt)):
            yield self.token.item()
            if self.graph:
                self.graph.launch()
                continue
            self.step()
            if xp is not np:  # that step has compiled every kernel
                stream = xp.cuda.get_current_stream()
                stream.begin_capture()
                self.step()
                self.graph = stream.end_capture()


def main() -> None:
    from tokenizers import Tokenizer, decoders

    parser = argparse.ArgumentParser(description="Answer a prompt with a Llama or Qwen model.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=256, help="the longest answer")
    parser.add_argument("--cache", choices=CACHES, help="quantize the KV cache")
    parser.add_argument("--cpu", action="store_true", help="run on NumPy")
    args = parser.parse_args()
    xp: Any = np
    if not args.cpu:
        try:
            xp = __import__("cupy")
            xp.cuda.Stream().use()
        except (ImportError, RuntimeError) as error:
            parser.error(f"CuPy has no GPU to use ({error}); --cpu runs on NumPy")

    config = json.loads((args.folder / "config.json").read_bytes())
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    turn = next((text for mark, text in TURNS.items() if tokenizer.token_to_id(mark)), "{}")
    prompt = tokenizer.encode(turn.format(args.prompt)).ids
    ends = {
        *np.ravel(config["eos_token_id"]),
        *map(tokenizer.token_to_id, ("<|im_end|>", "<|eot_id|>")),
    }
    model = Decoder(
        config, cq.load(args.folder), xp, len(prompt) + args.tokens, CACHES.get(args.cache)
    )
    text = decoders.DecodeStream(skip_special_tokens=True)
    for token in model.generate(prompt):
        if token in ends:
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
