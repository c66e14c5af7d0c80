"""Popular checkpoints with a twist: act-order, spare biases, turned experts, no causal class."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import cuquant as cq
from cuquant.nn import Experts, from_pretrained, quantize_model
from tests.nn.fused import assert_near, assert_ran_fused
from tests.nn.models import IDS, SIZES, converted, logits, packed_names, tiny
from tests.support.checkpoint_files import E4M3, words, write

pytestmark = pytest.mark.filterwarnings("error:from_pretrained")
Q_PROJ = "model.layers.0.self_attn.q_proj"


def rewritten(model, folder, settings, parts_of):
    """Saves `model`, with the tensors from `parts_of(name, values)` for each of its own."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    parts = {key: part for item in tensors.items() for key, part in parts_of(*item).items()}
    write(folder / "model.safetensors", parts)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def act_order(tmp_path, family, bias=0.0):
    """AutoGPTQ's folder, which has a bias for every layer, and the model that it stands for."""
    rng, plain = np.random.default_rng(0), {}

    def parts_of(name, values):
        plain[name] = values
        if values.ndim != 2 or not any(word in name for word in ("_proj", ".c_", "experts")):
            return {name: values}
        rows, width = values.shape[:: -1 if family == "gpt2" else 1]
        codes, g_idx = rng.integers(1, 16, (rows, width)), rng.permutation(width) // 32
        scales = rng.uniform(0.01, 0.04, (rows, width // 32)).astype(np.float16)
        weight = (codes - 8).astype(np.float32) * scales[:, g_idx]
        plain[name] = weight.T if family == "gpt2" else weight
        parts = {"qweight": words(codes).T, "qzeros": words(np.full(scales.T.shape, 7))}
        parts |= {"scales": scales.T, "g_idx": g_idx.astype(np.int32)}
        parts |= {} if family == "gpt2" else {"bias": np.full(rows, bias, np.float16)}
        return {name.removesuffix("weight") + leaf: part for leaf, part in parts.items()}

    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    folder = rewritten(tiny(family, torch.float32), tmp_path / "gptq", settings, parts_of)
    tiny(family, torch.float32).save_pretrained(tmp_path / "plain")
    write(tmp_path / "plain/model.safetensors", plain)
    return folder, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_act_order_stays_at_4_bits_and_reopens(family, device, tmp_path):
    folder, twin = act_order(tmp_path, family)
    model = from_pretrained(folder, device_map=device, dtype=torch.bfloat16)
    assert packed_names(model) == packed_names(quantize_model(tiny(family), "int4", block=32))
    assert model.config.quantization_config.formats == ["int4"]
    got = logits(model)
    assert_near(got, logits(twin))
    if family == "llama":
        assert_ran_fused(model)
    assert torch.equal(logits(copy.deepcopy(model)), got)
    model.save_pretrained(tmp_path / "saved", max_shard_size=3000)
    assert torch.equal(logits(from_pretrained(tmp_path / "saved", device_map=device)), got)
    for source in (folder, tmp_path / "saved"):
        unpacked = cq.load(converted(source, source.with_suffix(".out"), "--format", "bfloat16"))
        for name, values in cq.load(tmp_path / "plain").items():
            assert np.array_equal(unpacked[name], values.astype(unpacked[name].dtype))
    kept = converted(tmp_path / "saved", tmp_path / "kept", "--format=int8", "--include=mlp")
    assert_near(logits(from_pretrained(kept, device_map=device)), got, 0.04)


def test_an_act_order_layer_shows_its_weight_in_order_and_takes_adapters(tmp_path):
    folder, twin = act_order(tmp_path, "llama")
    model = from_pretrained(folder)
    layer = model.get_submodule(Q_PROJ)
    assert torch.equal(layer.weight + 0, twin.get_submodule(Q_PROJ).weight)
    with pytest.raises(ValueError, match="takes 64 inputs, not 96"):
        layer(torch.ones(1, 96))
    in_order = quantize_model(tiny("llama"), "int4", block=32)
    with pytest.raises(RuntimeError, match="in act-order in the state dict"):
        in_order.load_state_dict(model.state_dict(), strict=False)

    def gradients(base):
        torch.manual_seed(1)
        tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, use_dora=True))
        tuned(IDS, labels=IDS).loss.backward()
        return torch.cat([each.grad.flatten() for each in tuned.parameters() if each.requires_grad])

    assert_near(gradients(model), gradients(twin))


def test_saved_columns_must_be_a_permutation(tmp_path):
    model = from_pretrained(act_order(tmp_path, "llama")[0])
    model.get_submodule(Q_PROJ).columns[0] = 64
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"q_proj\.weight .* no permutation of 64"):
        from_pretrained(tmp_path / "saved")


def test_act_order_experts_are_decoded_with_a_warning(tmp_path):
    folder, twin = act_order(tmp_path, "mixtral")
    with pytest.warns(UserWarning, match=r"experts \(in act-order"):
        model = from_pretrained(folder)
    assert Q_PROJ in packed_names(model)
    assert_near(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "saved")
    assert "model.layers.0.block_sparse_moe.gate.weight" in cq.load(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


def test_a_spare_bias_that_is_not_zero_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"no place for .*q_proj\.bias"):
        from_pretrained(act_order(tmp_path, "llama", bias=0.5)[0])


@pytest.mark.parametrize("expert_width", [32, 64])  # each makes one of the stacks square
def test_qwen3_vl_moes_turned_fp8_stacks_stay_packed(expert_width, device, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": expert_width}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(
        text_config=SIZES | experts | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
    )
    torch.manual_seed(0)
    twin = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    rng = np.random.default_rng(0)

    def parts_of(name, values):
        if ".experts." not in name:
            return {name: values}
        stack = twin.get_parameter(name).detach().numpy().mT
        codes = rng.standard_normal(stack.shape).astype(E4M3)
        scales = rng.uniform(0.05, 0.3, (4, len(stack[0]) // 32, stack.shape[2] // 32)).astype("f")
        stack[...] = codes.astype("f") * scales.repeat(32, 1).repeat(32, 2)
        return {name: codes, f"{name}_scale_inv": scales}

    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    folder = rewritten(twin, tmp_path / "fp8", settings, parts_of)
    model = from_pretrained(folder, device_map=device)
    assert isinstance(model.model.language_model.layers[0].mlp.experts, Experts)
    got = logits(model)
    assert_near(got, logits(twin))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved", device_map=device)), got)


@pytest.mark.parametrize(
    "architectures", [["T5ForConditionalGeneration"], None, ["T5WithLMHeadModel"]]
)
def test_t5_opens_as_its_own_class(architectures, tmp_path):
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 32, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    source = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=96, **sizes))
    source.eval().save_pretrained(tmp_path)
    source.config.architectures = architectures
    source.config.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format="int8")
    assert type(model) is type(source) and len(packed_names(model)) == 16
    with torch.no_grad():
        assert_near(*(each(IDS, decoder_input_ids=IDS).logits for each in (model, source)))


def test_transformers_is_not_said_to_refuse_mxfp8_beside_plain_experts(tmp_path):
    pytest.importorskip("compressed_tensors")
    (source := tiny("mixtral")).save_pretrained(tmp_path / "plain")
    options = "--format=mxfp8", "--exclude=experts", "--layout=compressed-tensors"
    folder = converted(tmp_path / "plain", tmp_path / "out", *options, "--reader=transformers")
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_near(logits(stock), logits(source), 0.12)


def test_falcons_layers_are_packed(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.FalconConfig(vocab_size=96, **sizes)
    transformers.FalconForCausalLM(config).save_pretrained(tmp_path)
    assert len(packed_names(from_pretrained(tmp_path, format="int8"))) == 4
