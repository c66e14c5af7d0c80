"""Trains LoRA adapters on a packed model: on one GPU, or sharded over several by FSDP2.

    python examples/fine_tune.py MODEL TEXT OUTPUT
    torchrun --nproc-per-node 8 examples/fine_tune.py MODEL TEXT OUTPUT

MODEL is a quantized checkpoint with its tokenizer, and TEXT is a text file to learn from.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import cuquant.nn


def main(command_line: Sequence[str] | None = None) -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--tokens", type=int, default=1024, help="in each sequence")
    parser.add_argument("--resume", help="a checkpoint that an earlier run left in its OUTPUT")
    args = parser.parse_args(command_line)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8")
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)  # or it warns of the length
    if len(ids) < args.tokens:
        parser.error(f"{args.text} has {len(ids)} tokens, and a sequence takes {args.tokens}")
    rows = ids.unfold(0, args.tokens, args.tokens)

    is_sharded = "LOCAL_RANK" in os.environ  # which torchrun sets
    training = transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        learning_rate=args.learning_rate,
        logging_steps=1,
        save_steps=0.5,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=not torch.cuda.is_available(),
        **({"fsdp": True, "fsdp_config": {"version": 2}} if is_sharded else {}),
    )

    # With no device_map it stays on the host, and FSDP2 moves only each rank's share to its GPU.
    model = cuquant.nn.from_pretrained(args.model, dtype=torch.bfloat16)
    has_experts = any(isinstance(each, cuquant.nn.Experts) for each in model.modules())
    adapters = peft.LoraConfig(
        r=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if has_experts else None,
        task_type="CAUSAL_LM",
    )
    transformers.set_seed(training.seed)
    model = peft.get_peft_model(model, adapters)

    dataset = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, training, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
