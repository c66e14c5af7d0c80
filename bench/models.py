"""Times whole models with random weights. The performance page has the method.

    python -m bench.models [PATTERN ...] [--json bench/results/h200-models.json]

A job runs if its name matches any pattern, which is a regular expression.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import cuquant as cq
import cuquant.nn
from bench.architectures import (
    GPT_OSS,
    LLAMA,
    NEW_TOKENS,
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    QWEN,
    config_of,
)
from bench.harness import copy_bytes_per_second

ROUNDS, BATCH, LONG_PROMPT = 4, 16, 8192
DEVICE = "cuda"
FP8_ROWS = cq.Quantizer("fp8_e4m3", block="row")
Figures = Iterator[tuple[str, float]]


class Variant(NamedTuple):
    model: str
    name: str
    steps: tuple[dict[str, Any], ...]  # the arguments of each call of quantize_model
    takes_8_bit_inputs: bool = False

    def __str__(self) -> str:
        return f"{self.model}, {self.name}"


EXPERTS = {"format": "mxfp4", "include": ["experts"]}
INT4 = Variant(LLAMA, "int4", ({"format": "int4"},), True)
NVFP4 = Variant(LLAMA, "nvfp4", ({"format": "nvfp4"},))
QWEN_INT4 = Variant(QWEN, "int4", ({"format": "int4"},), True)
PUBLISHED_GPT_OSS = Variant(GPT_OSS, "mxfp4 experts", (EXPERTS,), True)
VARIANTS = [
    INT4,
    Variant(
        LLAMA,
        "int4, int8 head",
        ({"format": "int4"}, {"format": "int8", "block": "row", "include": ["lm_head"]}),
    ),
    NVFP4,
    Variant(LLAMA, "mxfp4", ({"format": "mxfp4"},), True),
    Variant(LLAMA, "nf4", ({"format": "nf4"},)),
    Variant(LLAMA, "fp8", ({"format": FP8_ROWS},), True),
    QWEN_INT4,
    PUBLISHED_GPT_OSS,
    Variant(GPT_OSS, "mxfp4 experts, nvfp4 attention", (EXPERTS, {"format": "nvfp4"})),
]


def build(variant: Variant, layers: int | None, **options: Any) -> Any:
    """Each layer has its own copy of one layer's weights, so that no 16-bit model is ever held."""

    def made(device: str, count: int | None) -> Any:
        config = transformers.AutoConfig.for_model(**config_of(variant.model, count))
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.get_input_embeddings().weight.data.normal_()  # so that tokens take varied routes
        for step in variant.steps:
            cuquant.nn.quantize_model(model, **step, **options)
        return model.eval()

    model, small = made("meta", layers), made(DEVICE, 1)
    weights = small.state_dict()
    copies = {
        name: weights[re.sub(r"layers\.\d+", "layers.0", name)].clone()
        for name in model.state_dict()
    }
    model.load_state_dict(copies, assign=True)
    model.model.rotary_emb = small.model.rotary_emb
    return model


def tokens(count: int, batch: int = 1) -> torch.Tensor:
    return torch.randint(3, 100000, (batch, count), device=DEVICE)


def seconds(call: Callable[[], Any], rounds: int = ROUNDS) -> float:
    """The best round."""
    best = float("inf")
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best


def generating(
    model: Any, prompt: torch.Tensor, count: int = NEW_TOKENS, **more: Any
) -> Callable[[], Any]:
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return partial(model.generate, prompt, **lengths, do_sample=False, **more)


def generate(variant: Variant, layers: int | None) -> Figures:
    model = build(variant, layers)
    yield "tokens/s", NEW_TOKENS / seconds(generating(model, tokens(PROMPT_TOKENS)))
    yield "floor tokens/s", copy_bytes_per_second() / bytes_per_token(model)
    batch = generating(model, tokens(PROMPT_TOKENS, BATCH))
    yield f"tokens/s for {BATCH}", BATCH * NEW_TOKENS / seconds(batch, 2)
    yield "prefill ms", 1e3 * seconds(generating(model, tokens(PREFILL_TOKENS), 1))
    assert "transformers' own" not in cuquant.nn.describe(model), cuquant.nn.describe(model)
    if variant.takes_8_bit_inputs:
        del model, batch
        model = build(variant, layers, quantize_inputs=FP8_ROWS)
        yield "fp8 prefill ms", 1e3 * seconds(generating(model, tokens(PREFILL_TOKENS), 1))


def bytes_per_token(model: Any) -> float:
    """Every weight once, but for the embedding and the experts that are not chosen."""
    config = model.config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    sizes = ((name, each.nbytes) for name, each in model.named_parameters() if "embed" not in name)
    return sum(size * (share if "experts" in name else 1) for name, size in sizes)


def token_by_kernel(variant: Variant, layers: int | None) -> Figures:
    """Kernels overlap, so each is charged the time from the end of the one before to its own."""
    call = generating(build(variant, layers), tokens(PROMPT_TOKENS))
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
    kernels = [each for each in profile.events() if each.device_type.name == "CUDA"]
    kernels.sort(key=lambda each: each.time_range.end)
    ends = [index for index, each in enumerate(kernels) if "ArgMax" in each.name]
    steps, spent = ends[NEW_TOKENS // 2 :], Counter[str]()
    for index in range(steps[0] + 1, steps[-1] + 1):
        before, kernel, after = kernels[index - 1 : index + 2]
        spent[_role(before.name, kernel.name, after.name)] += (
            kernel.time_range.end - before.time_range.end
        )
    yield from ((role, total / (len(steps) - 1)) for role, total in spent.most_common())


def _role(before: str, name: str, after: str) -> str:
    if "StoreGated" in name:
        return "gate and up"
    if "gemv<" in name or "down_and_sum" in name:
        neighbours = {"append_kv": (after, "QKV"), "route<": (after, "router")}
        neighbours |= {"StoreGated": (before, "down"), "attention": (before, "attention's output")}
        return next((role for word, (text, role) in neighbours.items() if word in text), "head")
    roles = {"norm_forward": "norms", "append_kv": "append_kv", "attention": "attention"}
    roles |= {"route<": "route"}
    return next((role for word, role in roles.items() if word in name), "torch: choosing the token")


def example(variant: Variant, layers: int | None) -> Figures:
    import cupy

    from examples.decoder import Decoder

    model, weights = build(variant, layers), {}
    for name, module in model.named_modules():
        if isinstance(module, cuquant.nn.Linear):
            weights[f"{name}.weight"] = module.quantized.map(cupy.from_dlpack)
        elif hasattr(module, "weight"):
            weights[f"{name}.weight"] = cupy.from_dlpack(module.weight.detach())
    prompt = tokens(PROMPT_TOKENS)[0].tolist()
    with cupy.cuda.Stream():
        decoder = Decoder(
            config_of(variant.model, layers), weights, cupy, PROMPT_TOKENS + NEW_TOKENS
        )
        yield (
            "tokens/s",
            NEW_TOKENS / seconds(lambda: list(islice(decoder.generate(prompt), NEW_TOKENS))),
        )


def long_context(layers: int | None) -> Figures:
    """The median time between tokens, after the first few."""

    class Clock(list[float]):
        def put(self, _: Any) -> None:
            self.append(time.perf_counter())

        def end(self) -> None: ...

    for cache_format in (None, "int8", "int4"):
        model, clock = build(INT4, layers, cache_format=cache_format), Clock()
        generating(model, tokens(LONG_PROMPT, BATCH), 32, streamer=clock)()
        yield f"{cache_format or 'bf16'} cache ms", 1e3 * float(np.median(np.diff(clock[-25:])))
        del model


def first_call(layers: int | None) -> Figures:
    """In a new process each time. The weights' quantizer has compiled before the clock starts."""
    code = f"from bench.models import *; m = build(INT4, {layers}); "
    code += "print(seconds(generating(m, tokens(PROMPT_TOKENS)), 1))"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"CUPY_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
        for state in ("empty", "full"):
            printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
            yield f"s with the kernel cache {state}", float(printed.split()[-1])


def loading(layers: int | None) -> Figures:
    """Device memory, as a 16-bit folder is packed, and then as the packed folder is opened."""
    with tempfile.TemporaryDirectory() as work:
        plain, packed = Path(work, "plain"), Path(work, "packed")
        build(Variant(LLAMA, "bf16", ()), layers).save_pretrained(plain)
        for folder, format in ((plain, "nvfp4"), (packed, None)):
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            model = cuquant.nn.from_pretrained(folder, format=format, device_map=DEVICE)
            yield f"{folder.name} s", time.perf_counter() - start
            yield f"{folder.name} peak GB", torch.cuda.max_memory_reserved() / 1e9
            if format:
                yield "model GB", model.get_memory_footprint() / 1e9
                model.save_pretrained(packed)
            del model


def host_time(layers: int | None) -> Figures:
    from bench.call_cost import host_microseconds

    x = torch.randn(4, 256, dtype=torch.bfloat16, device=DEVICE)
    calls: dict[str, Callable[[], Any]] = {}
    for bias in (False, True):
        theirs = torch.nn.Linear(256, 256, bias, DEVICE, x.dtype)
        ours: Any = cuquant.nn.Linear(cq.quantize(theirs.weight.detach(), "nvfp4"), theirs.bias)
        for name, layer in (("torch", theirs), ("cuquant", ours)):
            calls[f"{name}{' with bias' if bias else ''} µs"] = partial(layer, x)
    with torch.no_grad():
        yield from host_microseconds(calls).items()


JOBS: dict[str, Callable[[int | None], Figures]] = {
    **{f"generate {variant}": partial(generate, variant) for variant in VARIANTS},
    **{f"example {variant}": partial(example, variant) for variant in (INT4, NVFP4)},
    f"a token of {BATCH} sequences of {LONG_PROMPT}, {INT4}": long_context,
    f"first call, {INT4}": first_call,
    f"loading {LLAMA}": loading,
    "host time of Linear": host_time,
    # Last, since the profiler slows later launches.
    **{f"kernels {v}": partial(token_by_kernel, v) for v in (INT4, QWEN_INT4, PUBLISHED_GPT_OSS)},
}


def _record(path: Path, job: str, figures: dict[str, float]) -> None:
    record = json.loads(path.read_bytes()) if path.exists() else {}
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    record |= {"machine": f"{torch.cuda.get_device_name()}, {versions}", job: figures}
    path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--json", type=Path, help="a file in which to update the jobs' figures")
    parser.add_argument("--layers", type=int, help="cut the models to this many, as a quick check")
    args = parser.parse_args()
    names = [name for name in JOBS if any(re.search(each, name) for each in args.patterns)]
    if not names:
        parser.error(f"the jobs are: {'; '.join(JOBS)}")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    for name in names:
        torch.manual_seed(0)
        figures = {figure: round(value, 2) for figure, value in JOBS[name](args.layers)}
        print(name, figures, flush=True)
        if args.json:
            _record(args.json, name, figures)


if __name__ == "__main__":
    main()
