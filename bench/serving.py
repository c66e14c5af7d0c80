"""Times vLLM with and without the plug-in, on random weights. The performance page has the method.

    python -m bench.serving [PATTERN ...] [--json bench/results/h200-vllm.json]

A job runs if its name matches any pattern. An engine takes over a minute to start, so the chosen
ones start side by side, and take turns to be timed. Choose no more than fit in the GPU's memory.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from bench.architectures import (
    GPT_OSS,
    LLAMA,
    NEW_TOKENS,
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    QWEN,
    config_of,
)

BATCHES = (1, 16, 64)
OURS, DEFAULT = "cuquant", "default"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the engine sees `fill`
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}


def _compressed(format: str, weights: dict[str, Any], inputs: Any = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": f"{format}-quantized",
        "config_groups": {"all": group},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


_FP8 = {"type": "float", "num_bits": 8}
SETTINGS = {
    "int4": _compressed(
        "pack", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    ),
    "nvfp4": _compressed(
        "nvfp4-pack", {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    ),
    "fp8": _compressed(
        "float", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}
    ),
    "mxfp4": {"quant_method": "mxfp4"},
}


class Job(NamedTuple):
    model: str
    weights: str
    kernels: str  # ours, vLLM's default, or one of its back ends

    def __str__(self) -> str:
        return ", ".join(self)


# With the back ends that are fastest at some batch size.
JOBS = [
    Job(model, weights, kernels)
    for model, weights, stock in [
        (LLAMA, "int4", [DEFAULT, "humming"]),
        (LLAMA, "nvfp4", [DEFAULT, "humming"]),
        (LLAMA, "fp8", [DEFAULT]),
        (GPT_OSS, "mxfp4", [DEFAULT, "humming"]),
        (QWEN, "int4", [DEFAULT]),
    ]
    for kernels in (OURS, *stock)
]


def fill(loader: Any, model: Any, model_config: Any) -> None:
    """Weights of a trained model's size. vLLM's own dummy ones leave the codes unset.

    The embedding outweighs the layers, so that tokens differ, and take varied routes.
    """
    import torch

    for name, parameter in model.named_parameters():
        values, leaf = parameter.data, name.rpartition(".")[2]
        torch.manual_seed(zlib.crc32(name.encode()))
        if "bias" in leaf or "g_idx" in leaf:
            values.zero_()
        elif "norm" in name or "input_" in leaf or "sinks" in leaf:
            values.fill_(1)
        elif "global_scale" in leaf:
            values.fill_(300)
        elif "scale" in leaf:  # a power of two for mxfp4, and nvfp4's lie under the global scale
            sizes = {torch.uint8: 119, torch.float8_e4m3fn: 1.0}
            values.copy_(
                torch.full(values.shape, sizes.get(values.dtype, 0.003), device=values.device)
            )
        elif values.dtype in (torch.uint8, torch.int32) and "shape" not in leaf:
            codes = values.view(torch.uint8).random_(256)
            if values.dtype == torch.int32:  # int4's code 0 stands for -8, which has no opposite
                codes |= ((codes & 15) == 0).byte() * 8 | (codes < 16).byte() * 128
        elif values.dtype == torch.float8_e4m3fn:
            values.copy_(torch.randn(values.shape, device=values.device) * 3)
        elif values.is_floating_point():
            values.normal_(std=1 if "embed" in name else 0.01)


def start(job: Job, folder: Path, layers: int | None) -> Any:
    import transformers
    import vllm
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = fill
    config = transformers.AutoConfig.for_model(**config_of(job.model, layers), dtype="bfloat16")
    config.quantization_config = SETTINGS[job.weights]
    config.save_pretrained(folder)
    kernels = {"linear_backend": job.kernels, "moe_backend": job.kernels}
    return vllm.LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=PREFILL_TOKENS + 1,
        max_num_batched_tokens=PREFILL_TOKENS + 1,
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=3 * 2**29,
        gpu_memory_utilization=0.01,  # only what must be free at the start, given the line above
        enable_prefix_caching=False,
        disable_log_stats=True,
        compilation_config={
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [*BATCHES],
        },
        **{OURS: {"quantization": OURS}, DEFAULT: {}}.get(job.kernels, kernels),
    )


def seconds(engine: Any, batch: int, length: int, new: int, rounds: int) -> float:
    """The best round."""
    import torch
    import vllm

    ids = torch.randint(3, 100000, (batch, length), generator=torch.Generator().manual_seed(0))
    prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        times.append(time.perf_counter() - began)
    return min(times)


def run(job: Job, shared: Path, layers: int | None, results: Path | None, profiles: bool) -> None:
    began = time.perf_counter()
    engine = start(job, shared / str(job), layers)
    figures = {"start s": time.perf_counter() - began}
    for batch, length in (*((batch, PROMPT_TOKENS) for batch in BATCHES), (1, PREFILL_TOKENS - 2)):
        seconds(engine, batch, length, 3, 1)
    _marker(shared, job).unlink()
    while any(shared.glob("*.starting")):  # the others' compilers would slow the host's part
        time.sleep(0.1)

    with FileLock(shared / "timing.lock"):
        for batch in BATCHES:  # without the time to the first token
            first, whole = (
                seconds(engine, batch, PROMPT_TOKENS, new, 2) for new in (1, NEW_TOKENS)
            )
            figures[f"tokens/s for {batch}"] = batch * (NEW_TOKENS - 1) / (whole - first)
        figures["prefill ms"] = 1e3 * seconds(engine, 1, PREFILL_TOKENS, 1, 3)
        figures = {name: round(value, 1) for name, value in figures.items()}
        print(job, figures, flush=True)
        if results:
            _record(results, job, figures)
        if profiles:
            print_kernels(f"{job}: prefill", partial(seconds, engine, 1, PREFILL_TOKENS, 1, 1))
            print_kernels(f"{job}: 16 x 32 tokens", partial(seconds, engine, 16, 1, 32, 1))


def print_kernels(title: str, work: Callable[[], Any]) -> None:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    rows = [f"{k.device_time_total / 1e3:8.2f} ms {k.count:5} {k.key[:240]}" for k in kernels[:12]]
    print(title, *rows, sep="\n", flush=True)


def _marker(shared: Path, job: Job) -> Path:
    return shared / f"{job}.starting"


def _record(path: Path, job: Job, figures: dict[str, float]) -> None:
    import torch
    import vllm

    record = json.loads(path.read_bytes()) if path.exists() else {}
    record |= {
        "machine": f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}",
        str(job): figures,
    }
    path.write_text(json.dumps(record, indent=1) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--json", type=Path, help="a file in which to update the jobs' figures")
    parser.add_argument("--layers", type=int, help="cut the models to this many, as a quick check")
    parser.add_argument("--profile", action="store_true", help="also print the costliest kernels")
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        run(JOBS[int(args.job[0])], Path(args.job[1]), args.layers, args.json, args.profile)
        return 0
    jobs = [job for job in JOBS if any(re.search(each, str(job)) for each in args.patterns)]
    if not jobs:
        parser.error(f"the jobs are: {'; '.join(map(str, JOBS))}")
    with tempfile.TemporaryDirectory() as shared:
        for job in jobs:
            _marker(Path(shared), job).touch()

        def in_a_process(job: Job) -> int:
            command = [sys.executable, "-m", "bench.serving", *sys.argv[1:], "--job"]
            status = subprocess.call(
                [*command, str(JOBS.index(job)), shared], env=os.environ | ENVIRONMENT
            )
            _marker(Path(shared), job).unlink(missing_ok=True)
            return status

        with ThreadPoolExecutor(len(jobs)) as pool:
            return int(any(list(pool.map(in_a_process, jobs))))


if __name__ == "__main__":
    sys.exit(main())
