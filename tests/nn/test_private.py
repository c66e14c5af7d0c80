"""Each private name of transformers', accelerate's, PEFT's and FSDP2's that we use.

A test's name says what breaks when it fails.
"""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module

from cuquant.nn import private
from tests.nn.models import logits, tiny


def test_loading_does_not_try_to_initialize_packed_layers():
    class Layer(torch.nn.Linear, private.Initialized):
        pass

    model = tiny("mistral")
    model.marked, model.unmarked = Layer(4, 4), torch.nn.Linear(4, 4)
    model.initialize_weights()
    assert model.marked.bias.all() and not model.unmarked.bias.any()


def test_experts_are_found_with_their_activation():
    experts = tiny("mixtral").model.layers[0].mlp.experts
    assert private.is_routed_experts(experts)
    gate, up = torch.tensor([[1.0]]), torch.tensor([[3.0]])
    got = private.apply_gate(experts, torch.cat([gate, up], dim=1))
    assert torch.equal(got, torch.nn.functional.silu(gate) * up)


def test_packed_layers_inherit_the_hooks_of_a_device_map():
    layer, hook = torch.nn.Linear(1, 1), ModelHook()
    assert private.device_hook(layer) is None
    assert private.device_hook(add_hook_to_module(layer, hook)) is hook


def test_loading_knows_which_tensors_transformers_would_cast():
    assert any("norm" in each for each in private.float32_patterns(tiny("gpt_oss"), torch.float16))


def test_loading_knows_a_checkpoints_names():
    model = tiny("mixtral")
    rename = private.checkpoint_renamer(model, model.state_dict(), {"^old": "lm_head"})
    block = "model.layers.0"
    assert rename("old.weight") == ("lm_head.weight", False)
    assert rename(f"{block}.block_sparse_moe.gate.weight") == (f"{block}.mlp.gate.weight", False)
    expert = f"{block}.block_sparse_moe.experts.0.w2.weight"
    assert rename(expert) == (f"{block}.mlp.experts.down_proj", True)


def test_saving_gives_packed_weights_their_checkpoints_names(tmp_path, monkeypatch):
    modeling, seen = transformers.modeling_utils, []
    monkeypatch.setattr(modeling, "revert_weight_conversion", modeling.revert_weight_conversion)

    def handler(original, model, state_dict):
        seen.extend(reverted := original(model, state_dict))
        return reverted

    tiny("mixtral").save_pretrained(tmp_path, save_original_format=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    private.forget_conversions(model)
    private.intercept_reverting(handler)
    private.intercept_reverting(handler)
    model.save_pretrained(tmp_path / "again")
    assert seen.count("model.layers.0.block_sparse_moe.experts.0.w2.weight") == 1


def test_saving_knows_when_transformers_writes_only_an_adapter():
    model = tiny("llama")
    assert not private.saves_only_adapters(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert private.saves_only_adapters(model)


def test_loading_reads_the_generation_config(tmp_path):
    transformers.GenerationConfig(num_beams=3).save_pretrained(tmp_path)
    model = tiny("llama")
    private.load_generation_config(model, tmp_path, None, None, {"max_length": 5})
    assert (model.generation_config.num_beams, model.generation_config.max_length) == (3, 5)


def test_rwkv_stops_rescaling_its_weights():
    model, calls = tiny("rwkv", num_hidden_layers=2, rescale_every=1), []
    weight = model.rwkv.blocks[1].attention.output.weight
    before = weight.clone()
    logits(model)
    assert not torch.equal(weight, before)
    private.replace_rescaling(model.rwkv, lambda: calls.append(1))
    logits(model)
    assert calls and torch.equal(weight, before)


def test_adapters_for_packed_experts_are_noticed(monkeypatch):
    tuner, seen = peft.tuners.tuners_utils.BaseTuner, []
    monkeypatch.setattr(tuner, "_inject_parameters", tuner._inject_parameters)

    def handler(original, tuner, **arguments):
        seen.append((arguments["model"], *arguments["peft_config"].target_parameters))
        return original(tuner, **arguments)

    private.intercept_parameter_adapters(handler)
    model = tiny("gpt_oss")
    peft.get_peft_model(model, peft.LoraConfig(target_parameters=["down_proj"]))
    assert seen == [(model, "down_proj")]


def test_gguf_keys_have_their_names_in_a_config():
    assert private.gguf_config_names("llama")["block_count"] == "num_hidden_layers"


def test_kbit_preparation_is_noticed_and_casts_nothing():
    class Model(transformers.MistralForCausalLM):
        pass

    model, seen = Model(tiny("mistral").config).bfloat16(), []
    private.on_kbit_preparation(Model, lambda each: not seen.append(each))
    assert not model.hqq_quantized
    peft.prepare_model_for_kbit_training(model)
    assert seen == [model] and model.dtype == torch.bfloat16 and model.is_gradient_checkpointing


@pytest.mark.parametrize(
    "join",
    [
        private.intercept_target_conversion,
        private.intercept_lora_creation,
        private.intercept_shard_choice,
        private.intercept_shard_making,
        private.intercept_shard_casting,
        private.intercept_broadcast,
    ],
)
def test_fine_tuning_finds_the_steps_that_it_joins(join, monkeypatch):
    """What each does there, and FSDP2's attributes, are in test_expert_lora and test_sharding."""
    found = []
    monkeypatch.setattr(private, "intercept", lambda owner, name, handler: found.append(name))
    join(None)
    assert len(found) == (2 if join is private.intercept_shard_making else 1)


def test_no_other_module_names_a_private_part_of_these_libraries_or_of_torch():
    names = r"_hf_|_apply_gate|_weight_conversions|core_model_loading|conversion_mapping"
    pattern = re.compile(rf"{names}|\b(model|torch(\.\w+)*)\._[^_]")
    paths = set(Path(private.__file__).parent.rglob("*.py")) - {Path(private.__file__)}
    assert not [path.name for path in paths if pattern.search(path.read_text())]
