"""PEFT's adapters train through packed weights, alone, under Trainer and over two processes."""

import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers

from cuquant.nn import from_pretrained, quantize_model
from tests.nn.models import IDS, assert_near, logits, packed_names, tiny, with_values_of

ATTENTION = ["q_proj", "v_proj"]


def with_adapters(model, targets=ATTENTION, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def gradients(model, ids=IDS):
    ids = ids.to(next(model.parameters()).device)
    model(ids, labels=ids).loss.backward()
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.cat([each.grad.flatten().cpu() for each in trained])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"targets": "all-linear"}),
        ("llama", {"use_dora": True}),
        ("gpt2", {"targets": ["c_attn"]}),
        ("gpt_oss", {}),
        ("llama4_text", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gradients_are_those_of_the_decoded_model(family, options, device):
    original = tiny(family, torch.float32)
    model = quantize_model(tiny(family, torch.float32).to(device), "nvfp4")
    twin = with_adapters(with_values_of(model, original), **options)
    assert_near(gradients(with_adapters(model, **options)), gradients(twin), 0.04)


def test_trainer_lowers_the_loss_with_checkpointing_and_the_adapter_reloads(device, tmp_path):
    quantize_model(tiny("gpt_oss"), "mxfp4").save_pretrained(tmp_path / "base")
    model = with_adapters(from_pretrained(tmp_path / "base", device_map=device))
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=8,
        learning_rate=0.03,
        gradient_checkpointing=True,
        logging_steps=1,
        use_cpu=device == "cpu",
    )
    data = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    base = from_pretrained(tmp_path / "base", device_map=device)
    again = peft.PeftModel.from_pretrained(base, tmp_path / "run/checkpoint-8")
    assert torch.equal(logits(again), logits(model.eval()))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_and_changes_nothing(safe_merge):
    model = with_adapters(quantize_model(tiny("llama"), "fp8_e4m3"), init_lora_weights=False)
    before = logits(model)
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), before)


def averaged_gradients_match(rank, store):
    def made():
        return with_adapters(quantize_model(tiny("gpt_oss"), "nvfp4"))

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = made().train()
    model.gradient_checkpointing_enable()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # the second step fails if the first left a gradient unreduced
        parallel.zero_grad()
        got = gradients(parallel, IDS[rank : rank + 1])
    assert_near(got, (gradients(made(), IDS[:1]) + gradients(made(), IDS[1:])) / 2, 1e-5)
    torch.distributed.destroy_process_group()


def test_two_processes_average_their_gradients(tmp_path):
    def start(rank):
        call = f"averaged_gradients_match({rank}, {str(tmp_path / 'store')!r})"
        command = [sys.executable, "-c", f"from {__name__} import *; {call}"]
        return subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})

    processes = [start(0), start(1)]
    try:
        assert [each.wait(timeout=240) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()


@pytest.mark.parametrize("initialization", ["pissa", "pissa_niter_2", "olora"])
def test_an_initialization_that_rewrites_weights_is_refused_and_its_advice_works(initialization):
    with pytest.raises(ValueError, match=f"'{initialization}' is an initialization.*16-bit model"):
        with_adapters(quantize_model(tiny("llama"), "int8"), init_lora_weights=initialization)
    model = with_adapters(tiny("llama"), init_lora_weights=initialization)
    assert_near(logits(quantize_model(model, "int8", block="row")), logits(tiny("llama")), 0.05)


def test_a_packed_matrix_among_target_parameters_is_refused():
    with pytest.raises(ValueError, match=r"names .*k_proj\.weight, which is packed"):
        with_adapters(quantize_model(tiny("llama"), "nf4"), target_parameters=["k_proj.weight"])


def test_packing_under_an_adapter_chooses_the_same_layers_and_spares_adapted_experts():
    options = {"target_parameters": ["experts.down_proj"], "init_lora_weights": False}
    model = with_adapters(tiny("mixtral"), ["q_proj", "lm_head"], **options)
    want = logits(model)
    with pytest.warns(UserWarning, match="experts with an adapter"):
        quantize_model(model, "int8", block="row")
    assert len(packed_names(model)) == 4
    assert_near(logits(model), want, 0.05)
