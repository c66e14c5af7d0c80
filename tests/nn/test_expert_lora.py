"""PEFT's adapters on packed experts are those of the 16-bit model."""

import copy
import io
import subprocess
import sys

import peft
import pytest
import torch

import cuquant as cq
from cuquant.nn import Experts, decoded, describe, from_pretrained, quantize_model
from cuquant.nn.low_rank import Update
from tests.nn.models import IDS, assert_near, logits, tiny, with_values_of
from tests.nn.test_lora import gradients, with_adapters

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
BOTH = {"target_parameters": STACKS}
FP8_ROWS = cq.Quantizer("fp8_e4m3", block="row")
TARGETS = [
    ("gpt_oss", BOTH),
    ("gpt_oss", {"target_parameters": STACKS[:1], "targets": []}),
    ("gpt_oss", {"target_parameters": [*STACKS[1:], "gate_up_proj_bias"], "use_rslora": True}),
    ("llama4_text", BOTH),
    ("mixtral", {"targets": "all-linear"}),
    ("qwen3_moe", {"targets": ["q_proj", "gate_proj", "up_proj"]}),
    ("qwen3_moe", {"targets": r".*\.(q_proj|down_proj)"}),
    ("deepseek_v3", {"targets": "all-linear"}),
]


def adapter_of(model):
    return peft.get_peft_model_state_dict(model)


def shapes(model):
    return {name: each.shape for name, each in adapter_of(model).items()}


def randomized(model):
    torch.manual_seed(2)
    for name, each in model.named_parameters():
        if "lora_" in name:
            each.data.copy_(torch.randn(each.shape) * 0.1)
    return model


@pytest.mark.parametrize(("family", "options"), TARGETS, ids=str)
def test_names_logits_and_gradients_are_those_of_the_decoded_model(family, options, device):
    model = quantize_model(tiny(family, torch.float32).to(device), "nvfp4")
    twin, before = with_values_of(model, tiny(family, torch.float32)), logits(model)
    model, twin = (randomized(with_adapters(each, **options)) for each in (model, twin))
    assert list(shapes(model).items()) == list(shapes(twin).items())
    assert (logits(twin) - before).norm() > 0.1 * before.norm()
    assert_near(logits(model), logits(twin))
    assert_near(gradients(model), gradients(twin), 0.04)
    for (name, ours), theirs in zip(*(trained(each) for each in (model, twin)), strict=True):
        if ".experts." in name:
            assert_near(ours.grad.cpu(), theirs[1].grad, 0.08)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_the_stacks_read_as_those_of_the_decoded_model(family):
    model = quantize_model(tiny(family, torch.float32), "nvfp4")
    twin = with_values_of(model, tiny(family, torch.float32))
    stacks = {name: each for name, each in twin.named_parameters() if name.endswith(tuple(STACKS))}
    assert len(stacks) == 2
    for name, want in stacks.items():
        module, _, leaf = name.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(module), leaf), want)


def trained(model):
    return [(name, each) for name, each in model.named_parameters() if each.requires_grad]


def train(model, steps=6):
    optimizer = torch.optim.Adam([each for _, each in trained(model)], 0.01)
    for _ in range(steps):
        gradients(model)
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_trained_adapter_moves_between_the_two_models(family, device, tmp_path):
    def packed():
        return quantize_model(tiny(family).to(device), "int8", block="row")

    base = logits(tiny(family))
    error = (logits(packed()) - base).norm()
    for name, source, target in (
        ("in", tiny(family), packed),
        ("out", packed(), lambda: tiny(family)),
    ):
        model = train(with_adapters(source, [], **BOTH))
        model.save_pretrained(tmp_path / name)
        want, by_transformers = logits(model), target()
        by_transformers.load_adapter(str(tmp_path / name))
        assert (want - base).norm() > 10 * error
        for again in (peft.PeftModel.from_pretrained(target(), tmp_path / name), by_transformers):
            assert (logits(again) - want).norm() < 1.5 * error


def random_layer(device, **options):
    torch.manual_seed(0)
    stacks = [torch.randn(5, 64, 96, device=device) / 8, torch.randn(5, 96, 32, device=device) / 8]
    biases = [torch.randn(each.shape[:2], device=device) for each in stacks]
    return Experts(*(cq.quantize(each, "mxfp4") for each in stacks), *biases, **options)


def random_updates(layer, rank, scale):
    def update(weight):
        experts, outputs, inputs = weight.shape
        shapes = (experts, rank, inputs), (outputs, experts, rank)
        factors = [
            torch.randn(each, device=weight.device).div(4).requires_grad_() for each in shapes
        ]
        return Update(*factors, scale)

    return {"gate_up_proj": [update(layer.gate_up)], "down_proj": [update(layer.down)]}


def random_call(tokens, device, dtype=torch.bfloat16):
    """Expert 4 is never chosen. Some slots have no expert, and some tokens have one twice."""
    indices = torch.randint(-1, 4, (tokens, 3), device=device)
    weights = torch.rand(tokens, 3, device=device).masked_fill(indices < 0, torch.nan)
    x = torch.randn(tokens, 96, device=device, dtype=dtype)
    return x.requires_grad_(), indices, weights.requires_grad_()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sparse_routes_give_the_result_and_gradients_of_merged_weights(dtype, device):
    layer = random_layer(device)
    updates, (x, indices, weights) = random_updates(layer, 3, 0.5), random_call(70, device, dtype)

    def through(name, rows):
        ((first, second, scale),) = updates[name]
        merged = getattr(layer, name) + scale * torch.einsum("oer,eri->eoi", second, first)
        return (merged[indices] @ rows[..., None])[..., 0] + getattr(layer, f"{name}_bias")[indices]

    gate, up = through("gate_up_proj", x.float()[:, None]).chunk(2, -1)
    slots = through("down_proj", torch.nn.functional.silu(gate) * up)
    want = (slots * weights.where(indices >= 0, 0)[..., None]).sum(1)
    got = layer(x, indices, weights, updates=updates)
    assert got.dtype == dtype
    assert_near(got.float(), want)
    inputs = [x, weights, *layer._biases, *(f for (each,) in updates.values() for f in each[:2])]
    ours, theirs = (torch.autograd.grad(y.float().square().sum(), inputs) for y in (got, want))
    for mine, wanted in zip(ours, theirs, strict=True):
        assert_near(mine.float(), wanted.float())


@pytest.mark.parametrize("options", [{}, {"quantize_inputs": FP8_ROWS}, {"activation": "geglu"}])
def test_an_update_of_zero_leaves_the_result(options, device):
    layer = random_layer(device, **options)
    updates, call = random_updates(layer, 2, 0.0), random_call(70, device)
    assert_near(layer(*call, updates=updates).float(), layer(*call).float(), 2e-3)
    assert layer(*random_call(0, device), updates=updates).shape == (0, 96)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    layer = random_layer("cuda")
    updates, call = random_updates(layer, 4, 1.0), random_call(70, "cuda")
    layer(*call, updates=updates).sum().backward()  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(*call, updates=updates).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_nothing_is_decoded_and_no_value_is_read(monkeypatch):
    model = quantize_model(tiny("gpt_oss"), "mxfp4")
    monkeypatch.setattr(decoded, "decode", lambda *_: pytest.fail("a weight was decoded"))
    assert gradients(with_adapters(model, **BOTH)).any()
    layer = random_layer("cpu").to("meta")  # where reading a value is an error
    layer(*random_call(9, "meta"), updates=random_updates(layer, 4, 1.0)).sum().backward()


def test_adapters_are_switched_added_and_unloaded_as_on_the_decoded_model():
    model = quantize_model(tiny("gpt_oss", torch.float32), "nvfp4")
    twin, before = with_values_of(model, tiny("gpt_oss", torch.float32)), logits(model)
    model, twin = (with_adapters(each, **BOTH) for each in (model, twin))
    for each in (model, twin):
        each.add_adapter("other", peft.LoraConfig(r=3, target_modules=[], **BOTH))
        randomized(each)
    for active in (["other"], ["default", "other"]):
        for each in (model, twin):
            each.base_model.set_adapter(active)
        assert_near(logits(model), logits(twin))
    with model.disable_adapter():
        assert torch.equal(logits(model), before)
    with pytest.raises(ValueError, match="cannot vary within a batch"):
        model.eval()(IDS, adapter_names=["default", "other"])
    assert torch.equal(logits(model.unload()), before)


def adapted():
    model = quantize_model(tiny("mixtral"), "nvfp4")
    return randomized(with_adapters(model, [], **BOTH))


def test_the_fast_path_leaves_them_and_merging_is_refused():
    model = adapted()
    want = logits(model)
    assert "Not fused" in describe(model)
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_and_unload()
    assert torch.equal(logits(model), want)


def test_the_adapted_model_is_copied_pickled_compiled_and_saved_whole(tmp_path):
    model, stream = adapted(), io.BytesIO()
    torch.save(model, stream)
    model.get_base_model().save_pretrained(tmp_path)
    pickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for again in (copy.deepcopy(model), pickled, from_pretrained(tmp_path)):
        assert torch.equal(logits(again), logits(model))
    experts = model.get_base_model().model.layers[0].mlp.experts
    call = torch.randn(3, 64).bfloat16(), torch.randint(4, (3, 2)), torch.rand(3, 2)
    assert torch.equal(
        torch.compile(experts, fullgraph=True, backend="eager")(*call), experts(*call)
    )


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_a_stored_adapter_opens_if_only_its_config_names_experts(tmp_path):
    """Version 0.2 saved such adapters for target_modules="all-linear"."""

    def packed():
        return quantize_model(tiny("mixtral"), "nf4")

    model = with_adapters(packed(), init_lora_weights=False)
    model.peft_config["default"].target_parameters = ["gate_up_proj", "down_proj"]
    model.save_pretrained(tmp_path)
    by_transformers = packed()
    by_transformers.load_adapter(str(tmp_path))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(packed(), tmp_path)), logits(model))
    assert_near(logits(by_transformers), logits(model))  # whose adapters are in 16 bits


def test_weights_for_an_adapter_that_is_not_there_are_refused():
    with pytest.raises(ValueError, match="no adapter to take it"):
        random_layer("cpu").load_state_dict({"lora_A.default.weight": torch.ones(1)}, strict=False)


def test_peft_may_be_imported_last(tmp_path):
    """Its first call then has to find the experts, among dense layers of the same names."""
    want = len(shapes(with_adapters(tiny("deepseek_v3"), "all-linear")))
    quantize_model(tiny("deepseek_v3"), "nf4").save_pretrained(tmp_path)
    program = f"""
import cuquant.nn
model = cuquant.nn.from_pretrained({str(tmp_path)!r})
import peft
peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), model)
assert len(peft.get_peft_model_state_dict(model)) == {want}
"""
    subprocess.run([sys.executable, "-c", program], check=True)
