"""from_pretrained places each weight of a folder, keeps it packed, and refuses what it cannot."""

import cProfile
import json
import pstats

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import cuquant as cq
from cuquant.nn import from_pretrained, quantize_model
from tests.nn.models import FAMILIES, assert_near, converted, logits, packed_names, tiny

Q_PROJ = "model.layers.0.self_attn.q_proj"
pytestmark = pytest.mark.filterwarnings("error:from_pretrained")


def saved(tmp_path, family, *options, **changes):
    tiny(family, **changes).save_pretrained(tmp_path / "plain")
    plain = tmp_path / "plain"
    return converted(plain, tmp_path / "packed", *options) if options else plain


def unpacked_by_convert(folder):
    plain = converted(folder, folder.with_name(f"{folder.name}-unpacked"), "--format", "bfloat16")
    return transformers.AutoModelForCausalLM.from_pretrained(plain)


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_loads_converted_or_packs_as_it_loads_and_saves(family, device, tmp_path):
    packed = saved(tmp_path, family, "--format", "nvfp4")
    model = from_pretrained(packed, device_map=device)
    assert packed_names(model) == packed_names(quantize_model(tiny(family), "nvfp4"))
    assert {each.device.type for each in model.parameters()} == {device}
    assert not any(each.requires_grad for name, each in model.named_parameters() if "scale" in name)
    got = logits(model)
    assert_near(got, logits(unpacked_by_convert(packed)), 0.04)  # whose weights are rounded
    as_loaded = from_pretrained(tmp_path / "plain", format="nvfp4", device_map=device)
    assert torch.equal(logits(as_loaded), got)

    model.save_pretrained(tmp_path / "saved", max_shard_size=3000)  # which parts codes from scales
    assert torch.equal(logits(from_pretrained(tmp_path / "saved", device_map=device)), got)
    assert_near(got, logits(unpacked_by_convert(tmp_path / "saved")), 0.04)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "llama4_text"])
def test_compressed_tensors_gives_the_same_model(family, tmp_path):
    options = ("--format", "int4", "--block", "32", "--asymmetric")
    ours = saved(tmp_path, family, *options)
    theirs = converted(tmp_path / "plain", tmp_path / "ct", *options, "--layout=compressed-tensors")
    assert torch.equal(logits(from_pretrained(theirs)), logits(from_pretrained(ours)))


def test_experts_keep_their_own_scales(tmp_path):
    packed = saved(tmp_path, "mixtral", "--format", "fp8_e4m3")
    gate_up = from_pretrained(packed).model.layers[0].mlp.experts.gate_up.get()
    stored = cq.load(packed)["model.layers.0.block_sparse_moe.experts.2.w3.weight"]
    assert (cq.dequantize(gate_up[2][64:]) == cq.dequantize(stored)).all()


def test_new_scales_that_turn_out_equal_still_fit(tmp_path):
    model = from_pretrained(saved(tmp_path, "mixtral"), format=cq.Quantizer("nvfp4", scale=2**-8))
    assert model.model.layers[0].mlp.experts.gate_up.tensor_scale.unique().tolist() == [2**-8]


def test_format_packs_only_what_the_checkpoint_left(tmp_path):
    packed = saved(tmp_path, "gpt_oss", "--format", "mxfp4", "--include", "experts")
    layer = from_pretrained(packed, format="nf4", quantize_inputs="mxfp8").model.layers[0]
    assert layer.mlp.experts.down.format == "mxfp4"
    assert layer.self_attn.q_proj.quantized.format == "nf4"
    assert layer.self_attn.q_proj.options == {"quantize_inputs": "mxfp8"}


def test_a_quantized_model_saves_over_its_source_and_stays_tied(tmp_path):
    folder = saved(tmp_path, "llama")
    model = quantize_model(from_pretrained(folder, dtype=torch.float16), "int4", block=32)
    model.generation_config.max_new_tokens = 7
    want = logits(model)
    model.save_pretrained(folder)
    again = from_pretrained(str(folder))
    assert torch.equal(logits(again), want) and again.dtype == torch.float16
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert again.generation_config.max_new_tokens == 7 and again.name_or_path == str(folder)
    assert_near(logits(again.float()), want)
    with pytest.raises(ValueError, match=r"cuquant\.nn\.from_pretrained opens it"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_keywords_go_to_transformers(tmp_path):
    saved(tmp_path, "qwen2", "--format", "mxfp4")
    keywords = {"dtype": "float32", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = from_pretrained(
        tmp_path, subfolder="packed", auto_class=transformers.AutoModel, **keywords
    )
    assert type(model).__name__ == "Qwen2Model" and len(packed_names(model)) == 7
    assert model.dtype == torch.float32
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)


@pytest.mark.parametrize("elsewhere", ["disk", "cpu", "auto"])
def test_layers_may_be_on_several_devices(elsewhere, device, tmp_path):
    packed = saved(tmp_path, "gpt_oss", "--format", "nvfp4", num_hidden_layers=2)
    whole = from_pretrained(packed, device_map=device, fused=elsewhere in (device, "auto"))
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], device)
    places |= {"lm_head": device, "model.layers.0": device, "model.layers.1": elsewhere}
    places = "auto" if elsewhere == "auto" else places
    model = from_pretrained(packed, device_map=places, offload_folder=tmp_path / "offload")
    assert model.model.layers[1].mlp.experts.down_codes.is_meta == (
        elsewhere not in (device, "auto")
    )
    assert_near(logits(model), logits(whole), 0.01 if elsewhere == "auto" else 0)


def test_what_cannot_be_multiplied_packed_is_decoded_with_one_warning(tmp_path):
    options = ("--format", "nvfp4", "--include", "layers", "--include", "embed_tokens")
    packed = saved(tmp_path, "mixtral", *options, head_dim=24, hidden_act="tanh")
    with pytest.warns(UserWarning) as caught:
        model = from_pretrained(packed)
    (message,) = [str(each.message) for each in caught if each.filename == __file__]
    for piece in ("o_proj (48 inputs", "experts (an activation"):
        assert piece in message
    assert "model.embed_tokens" in packed_names(model)
    assert_near(logits(model), logits(unpacked_by_convert(packed)))


EXPERT = "model.layers.0.mlp.experts.3.up_proj"
DAMAGE = {
    "a norm": (lambda t: t.pop("model.norm.weight"), r"lacks model\.norm\.weight"),
    "a layer": (lambda t: [t.pop(k) for k in list(t) if Q_PROJ in k], f"lacks {Q_PROJ}"),
    "scales": (lambda t: t.pop(f"{Q_PROJ}.weight_scale"), Q_PROJ),
    "an expert": (lambda t: [t.pop(k) for k in list(t) if EXPERT in k], f"{EXPERT}.* is missing"),
    "rows": (lambda t: t.update({k: t[k][:32] for k in t if Q_PROJ in k}), r"is \[32, 64\]"),
    "a head": (lambda t: t.update({"lm_head.weight": torch.ones(5, 64)}), r"is \[5, 64\]"),
    "a stray": (lambda t: t.update({f"{Q_PROJ}.bias": torch.ones(64)}), "no place for .*bias"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_weight_is_left_random_or_ignored(damage, tmp_path):
    options = ("--format", "fp8_e4m3", "--block", "row", "--layout", "compressed-tensors")
    packed = saved(tmp_path, "qwen3_moe", *options)
    edit, message = DAMAGE[damage]
    edit_tensors(packed, edit)
    with pytest.raises(ValueError, match=f"^from_pretrained: .*{message}"):
        from_pretrained(packed)


def test_other_refusals(tmp_path):
    folder = saved(tmp_path, "llama")
    with pytest.raises(TypeError, match="takes no quantization_config"):
        from_pretrained(folder, quantization_config={})
    with pytest.raises(FileNotFoundError, match=r"not a folder with a config\.json"):
        from_pretrained(tmp_path / "absent")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "aqlm"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="quant_method is 'aqlm'"):
        from_pretrained(folder)


def test_a_hub_name_fetches_only_the_models_own_files(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    folder, fetched = saved(tmp_path, "llama"), []
    own = ["config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    others = ["consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin"]

    def download(name, revision, **patterns):
        fetched.extend([name, revision, *filter_repo_objects(own + others, **patterns)])
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert from_pretrained("some/model", revision="v2").name_or_path == "some/model"
    assert fetched == ["some/model", "v2", *own]


def test_generation_settings_are_found_as_transformers_finds_them(tmp_path):
    folder = saved(tmp_path, "llama")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_beams": 3}))
    keywords = {"eos_token_id": 9}
    ours = from_pretrained(folder, format="nf4", subfolder=None, **keywords).generation_config
    assert ours.num_beams == 3
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, **keywords)
    assert ours == stock.generation_config


def test_work_grows_in_proportion_to_depth(tmp_path):
    def calls(depth):
        folder = saved(tmp_path / str(depth), "llama", "--format", "nf4", num_hidden_layers=depth)
        with cProfile.Profile() as profile:
            from_pretrained(folder)
        return pstats.Stats(profile).total_calls

    _, few, more, many = map(calls, (1, 2, 6, 22))  # the first also imports
    assert (many - more) / 16 < 1.1 * (more - few) / 4
