"""from_pretrained runs a GGUF file packed, as the model that it was converted from."""

import gguf
import peft
import pytest
import torch
import transformers

from cuquant.nn import Embedding, from_pretrained
from tests.nn.fused import assert_near, assert_ran_fused
from tests.nn.gguf_files import FAMILIES, as_source, contents, original, write
from tests.nn.models import IDS, logits, packed_names

pytestmark = pytest.mark.filterwarnings("error:from_pretrained")
SIMPLE = (("attn_v", "Q8_0"), ("attn_k", "Q5_0"), ("exps", "MXFP4"), ("embd", "Q8_0"), ("", "Q4_0"))
K_TYPES = (("attn_v", "Q6_K"), ("attn_k", "Q5_K"), ("down", "Q6_K"), ("embd", "Q6_K"), ("", "Q4_K"))
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3}}


def held(model):
    return sum(each.nbytes for each in model.parameters())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_settings_are_the_originals(family, path):
    """In float32 with nothing packed, so that the slightest setting shows."""
    source = original(family)
    model = from_pretrained(write(path, *contents(source), [("", "F16")]), dtype=torch.float32)
    assert type(model) is type(source)
    assert_near(logits(model), logits(source), 1e-5)


@pytest.mark.parametrize(
    "family", ["llama", "mixtral", "qwen3_5_moe_text", "gemma3_text", "gpt_oss"]
)
def test_weights_stay_packed_run_fused_and_reopen(family, device, path):
    source = original(family)
    model = from_pretrained(write(path, *contents(source), SIMPLE), device_map=device)
    assert model.dtype == torch.bfloat16 and isinstance(model.model.embed_tokens, Embedding)
    assert family == "phi3" or "q5_0" in model.config.quantization_config.formats
    matrices = [name for name, each in model.named_parameters() if each.ndim == 2]
    assert all("gate" in name or "router" in name for name in matrices if name.endswith("weight"))
    got = logits(model)
    assert_near(got, logits(source), 0.04)
    if family != "qwen3_5_moe_text":
        assert_ran_fused(model)
    model.save_pretrained(path.parent / "saved")
    assert torch.equal(logits(from_pretrained(path.parent / "saved", device_map=device)), got)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_k_types_keep_the_files_size_and_generate(family, device, path):
    source = original(family, **WIDE, **{"moe_intermediate_size": 256} if "moe" in family else {})
    model = from_pretrained(write(path, *contents(source), K_TYPES), device_map=device)
    assert model.config.quantization_config.formats == ["q4_k", "q5_k", "q6_k"]
    got = logits(model)
    assert_near(got, logits(source), 0.04)
    assert_ran_fused(model)
    assert held(model) <= 1.05 * path.stat().st_size
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(IDS[:1].to(device), **options)
    with torch.no_grad():
        want = source(result.sequences.cpu()).logits[:, -4:-1]
    assert_near(torch.stack(result.logits, 1), want, 0.05)
    model.save_pretrained(path.parent / "saved")
    assert torch.equal(logits(from_pretrained(path.parent / "saved", device_map=device)), got)


def test_lora_gradients_pass_through_k_types(device, path):
    source = original("llama", **WIDE)
    model = from_pretrained(write(path, *contents(source), K_TYPES), device_map=device)

    def gradients(base):
        config = peft.LoraConfig(r=4, target_modules="all-linear")
        tuned, ids = peft.get_peft_model(base, config), IDS.to(base.device)
        trained = [each for each in tuned.parameters() if each.requires_grad]
        torch.manual_seed(1)
        for each in trained:
            each.data.copy_(torch.randn(each.shape) / 50)
        tuned(ids, labels=ids).loss.backward()
        return torch.cat([each.grad.flatten() for each in trained])

    assert_near(gradients(model), gradients(source), 0.08)


def test_the_blocks_that_predict_further_tokens_are_left_out(path):
    source = original("qwen3_5_text")
    architecture, settings, tensors = contents(source)
    settings |= {"block_count": 3, "nextn_predict_layers": 1}
    write(path, architecture, settings, tensors | {"blk.2.nextn.enorm.weight": ONES})
    assert_near(logits(from_pretrained(path)), logits(source), 0.04)


def test_transformers_own_reader_gives_the_same_model(path):
    write(path, *contents(original("llama", attention_bias=False, **PLAIN_ROPE)))
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    ours = from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    for name, weight in stock.named_parameters():
        assert torch.equal(ours.get_submodule(name.removesuffix(".weight")).weight + 0, weight)
    assert_near(logits(ours), logits(stock))


def test_shards_open_by_any_of_their_names_their_folder_or_the_hub(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    source, folder = original("qwen3"), tmp_path / "Q8"
    folder.mkdir()
    write(folder / "m[1].gguf", *contents(source), split_max_tensors=10)
    shards, fetched = sorted(f"Q8/{each.name}" for each in folder.iterdir()), []
    others = ["m[1].gguf", "Q4/m[1]-00001-of-00003.gguf", "config.json"]

    def download(name, revision, **patterns):
        fetched.extend([name, revision, *filter_repo_objects(shards + others, **patterns)])
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    got = logits(from_pretrained("some/model", gguf_file=shards[1], revision="v2"))
    assert fetched == ["some/model", "v2", *shards] and len(shards) == 3
    assert_near(got, logits(source))
    for place in (folder, tmp_path / shards[2]):
        assert torch.equal(logits(from_pretrained(place)), got)
    with pytest.raises(ValueError, match="is one of 3 shards"):
        from_pretrained((tmp_path / shards[0]).rename(tmp_path / "alone.gguf"))
    with pytest.raises(ValueError, match=r"00001-of-00003\.gguf is missing"):
        from_pretrained(tmp_path / shards[1])


def test_keywords_token_ids_and_other_classes(path):
    tokens = [str(index) for index in range(95)] + ["<|im_end|>"]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 7}
    write(path, *contents(original("qwen3")), metadata=metadata)
    (path.parent / "config.json").write_text('{"quantization_config": {"quant_method": "aqlm"}}')
    model = from_pretrained(str(path), attn_implementation="eager", rms_norm_eps=0.5)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert model.generation_config.eos_token_id == [7, 95]
    auto_class = transformers.AutoModelForSequenceClassification
    assert from_pretrained(path, auto_class=auto_class, num_labels=3)(IDS[:1]).logits.shape == (
        1,
        3,
    )


def test_types_with_no_format_are_decoded_with_a_warning_or_packed_on_request(path):
    source = original("mixtral")
    write(path, *contents(source), [("attn_q", "Q4_1"), ("up_exps", "Q4_0"), ("", "Q8_0")])
    reasons = r"q_proj \(no format holds GGUF Q4_1\).*experts \(.* Q8_0 beside GGUF Q4_0"
    with pytest.warns(UserWarning, match=reasons):
        assert_near(logits(from_pretrained(path)), logits(source))
    with pytest.warns(UserWarning, match=r"unpacked: model\.layers\.1\.self_attn\.q_proj \("):
        model = from_pretrained(path, format="int8", exclude=["layers.1.self_attn"])
    assert {"model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts"} <= packed_names(model)
    assert_near(logits(model), logits(source), 0.06)


ONES = as_source([1] * 64)
DAMAGE = {
    r"sets llama\.attention\.clamp_kqv to 8": ({"attention.clamp_kqv": 8.0}, {}),
    r"sets llama\.rope\.dimension_count to 16": ({"rope.dimension_count": 16}, {}),
    r"sets llama\.attention\.head_count_kv to \[2, 1\]": ({"attention.head_count_kv": [2, 1]}, {}),
    r"sets llama\.rope\.scaling\.type to 'yarn'": ({"rope.scaling.type": "yarn"}, {}),
    r"lacks llama\.embedding_length": ({"embedding_length": 0}, {}),
    r"lacks the tensors of blk\.999999": ({"block_count": 10**6}, {}),
    r"no place for blk\.1\.": ({"block_count": 1}, {}),
    r"ffn_gate\.weight is \[64, 64\], and the model needs \[96": ({"feed_forward_length": 96}, {}),
    r"lacks the tensor blk\.1\.ffn_norm\.weight": ({}, {"blk.1.ffn_norm.weight": None}),
    r"no place for blk\.0\.attn_q_norm\.weight": ({}, {"blk.0.attn_q_norm.weight": ONES}),
    "another scaling than Llama 3's": ({}, {"rope_freqs.weight": as_source([2] * 16)}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_no_setting_or_tensor_is_guessed_or_ignored(message, path):
    (architecture, settings, tensors), changes = contents(original("llama")), DAMAGE[message]
    tensors = {name: each for name, each in (tensors | changes[1]).items() if each is not None}
    with pytest.raises(ValueError, match=f"^from_pretrained: .*{message}"):
        from_pretrained(write(path, architecture, settings | changes[0], tensors))


def test_a_file_that_cannot_be_read_gets_one_clear_error(path):
    with pytest.raises(FileNotFoundError, match="there is no file"):
        from_pretrained(path)
    with pytest.raises(ValueError, match="architecture 'rwkv9', and cuquant runs GGUF files of"):
        from_pretrained(write(path, "rwkv9", {}, {"a": ONES}))
    with pytest.raises(ValueError, match=r"general\.type is 'adapter'"):
        from_pretrained(write(path, "llama", {}, {"a": ONES}, metadata={"general.type": "adapter"}))
    whole = write(path, *contents(original("qwen3"))).read_bytes()
    field = gguf.GGUFReader(path).tensors[1].field
    at = field.offset + sum(part.nbytes for part in field.parts[:4])  # of its type
    path.write_bytes(whole[:at] + b"\xc8" + whole[at + 1 :])
    with pytest.raises(ValueError, match=r"blk\.0\.attn_q\.weight in an unknown type, 200"):
        from_pretrained(path)
    for length in (100, len(whole) - 100):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is cut off"):
            from_pretrained(path)
