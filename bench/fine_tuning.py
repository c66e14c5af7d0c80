"""Times a LoRA step of gpt-oss-20b with random weights, and prints the figures as JSON.

python -m bench.fine_tuning [--json bench/results/h100-fine-tuning.json]
"""

import argparse
import gc
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from bench.models import PUBLISHED_GPT_OSS, build, seconds, tokens

RANK, ROUNDS, TRAINING_TOKENS = 16, 8, 1024
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "attention": None,
    "attention and experts": ["experts.gate_up_proj", "experts.down_proj"],
}


def adapted(stacks: list[str] | None, is_sharded: bool, layers: int | None) -> Any:
    torch.manual_seed(0)
    base = build(PUBLISHED_GPT_OSS, layers).train()
    base.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=RANK, target_modules=ATTENTION, target_parameters=stacks)
    model = peft.get_peft_model(base, config)
    if is_sharded:
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for module in (*base.model.layers, model):
            fully_shard(module, mp_policy=policy)
    return model


def measure(model: Any) -> dict[str, float]:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained), tokens(TRAINING_TOKENS)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return {
        "step ms": round(1e3 * seconds(step, ROUNDS), 1),
        "peak GB": round(torch.cuda.max_memory_reserved() / 1e9, 2),
        "trained parameters": sum(each.numel() for each in trained),
    }


def run(is_sharded: bool, layers: int | None) -> dict[str, dict[str, float]]:
    figures = {}
    for name, stacks in TARGETS.items():
        gc.collect()
        torch.cuda.empty_cache()  # or this model would be placed among the last one's blocks
        job = f"{name}, FSDP2" if is_sharded else name
        figures[job] = measure(adapted(stacks, is_sharded, layers))
        print(job, figures[job], file=sys.stderr, flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fine_tuning", description=__doc__)
    parser.add_argument("--json", type=Path, help="a file to write the figures to as well")
    parser.add_argument("--layers", type=int, help="cut the model to this many, as a quick check")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()

    figures = run(False, args.layers)
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        try:
            figures |= run(True, args.layers)
        finally:
            dist.destroy_process_group()

    pairs = [("attention and experts", "attention"), *((f"{n}, FSDP2", n) for n in TARGETS)]
    ratios = {
        f"{a} / {b}": round(figures[a]["step ms"] / figures[b]["step ms"], 2) for a, b in pairs
    }
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (torch, transformers, peft))
    machine = f"{torch.cuda.get_device_name()}, {versions}"
    text = json.dumps({"machine": machine, **figures, "ratios of time": ratios}, indent=1)
    print(text)
    if args.json:
        args.json.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
