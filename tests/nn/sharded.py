"""What each rank checks under FSDP2. test_sharding.py starts the ranks."""

import copy
import gc
import os
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import tokenizers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import cuquant as cq
from cuquant.core.formats import K_BLOCK, TARGET_FORMATS
from cuquant.nn import describe, from_pretrained, quantize_model
from cuquant.nn.packed import PackedModule
from examples import fine_tune
from tests.nn.models import IDS, assert_near, logits, tiny
from tests.support.k_quants import K_QUANTS, random_k_quant

QUANTIZERS = {name: cq.Quantizer(name) for name in TARGET_FORMATS} | {
    "q5_k": "q5_k",  # which stands for the formats that only GGUF files bring
    "int4 with zero points": cq.Quantizer("int4", block=32, symmetric=False),
    "fp8 in tiles": cq.Quantizer("fp8_e4m3", block=(128, 128)),  # fewer rows of scales than ranks
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


@contextmanager
def process_group(device, folder, rank=0, ranks=1):
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        yield init_device_mesh(device, (ranks,))
    finally:
        dist.destroy_process_group()


def packed(family, quantizer, device, **options):
    """Packed from float32, so that int4 has scales that a cast would round."""
    if quantizer in K_QUANTS:
        model = packed(family, cq.Quantizer("int4", block=K_BLOCK), "cpu", **options)
        return with_k_quants(model, quantizer).to(device)
    width = max(64, quantizer.block if isinstance(quantizer.block, int) else 0)
    sizes = {"hidden_size": width, "intermediate_size": width, "head_dim": width // 2}
    model = tiny(family, torch.float32, attn_implementation="eager", **sizes).to(device)
    return quantize_model(model, quantizer, **options).bfloat16()


def with_k_quants(model, format):
    rng = np.random.default_rng(0)
    for module in model.modules():
        if isinstance(module, PackedModule):
            for prefix, weight in zip(module.prefixes, module.weights, strict=True):
                module._register_weight(prefix, random_k_quant(rng, format, weight.shape))
    return model


def adapted(model):
    torch.manual_seed(1)
    has_experts = hasattr(model.config, "num_local_experts")
    config = peft.LoraConfig(
        r=4,
        target_modules=["q_proj", "o_proj"],
        target_parameters=STACKS if has_experts else None,
        init_lora_weights=False,
    )
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False).train()


def shard(model, mesh, **options):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def parts(model):
    return {
        f"{path}.{name}": getattr(module, name)
        for path, module in model.named_modules()
        if isinstance(module, PackedModule)
        for name in module.all_part_names()
    }


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def joined(tensors):
    return torch.cat([whole(each).detach().float().flatten() for each in tensors])


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


def assert_holds_its_share(model, ranks):
    """Counted by storage, so that a view of the whole would show."""
    own = [each.to_local() if isinstance(each, DTensor) else each for each in parts(model).values()]
    held = sum(each.untyped_storage().nbytes() for each in own)
    total = sum(each.numel() * each.itemsize for each in parts(model).values())
    assert abs(held * ranks / total - 1) < 0.01, (held, total)


def backward(model, row, device):
    ids = IDS[row % len(IDS)][None].to(device)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


def check_training(family, quantizer, mesh, folder):
    """With float32 adapters that are gathered in bfloat16, and with gradient checkpointing."""
    device, rank, ranks = mesh.device_type, mesh.get_rank(), mesh.size()
    alone, losses, gradients = adapted(packed(family, quantizer, device)), [], []
    model = copy.deepcopy(alone).cpu()
    for row in range(ranks):
        losses.append(backward(alone, row, device))
        gradients.append(joined(each.grad for each in trained(alone)))
        alone.zero_grad()

    for each in trained(model):
        each.data = each.data.float()
    model.gradient_checkpointing_enable()
    resumed = shard(copy.deepcopy(model), mesh, mp_policy=MIXED)
    shard(model, mesh, mp_policy=MIXED)
    optimizer, its_own = (torch.optim.AdamW(trained(each), 0.01) for each in (model, resumed))
    assert_near(backward(model, rank, device), losses[rank], 1e-5)
    assert_near(joined(each.grad for each in trained(model)), sum(gradients) / ranks, 1e-5)
    assert_holds_its_share(model, ranks)
    optimizer.step()
    optimizer.zero_grad()

    def state_of(*both):
        return dict(zip(("model", "optimizer"), get_state_dict(*both), strict=True))

    dcp.save(state_of(model, optimizer), checkpoint_id=folder)
    for each in resumed.parameters():
        each.detach().zero_()
    dcp.load(state := state_of(resumed, its_own), checkpoint_id=folder)
    set_state_dict(
        resumed, its_own, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same({name: whole(each) for name, each in parts(resumed).items()}, parts(alone))
    second = [backward(each, rank, device) for each in (model, resumed)]
    assert second[0] != losses[rank]
    assert_near(*second, 1e-5)
    for each in (optimizer, its_own):
        each.step()
    assert_near(joined(trained(resumed)), joined(trained(model)), 1e-5)


def formats(mesh, folder, names=QUANTIZERS):
    for name in names:
        for family in ("llama", "gpt_oss"):
            print("training", family, "in", name, flush=True)
            check_training(family, QUANTIZERS[name], mesh, folder / family / name)


def whole_state_dicts(mesh, folder):
    """Rank 0 fills the shards of a model that was built with no memory, and gathers them again."""
    device, options = mesh.device_type, {"include": ["*_proj", "embed_tokens", "lm_head"]}
    for family in ("llama", "gpt_oss"):  # the first has its head tied to its embedding
        source = packed(family, QUANTIZERS["nvfp4"], device, fused=False, **options)
        model = shard(copy.deepcopy(source).to("meta"), mesh, mp_policy=MIXED)
        model.to_empty(device=device).bfloat16()
        model.model.rotary_emb = source.model.rotary_emb
        from_first = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        state = source.state_dict() if mesh.get_rank() == 0 else {}
        set_model_state_dict(model, state, options=from_first)
        assert_same(logits(model), logits(source))
        gathered = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        assert_same(gathered, dict(source.state_dict()))


def fast_path(mesh, folder):
    """It would join the gathered weights into copies of its own, and keep them."""
    model = packed("qwen2", QUANTIZERS["nvfp4"], mesh.device_type)
    want = logits(model)
    assert describe(model).count("Fused")
    codes = weakref.ref(model.model.layers[0].self_attn.q_proj.codes.untyped_storage())
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    gc.collect()
    assert codes() is None
    assert_near(logits(model), want)
    assert "is sharded by FSDP" in describe(model)


def write_example_inputs(folder, device):
    model = quantize_model(tiny("gpt_oss").to(device), "nvfp4")
    model.save_pretrained(folder / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "model")
    # Every sequence is the same, so that the count of ranks does not change a step.
    (folder / "text").write_text(" ".join(map(str, IDS[0].tolist() * 8)))


def run_example(folder, output, *more):
    paths = [str(folder / name) for name in ("model", "text", output)]
    options = ["--steps=4", "--learning-rate=0.005", f"--tokens={IDS.shape[1]}"]
    with mock.patch.dict(os.environ):  # where accelerate leaves its settings
        trainer = fine_tune.main([*paths, *options, *more])
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return trainer.model, torch.tensor(losses)


def shard_on_the_cpu_too():
    """accelerate ignores its FSDP plug-in where there is no accelerator."""
    original = AcceleratorState.__init__

    def initialize(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP
            fsdp_plugin.set_mixed_precision(kwargs["mixed_precision"])

    AcceleratorState.__init__ = initialize


def trainer(mesh, folder):
    """The test has written the example's inputs, and compares the adapters that this leaves."""
    rank, ranks = str(mesh.get_rank()), str(mesh.size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1")
    if mesh.device_type == "cpu":
        shard_on_the_cpu_too()
    model, losses = run_example(folder, "sharded")
    assert all(isinstance(each, DTensor) for each in parts(model).values() if each.ndim)
    assert_holds_its_share(model, mesh.size())
    torch.save(losses, folder / f"losses-{rank}.pt")
    run_example(folder, "resumed", "--resume", str(folder / "sharded/checkpoint-2"))


def adapter_in(folder):
    """The second factors, which start at zero."""
    model = peft.PeftModel.from_pretrained(from_pretrained(folder.parent / "model"), folder)
    return joined(each for name, each in model.named_parameters() if "lora_B" in name)


if __name__ == "__main__":
    device, folder, rank, ranks, *checks = sys.argv[1:]
    with process_group(device, folder, int(rank), int(ranks)) as mesh:
        for check in checks:
            globals()[check](mesh, Path(folder))
