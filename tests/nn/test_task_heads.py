"""What a QLoRA script written for bitsandbytes does around its adapters works on a packed model."""

import warnings

import peft
import pytest
import torch
import transformers
from peft import prepare_model_for_kbit_training  # by name and first, as scripts do
from safetensors.torch import load_file, save_file

import cuquant as cq
from cuquant.nn import from_pretrained, quantize_model
from tests.nn.models import IDS, converted, logits, packed_names, tiny

CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def folder(tmp_path):
    tiny("mistral").save_pretrained(tmp_path / "plain")
    return converted(tmp_path / "plain", tmp_path / "packed", "--format=int4", "--block=32")


def trainer(model, folder, data=None, **options):
    is_cpu = next(model.parameters()).is_cpu
    arguments = transformers.TrainingArguments(folder / "run", use_cpu=is_cpu, **options)
    return transformers.Trainer(model, arguments, train_dataset=data)


@pytest.mark.filterwarnings("error:Trainer cannot")
def test_a_qlora_script_trains_a_new_classifier_and_reloads_it(folder, device):
    def base():
        model = from_pretrained(folder, auto_class=CLASSIFIER, num_labels=2, device_map=device)
        return prepare_model_for_kbit_training(model)

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS")
    model = peft.get_peft_model(base(), config)
    data = [{"input_ids": row, "labels": label} for label, row in enumerate(IDS)]
    run = trainer(model, folder, data, max_steps=6, learning_rate=0.01, logging_steps=1)
    run.train()
    losses = [entry["loss"] for entry in run.state.log_history if "loss" in entry]
    assert losses[-1] < 0.3 * losses[0]
    again = peft.PeftModel.from_pretrained(base(), folder / "run/checkpoint-6")
    ids = IDS.to(device)
    assert torch.equal(again.eval()(ids).logits, model.eval()(ids).logits)


def test_a_task_head_stays_plain_unless_it_is_named(tmp_path):
    source = CLASSIFIER.from_config(tiny("mistral").config)
    source.save_pretrained(tmp_path / "plain")
    packed = converted(tmp_path / "plain", tmp_path / "packed", "--format=nf4")
    assert not isinstance(cq.load(packed)["score.weight"], cq.QuantizedArray)
    model = from_pretrained(tmp_path / "plain", auto_class=CLASSIFIER, format="nf4")
    assert packed_names(model) == packed_names(quantize_model(source, "nf4"))
    assert torch.equal(model.score.weight, source.score.weight)
    assert "score" in packed_names(quantize_model(source, "nf4", include=["score"]))


def test_only_a_head_that_the_saved_class_lacks_is_initialized(folder):
    model, info = from_pretrained(folder, auto_class=CLASSIFIER, output_loading_info=True)
    assert set(info["missing_keys"]) == {"score.weight"} and model.score.weight.requires_grad
    assert 0.1 < model.score.weight.std() < 0.2  # the config's range is 0.15
    model.save_pretrained(folder)
    with pytest.raises(ValueError, match=r"score\.weight is \[2, 64\]"):
        from_pretrained(folder, auto_class=CLASSIFIER, num_labels=5)
    resized = from_pretrained(
        folder, auto_class=CLASSIFIER, num_labels=5, ignore_mismatched_sizes=True
    )
    assert resized.score.weight.shape == (5, 64) and 0.1 < resized.score.weight.std() < 0.2
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        from_pretrained(folder, auto_class=transformers.AutoModelForCausalLM)
    tensors = load_file(folder / "model.safetensors")
    kept = {name: each.clone() for name, each in tensors.items() if name != "score.weight"}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks score\.weight"):
        from_pretrained(folder, auto_class=CLASSIFIER)


def test_an_encoders_new_pooler_and_head_stay_plain(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, auto_class=CLASSIFIER, format="nf4")
    assert {name.split(".")[1] for name in packed_names(model)} == {"encoder"}
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("checkpoints", [True, False])
def test_kbit_preparation_widens_all_but_the_scales(checkpoints, folder):
    model = from_pretrained(folder)
    before = {name: each.dtype for name, each in model.named_parameters()}
    assert not model.hqq_quantized and model.dtype == torch.bfloat16
    prepare_model_for_kbit_training(model, use_gradient_checkpointing=checkpoints)
    assert model.is_gradient_checkpointing == checkpoints
    assert before["model.layers.0.mlp.up_proj.scales"] == torch.bfloat16
    for name, each in model.named_parameters():
        assert each.dtype == (before[name] if "_proj" in name else torch.float32)
        assert not each.requires_grad
    assert not prepare_model_for_kbit_training(tiny("mistral")).is_gradient_checkpointing


def test_trainer_says_that_it_cannot_train_packed_weights(folder):
    model = from_pretrained(folder)
    with pytest.warns(UserWarning, match="cannot change the 7 packed layers") as caught:
        trainer(model, folder)
    assert __file__ in [each.filename for each in caught]
    model.add_adapter(peft.LoraConfig(r=4))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Trainer cannot")
        trainer(model, folder)
        trainer(tiny("mistral"), folder)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_num_parameters_counts_values(family):
    plain = tiny(family)
    model = quantize_model(tiny(family), "nvfp4", include=["layers", "embed_tokens"])
    for options in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**options) == plain.num_parameters(**options)
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable
