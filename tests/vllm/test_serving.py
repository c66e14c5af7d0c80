"""vLLM with the plug-in gives the log-probabilities of `cuquant.nn`, however it shards a model."""

import json

import numpy as np
import pytest

from tests.vllm import engines

engines.import_vllm()

from cuquant.checkpoints.convert.readers.vllm import OPENED  # noqa: E402
from tests.nn.models import converted, tiny  # noqa: E402

PROMPTS = [list(range(3, 73)), [5, 9, 4]]  # long enough for 8-bit inputs, and short
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"initializer_range": 0.08, "tie_word_embeddings": False, "max_position_embeddings": 256}
INT4, COMPRESSED = ("--format=int4", "--block=32"), ("--layout=compressed-tensors", "--reader=vllm")
GPT_OSS = ("--format=mxfp4", "--include=experts")
TWO_RANKS = {"tensor_parallel_size": 2}


def made(tmp_path, family, *flags, **changes):
    """In a process of its own: once CUDA is in use here, no fork could use it."""
    return engines.in_a_process(_make, tmp_path, family, flags, changes)[0]


def _make(tmp_path, family, flags, changes):
    tiny(family, **SIZES | changes).save_pretrained(tmp_path / "plain")
    if not flags:
        return tmp_path / "plain"
    return converted(tmp_path / "plain", tmp_path / "packed", *flags, "--device=cpu")


def assert_as_in_transformers(folder, outcome, limit=0.03):
    errors, _ = engines.in_a_process(engines.errors_from_transformers, folder, outcome.answers)
    assert max(errors) <= limit, outcome.log


@pytest.mark.parametrize(
    ("family", "flags", "settings", "limit"),
    [
        ("llama", (*INT4, "--asymmetric", *COMPRESSED), TWO_RANKS, 0.03),
        ("llama", ("--format=nvfp4", *COMPRESSED), {"pipeline_parallel_size": 2}, 0.03),
        ("llama", ("--format=fp8_e4m3", "--block=tensor", *COMPRESSED), {}, 0.12),  # W8A8
        ("qwen3_moe", (*INT4, *COMPRESSED), TWO_RANKS, 0.03),
        (
            "qwen3_moe",
            ("--format=nvfp4", *COMPRESSED),
            TWO_RANKS | {"enable_expert_parallel": True},
            0.03,
        ),
        ("gpt_oss", GPT_OSS, {}, 0.03),
    ],
    ids=["int4 TP", "nvfp4 PP", "fp8", "experts TP", "experts EP", "gpt-oss"],
)
def test_every_layer_is_taken_over_and_right(family, flags, settings, limit, tmp_path):
    if engines.HAS_GPU:
        settings = {}  # parallelism is tested on the CPU, where every rank has a device
    changes = {"moe_intermediate_size": 128} if family == "qwen3_moe" else {}
    folder = made(tmp_path, family, *flags, **changes)
    # Twice, since only the first batch loads kernels, and the second meets used memory.
    outcome = engines.serve(folder, PROMPTS, PROMPTS, **settings)
    assert outcome.methods and all(name.startswith("Cuquant") for name in outcome.methods.values())
    assert_as_in_transformers(folder, outcome, limit)


@pytest.mark.skipif(not engines.HAS_GPU, reason="Inductor pads GEMMs only on a GPU")
def test_tokens_reach_their_experts_when_inductor_pads_the_router(tmp_path):
    folder = made(tmp_path, "gpt_oss", *GPT_OSS, num_local_experts=4)
    compilation = engines.ON_THE_GPU["compilation_config"]
    padded = compilation | {"inductor_compile_config": {"force_shape_pad": True}}
    assert_as_in_transformers(folder, engines.serve(folder, PROMPTS, compilation_config=padded))


@pytest.mark.skipif(engines.HAS_GPU, reason="no kernel on a GPU takes so narrow a shard")
def test_a_layer_that_we_cannot_take_stays_with_vllm_and_is_named(tmp_path):
    folder = made(
        tmp_path, "llama", "--format=int4", "--block=16", *COMPRESSED, intermediate_size=112
    )
    outcome = engines.serve(folder, PROMPTS)
    left = [name for name, method in outcome.methods.items() if not method.startswith("Cuquant")]
    assert left == [f"model.layers.{layer}.mlp.down_proj" for layer in range(2)]
    assert all(f"cuquant leaves {name} to vLLM's own kernel: " in outcome.log for name in left)
    assert_as_in_transformers(folder, outcome)


@pytest.mark.skipif(not engines.HAS_GPU, reason="vLLM's own kernels need a GPU")
@pytest.mark.parametrize(
    ("family", "format", "block", "symmetric"),
    [(family, *scheme) for family in OPENED for scheme in sorted(OPENED[family], key=str)],
)
def test_stock_vllm_opens_what_convert_says(family, format, block, symmetric, tmp_path):
    size = "x".join(map(str, block)) if isinstance(block, tuple) else block
    flags = [f"--format={format}", f"--block={size}", *["--asymmetric"] * (not symmetric)]
    widths = ["hidden_size", "intermediate_size", *["moe_intermediate_size"] * ("moe" in family)]
    changes = dict.fromkeys(widths, 256) | {"num_hidden_layers": 1, "initializer_range": 0.05}
    folder = made(tmp_path, family, *flags, *COMPRESSED, **changes)
    outcome = engines.serve(folder, PROMPTS, quantization=None, enforce_eager=True)
    assert outcome.methods and "Cuquant" not in str(outcome.methods)
    assert_as_in_transformers(folder, outcome, 0.12 if format == "fp8_e4m3" else 0.03)  # W8A8


def test_a_prompt_has_the_same_bits_in_any_batch_if_asked(tmp_path):
    folder = made(tmp_path, "llama", *INT4, *COMPRESSED)
    outcome = engines.serve(folder, PROMPTS, PROMPTS[1:], environment={"VLLM_BATCH_INVARIANT": "1"})
    assert np.array_equal(outcome.answers[1].logprobs, outcome.answers[2].logprobs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "needs a quantized checkpoint"),
        ({"quant_method": "cuquant"}, "--layout compressed-tensors"),
        ({"quant_method": "bitsandbytes"}, "Leave the flag out"),
    ],
)
def test_other_checkpoints_are_refused_with_advice(settings, message, tmp_path):
    folder = made(tmp_path, "llama")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with pytest.raises(engines.EngineError, match=message):
        engines.serve(folder, PROMPTS)
