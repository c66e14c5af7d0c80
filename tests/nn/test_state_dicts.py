"""A state dict says how its weights are packed, and what each release stored still opens."""

import copy
import io
from itertools import permutations
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import cuquant as cq
from cuquant.nn import Linear, from_pretrained, quantize_model
from tests.nn.models import assert_near, logits, packed_names, tiny

RELEASED = Path(__file__).parents[1] / "data" / "models-0.2.0"
FUSED_RELEASE = RELEASED.with_name("models-0.3.0")
# Within each list, the parts have the same shapes.
LOOK_ALIKES = [
    [cq.Quantizer("nf4"), cq.Quantizer("int4", block=64)],
    [cq.Quantizer(name, block="tensor") for name in ("int8", "fp8_e4m3", "fp8_e5m2")],
    [cq.Quantizer("mxfp8"), cq.Quantizer("mxfp8_e5m2")],
    [cq.Quantizer("fp8_e4m3", block=(128, 64)), cq.Quantizer("fp8_e4m3", block=(64, 128))],
    [cq.Quantizer("int4", block=32), cq.Quantizer("int4", block=32, symmetric=False)],
]


@pytest.mark.parametrize("quantizers", LOOK_ALIKES, ids=str)
def test_another_formats_bytes_are_refused_and_change_nothing(quantizers):
    models = [quantize_model(tiny("gpt_oss"), each) for each in quantizers]
    for (source, theirs), (model, ours) in permutations(zip(models, quantizers, strict=True), 2):
        before = logits(model)
        for weight in ("q_proj.weight", "experts.down_proj"):
            both = f"{weight} is {theirs.format} .*state dict, and {ours.format} .*model"
            with pytest.raises(RuntimeError, match=both):
                model.load_state_dict(source.state_dict(), strict=False)
        assert torch.equal(logits(model), before)


def test_without_records_the_dtypes_of_the_parts_are_still_checked():
    ours, theirs = (Linear(cq.quantize(torch.randn(8, 32), name)) for name in ("fp8_e4m3", "int8"))
    with pytest.raises(RuntimeError, match=r"codes is torch\.int8, and the model's fp8_e4m3"):
        ours.load_state_dict(dict(theirs.named_parameters()))


def test_loading_never_rounds_a_scale():
    weight, x = torch.randn(8, 128), torch.randn(3, 128)
    wide, narrow = (Linear(cq.quantize(each, "int4")) for each in (weight, weight.bfloat16()))
    narrow.load_state_dict(wide.state_dict())
    assert torch.equal(narrow.scales, wide.scales) and torch.equal(narrow(x), wide(x))


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "mixtral", "llama4_text"])
def test_any_writer_of_state_dicts_saves_what_opens(family, tmp_path):
    model = quantize_model(tiny(family, tie_word_embeddings=False), "nvfp4")
    tiny(family, tie_word_embeddings=False).config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    packed = [each for each in cq.load(tmp_path).values() if isinstance(each, cq.QuantizedArray)]
    assert len(packed) == sum(len(model.get_submodule(n).prefixes) for n in packed_names(model))

    stream = io.BytesIO()
    torch.save(model.state_dict(), stream)
    stream.seek(0)
    empty = copy.deepcopy(model).to("meta")
    empty.load_state_dict(torch.load(stream, weights_only=True), assign=True)
    torch.testing.assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_lost_part_or_a_damaged_record_is_named(tmp_path):
    layer = torch.nn.Sequential(Linear(cq.quantize(torch.randn(8, 32), "nvfp4")))
    state, path = layer.state_dict(), tmp_path / "layer.safetensors"
    save_file({key: each for key, each in state.items() if key != "0.tensor_scale"}, path)
    with pytest.raises(ValueError, match=r"0\.tensor_scale is missing"):
        cq.load(path)["0.weight"]
    state["0.weight"] = state["0.weight"][:-9].clone()
    save_file(state, path)
    for attempt in (lambda: cq.load(path), lambda: layer.load_state_dict(state)):
        with pytest.raises(ValueError, match=r"record of 0\.weight.* not valid JSON"):
            attempt()


def test_a_packed_module_exports():
    layer = torch.nn.Sequential(Linear(cq.quantize(torch.randn(8, 32), "nvfp4")))
    x = torch.randn(3, 32).bfloat16()
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


def assert_released_logits(model):
    """A Mixtral with six formats. Its 16-bit layers may round otherwise on another CPU."""
    want = load_file(RELEASED / "outputs.safetensors")["logits"].float()
    assert len(packed_names(model)) == 10
    assert (logits(model) - want).norm() <= 0.01 * want.norm()


def test_a_released_folder_state_dict_and_pickled_model_open(tmp_path):
    model = from_pretrained(RELEASED / "folder", fused=False)  # as that release computed
    assert_released_logits(model)
    want = logits(model)
    for each in model.parameters():
        each.data.zero_()
    model.load_state_dict(torch.load(RELEASED / "state-dict.pt", weights_only=True))
    assert torch.equal(logits(model), want)
    pickled = torch.load(RELEASED / "model.pt", weights_only=False)
    assert torch.equal(logits(pickled), want)
    pickled.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path, fused=False)), want)
    assert_near(logits(from_pretrained(tmp_path)), want)


@torch.no_grad()
def test_released_pickled_modules_open():
    want = load_file(RELEASED / "outputs.safetensors")
    experts, linear = torch.load(RELEASED / "modules.pt", weights_only=False)
    routing = torch.tensor([[0], [1], [0]]), torch.ones(3, 1)
    assert torch.equal(linear(want["x"]), want["linear"])
    assert torch.equal(experts(want["x"], *routing), want["experts"])


def test_a_released_fused_model_opens():
    want = load_file(FUSED_RELEASE / "outputs.safetensors")["logits"].float()
    pickled = torch.load(FUSED_RELEASE / "model.pt", weights_only=False)
    for model in (pickled, from_pretrained(FUSED_RELEASE / "folder")):
        assert len(packed_names(model)) == 7
        assert (logits(model) - want).norm() <= 0.01 * want.norm()


@torch.no_grad()
def test_a_released_embedding_k_quant_and_act_order_layer_open():
    want = load_file(FUSED_RELEASE / "outputs.safetensors")["modules"]
    modules = torch.load(FUSED_RELEASE / "modules.pt", weights_only=False)
    assert torch.equal(modules(torch.arange(6)), want)
    for each in modules.parameters():
        each.zero_()
    modules.load_state_dict(load_file(FUSED_RELEASE / "state-dict.safetensors"))
    assert torch.equal(modules(torch.arange(6)), want)
