"""The convert and compare commands."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from safetensors.numpy import load_file

import cuquant as cq
from cuquant.checkpoints.convert import shards, weights
from cuquant.checkpoints.model import selection
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from cuquant.core.formats import TARGET_FORMATS
from tests.support.backends import has_gpu
from tests.support.checkpoint_files import (
    E4M3,
    EXPERTS,
    config_of,
    convert,
    gpt_oss_experts,
    on_each_device,
    run,
    write,
    write_folder,
    write_gguf,
)
from tests.support.helpers import assert_same_bits, assert_same_parts, normal, varied

UP, QUERY = "model.layers.0.mlp.up_proj.weight", "model.layers.1.self_attn.q_proj.weight"
SHARDS = [
    {"model.embed_tokens.weight": normal((8, 64)), UP: normal((48, 64), seed=1)},
    {QUERY: varied((32, 96), seed=2), "model.norm.weight": normal(64, FLOAT32)},
]
TENSORS = SHARDS[0] | SHARDS[1]


@pytest.fixture
def model(tmp_path):
    folder = write_folder(tmp_path / "model", SHARDS)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    return folder


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(weights, "HOST_SLAB_VALUES", 1)
    monkeypatch.setattr(weights, "GPU_SLAB_VALUES", 1)


def decibels(pairs):
    signal = sum((x.astype(FLOAT64) ** 2).sum() for x, _ in pairs)
    noise = sum(((x.astype(FLOAT64) - y) ** 2).sum() for x, y in pairs)
    return 10 * np.log10(signal / noise)


def rounded(x, format, **options):
    return x, cq.fake_quantize(x.astype(FLOAT32), format, **options)


@on_each_device
def test_a_folder_converts_and_comes_back(model, device, capsys):
    packed = convert(model, "packed", "mxfp4", device)
    output = capsys.readouterr().out
    assert "2 tensors to mxfp4, 4.25 bits a weight" in output
    assert f"{decibels([rounded(TENSORS[n], 'mxfp4') for n in (UP, QUERY)]):.2f} dB" in output
    assert config_of(packed)["quantization_config"]["quant_method"] == "cuquant"

    back = convert(packed, "back", "bfloat16", device)
    assert "none: every value is the source's" in capsys.readouterr().out
    assert config_of(back) == config_of(model)
    names = {file.name for file in model.iterdir()} - {"pytorch_model.bin"}
    assert {file.name for file in back.iterdir()} == names
    index = json.loads((back / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in TENSORS.values())
    assert set(index["weight_map"]) == set(TENSORS)
    for name, shard in index["weight_map"].items():
        want = cq.fake_quantize(TENSORS[name], "mxfp4") if name in (UP, QUERY) else TENSORS[name]
        assert_same_bits(load_file(back / shard)[name], want)


@pytest.mark.parametrize(
    ("format", "flags", "options"),
    [
        *((name, [], {}) for name in TARGET_FORMATS),
        ("mxfp4", ["--scale-rule=floor"], {"scale_rule": "floor"}),
        ("nvfp4", ["--scale-rule=mse"], {"scale_rule": "mse"}),
        ("nvfp4", ["--block=16x16"], {"block": (16, 16)}),
        ("fp8_e4m3", ["--block=128x32"], {"block": (128, 32)}),
        ("int8", ["--block=row"], {"block": "row"}),
        ("nf4", ["--block=16"], {"block": 16}),
        ("int4", ["--block=16", "--asymmetric"], {"block": 16, "symmetric": False}),
    ],
    ids=str,
)
@on_each_device
def test_slabs_give_the_bytes_of_the_whole(tmp_path, small_slabs, device, format, flags, options):
    # Three slabs a matrix, the last one short, and an odd width.
    tensors = {"matrix": varied((261, 45), FLOAT16), "stack": varied((2, 261, 32))}
    source = write(tmp_path / "in.safetensors", tensors)
    packed = convert(source, "packed.safetensors", format, device, *flags)
    back = cq.load(convert(packed, "back.safetensors", "bfloat16", device))
    for name, x in tensors.items():
        want = cq.quantize(x, format, **options)
        assert_same_parts(cq.load(packed)[name], want)
        assert_same_bits(back[name], cq.dequantize(want, BFLOAT16))


@on_each_device
def test_whatever_save_wrote_unpacks(tmp_path, device):
    tensors = {
        "embed": cq.quantize(varied((5, 40)), "nvfp4", groups=[2, 2]),
        "columns": cq.quantize(varied((40, 5)), "mxfp8", axis=0),
        "4-d": cq.quantize(varied((2, 2, 3, 32)), "nf4"),
        "1-d": cq.quantize(varied(33), "int8"),
        "0-d": cq.quantize(varied(()), "int8"),
        "empty": cq.quantize(varied((0, 32)), "mxfp4"),
    }
    cq.save(tmp_path / "in.safetensors", tensors)
    back = cq.load(convert(tmp_path / "in.safetensors", "back", "bfloat16", device))
    for name, q in tensors.items():
        assert_same_bits(back[name], cq.dequantize(q))


@on_each_device
def test_packed_sources_are_kept_or_requantized(tmp_path, device):
    codes, kept = normal((4, 32)).astype(E4M3), cq.quantize(varied((4, 32)), "mxfp4")
    parts = {"a.weight": codes, "a.weight_scale": np.float32(3), "b": kept}
    cq.save(tmp_path / "in.safetensors", parts | {"c.weight": codes, "c.weight_scale": [2.0]})
    out = cq.load(convert(tmp_path / "in.safetensors", "out", "mxfp4", device, "--exclude=c"))
    assert_same_parts(out["b"], kept)
    assert_same_bits(out["a.weight"].data, cq.quantize(codes.astype(FLOAT32) * 3, "mxfp4").data)
    assert_same_bits(cq.dequantize(out["c.weight"], FLOAT32), codes.astype(FLOAT32) * 2)


@on_each_device
def test_gguf_unpacks(tmp_path, device):
    x = normal((4, 64), FLOAT32)
    source = write_gguf(tmp_path / "m.gguf", {"up": (x, "MXFP4"), "token_embd": (x, "Q8_0")})
    back = load_file(convert(source, "back", "bfloat16", device) / "model.safetensors")
    assert_same_bits(back["up"], cq.dequantize(cq.load(source)["up"]))
    assert_same_bits(back["token_embd"], cq.load(source)["token_embd"].astype(BFLOAT16))


@pytest.mark.parametrize("with_bias", [True, False])
@on_each_device
def test_gpt_oss_keeps_its_names_and_shapes_both_ways(tmp_path, small_slabs, device, with_bias):
    stored, experts = gpt_oss_experts()
    stored = {name: part for name, part in stored.items() if with_bias or "bias" not in name}
    source = write(tmp_path / "in.safetensors", stored)
    unpacked = convert(source, "unpacked.safetensors", "bfloat16", device)
    wider = convert(unpacked, "wider.safetensors", "mxfp8", device)
    for path in (unpacked, convert(wider, "again.safetensors", "bfloat16", device)):
        for name, q in experts.items():
            assert_same_bits(load_file(path)[name], cq.dequantize(q).swapaxes(1, 2))

    packed = convert(unpacked, "packed.safetensors", "mxfp4", device)
    assert {name: part.shape for name, part in load_file(packed).items()} == {
        name: part.shape for name, part in stored.items()
    }
    for name, q in experts.items():
        assert_same_bits(cq.dequantize(cq.load(packed)[name]), cq.dequantize(q))


def test_gpt_oss_gets_the_config_that_transformers_reads(tmp_path):
    tensors = {EXPERTS + "down_proj": normal((2, 32, 48)), QUERY: normal((32, 32))}
    source = write_folder(tmp_path / "m", [tensors], {"model_type": "gpt_oss"})
    packed = convert(source, "packed", "mxfp4", "--include=experts")
    assert config_of(packed)["quantization_config"]["quant_method"] == "mxfp4"
    stored = load_file(packed / "model.safetensors")
    assert stored[EXPERTS + "down_proj_blocks"].shape == (2, 48, 1, 16)


def test_experts_that_are_stored_untransposed(tmp_path):
    x = cq.fake_quantize(normal((2, 48, 32)), "mxfp4")
    tensors = {EXPERTS + "down_proj": x, "block.0.mlp.mlp2_weight": x}
    packed = convert(write_folder(tmp_path / "m", [tensors]), "packed", "mxfp4")
    assert "block.0.mlp.mlp2_weight.blocks" in load_file(packed / "model.safetensors")
    back = cq.load(convert(packed, "back", "bfloat16"))
    for name in tensors:
        assert cq.load(packed)[name].shape == x.shape
        assert_same_bits(back[name], x)


def is_taken(name, *include):
    return not selection.Selection([name, UP], include).reason_to_leave(name, (64, 64))


@pytest.mark.parametrize(
    "name",
    [
        *("rotary.cos_cached", "mel_filters", "cls_token", "attn.rel_pos_h", "mixer.A_log"),
        *("head.weight", "embed_out.weight", "lm_head.decoder.weight", "router.layer.weight"),
        *("embeddings.3.weight", "layer.0.relative_attention_bias.weight", "layers.0.hc_attn_fn"),
        *("model.embed_tokens.weight", "lm_head.weight", "transformer.wte.weight", "shared.weight"),
        *("token_embd.weight", "output.weight", "h.0.ln_1.weight", "layers.0.q_norm.weight"),
        *("mlp.router.weight", "mlp.gate.weight", "mlp.shared_expert_gate.weight"),
        *("blk.0.ffn_gate_inp.weight", "mlp.experts.down_proj_bias"),
    ],
)
def test_the_default_leaves_alone(name):
    assert not is_taken(name) and not is_taken(name, "*")
    assert is_taken(name, name)


@pytest.mark.parametrize(
    "name",
    [
        *("mlp.gate_proj.weight", "mlp.experts.gate_up_proj", "mlp.shared_experts.up_proj.weight"),
        *("blk.0.attn_output.weight", "blk.0.ffn_gate.weight", "layer.0.output.dense.weight"),
        *("norm1.linear.weight", "time_embedding.linear_1.weight", "lm_head.dense.weight"),
        *("embeddings.patch.projection.weight", "shared.mlp.fc1.weight", "upscale.weight"),
        *("embedding_projection.weight", "attn.in_proj_weight", "block.mlp.mlp1_weight"),
    ],
)
def test_the_default_takes(name):
    assert is_taken(name)


@pytest.mark.parametrize(
    ("flags", "packed"),
    [
        (["--include=mlp"], {UP}),
        (["--include=*_proj", "--exclude=layers.0"], {QUERY}),
        (["--exclude=*.q_proj.weight", "--exclude=no_such_layer"], {UP}),
        (["--include=*embed*", "--include=layers.1"], {"model.embed_tokens.weight", QUERY}),
    ],
)
def test_patterns(model, flags, packed):
    loaded = cq.load(convert(model, "out", "int8", *flags))
    assert {name for name in loaded if isinstance(loaded[name], cq.QuantizedArray)} == packed


def test_an_empty_folder_is_filled_where_it_stands(model, monkeypatch):
    model.with_name("empty").mkdir()
    monkeypatch.chdir(model.with_name("empty"))
    assert run("convert", model, ".", "--format=nf4") == 0
    assert set(cq.load(".")) == set(TENSORS)
    assert not list(Path().glob(".*"))


def test_large_shards_are_split(model, monkeypatch):
    monkeypatch.setattr(shards, "MOST_SHARD_BYTES", 1)
    target = convert(model, "out", "mxfp4")
    assert len(list(target.glob("model-0000?-of-00004.safetensors"))) == 4
    assert set(cq.load(target)) == set(TENSORS)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("convert model model --format=mxfp4", "is the source"),
        ("convert model link --format=mxfp4", "is the source"),
        ("convert nan.safetensors ./nan.safetensors --format=mxfp4", "is the source"),
        ("convert model model/model-00001-of-00002.safetensors --format=int8", "is the source"),
        ("convert nan.safetensors model --format=mxfp4", "already exists"),
        ("convert model nan.safetensors --format=mxfp4", "already exists"),
        ("convert model out --format=mxfp4 --block=16", "takes block=32"),
        ("convert model out --format=int8 --block=128x", "from 16 to 128, not '128x'"),
        ("convert model out --format=bfloat16 --scale-rule=floor", "do not apply"),
        ("convert model out --format=bfloat16", "no packed weight"),
        ("convert model out", "--format, --layout or both"),
        ("convert model out --format=nf4 --asymmetric", "symmetric"),
        ("convert model out --layout=compressed-tensors", "no packed weight"),
        ("convert model out --layout=compressed-tensors --block=32", "do not apply"),
        ("convert model out --layout=compressed-tensors --exclude=mlp", "do not apply"),
        ("convert model out --layout=compressed-tensors --format=bfloat16", "stored plain"),
        ("convert model o.safetensors --layout=compressed-tensors --format=int8", "a folder"),
        ("convert model out --format=mxfp4 --include=mpl", "matches no tensor"),
        ("convert nan.safetensors out --format=nvfp4", r"bad\n\x1b[2J holds NaN"),
        ("convert gptq.safetensors out --format=bfloat16", "cannot load p.weight"),
        ("convert odd.safetensors out --format=mxfp4", "huge rounds up to infinity in mxfp4"),
        ("convert odd.safetensors out --format=bfloat16 --include=huge", "infinity in bfloat16"),
        ("convert odd.safetensors out --format=int8 --block=16x16 --include=row", "row: block="),
        ("compare odd.safetensors --format=mxfp4", "huge rounds up to infinity in mxfp4"),
        ("compare nan.safetensors", "holds NaN"),
        ("compare model --plot=chart.txt", "ends in .png"),
        ("compare model --plot=nowhere/chart.png", "no folder"),
        ("compare model --worst=0", "at least 1"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(model, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(model.parent)
    Path("link").symlink_to(model)
    write("nan.safetensors", {"a": normal((2, 32)), "bad\n\x1b[2J": np.full((2, 32), np.nan, "f")})
    write("gptq.safetensors", {"p.qweight": np.ones(4, "i"), "p.qzeros": np.ones(4, "i")})
    row = cq.quantize(normal(32), "nf4")
    cq.save("odd.safetensors", {"huge": np.full((2, 32), 3.4e38, "f"), "row": row})
    before = snapshot(model.parent)
    assert run(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert snapshot(model.parent) == before


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_asking_for_a_gpu_never_falls_back(model, capsys):
    assert run("compare", model, "--device=gpu") == 1
    assert "--device gpu: cuquant" in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar(model, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    convert(model, "out", "mxfp4")
    assert "%|" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_flat_in_the_number_of_shards(tmp_path):
    program = (
        "import sys; from cuquant.cli import main; "
        "assert main(sys.argv[1:]) == 0; print(open('/proc/self/status').read())"
    )
    kept, weight = np.ones((1024, 1024), FLOAT32), normal((256, 1024))

    def peak_bytes(count):
        tensors = [{f"{n}.embed": kept, f"{n}.weight": weight} for n in range(count)]
        source = write_folder(tmp_path / f"in{count}", tensors)
        arguments = ["convert", source, tmp_path / f"out{count}", "--format=mxfp4", "--device=cpu"]
        command = [sys.executable, "-c", program, *arguments]
        output = subprocess.check_output(command, cwd=Path(cq.__file__).parents[1], text=True)
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", output)[1])

    assert peak_bytes(20) - peak_bytes(2) < 2 * kept.nbytes  # keeping them all would add 18


def compare(capsys, *arguments):
    assert run("compare", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


@on_each_device
def test_compare_measures_every_format_and_rule(tmp_path, small_slabs, device, capsys):
    tensors = {"a": varied((261, 64)), "b": normal((2, 20, 96), FLOAT32, scale=3)}
    source = write(tmp_path / "m.safetensors", tensors | {"norm": normal(64)})
    report = compare(capsys, source, "--hadamard", device)
    assert (report["tensors"], report["weights"]) == (2, 261 * 64 + 2 * 20 * 96)
    assert {(row["format"], row["scale_rule"], row["hadamard"]) for row in report["results"]} == {
        (name, rule, hadamard)
        for name, format in TARGET_FORMATS.items()
        for rule in format.scale_rules
        for hadamard in (None, 32)
    }
    blocks = {"128x128": (128, 128), "16": 16, "32": 32, "64": 64, "128": 128}
    for row in report["results"]:
        options = {"block": blocks.get(row["block"], row["block"]), "scale_rule": row["scale_rule"]}
        rotation = scipy.linalg.hadamard(32) / 32**0.5 if row["hadamard"] else np.eye(32)
        pairs = {}
        for name, x in tensors.items():
            rotated = (x.astype(FLOAT64).reshape(-1, 32) @ rotation).reshape(x.shape)
            dtype = x.dtype if row["format"] == "int4" else FLOAT32  # which its scales take
            q = cq.quantize(rotated.astype(dtype), row["format"], **options)
            pairs[name] = rotated, cq.dequantize(q, FLOAT32)
        nbytes = sum(cq.quantize(x, row["format"], **options).nbytes for x in tensors.values())
        assert row["bits_per_weight"] == pytest.approx(8 * nbytes / report["weights"])
        assert row["snr_db"] == pytest.approx(decibels(pairs.values()), abs=0.01)
        ranked = sorted((decibels([pair]), name) for name, pair in pairs.items())
        worst = [(each["snr_db"], each["name"]) for each in row["worst"]]
        assert worst == [(pytest.approx(ratio, abs=0.01), name) for ratio, name in ranked]


@on_each_device
def test_compare_shrinks_the_rotation_to_fit_a_row(tmp_path, device, capsys):
    source = write(tmp_path / "m.safetensors", {"a": varied((8, 48))})
    fitted, exact = (
        compare(capsys, source, "--format=int8", f"--hadamard={block}", device)
        for block in (64, 16)
    )
    assert [row["snr_db"] for row in fitted["results"]] == [r["snr_db"] for r in exact["results"]]


def test_compare_takes_exact_and_zero_weights_and_plots(tmp_path, capsys):
    tensors = {"zeros": np.zeros((4, 32), BFLOAT16), "ones": np.ones((4, 32), BFLOAT16)}
    source = write(tmp_path / r"$\notmath$.safetensors", tensors)
    chart = tmp_path / "chart.png"
    report = compare(capsys, source, "--format=mxfp4", "--hadamard", "--plot", chart)
    assert [row["snr_db"] is None for row in report["results"]] == [True] * 4 + [False] * 4
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_compare_passes_over_empty_packed_weights(tmp_path, capsys):
    tensors = {
        str(shape): cq.quantize(normal(shape), "int8") for shape in [(3, 0), (0, 3), (2, 32)]
    }
    cq.save(tmp_path / "a.safetensors", tensors)
    assert compare(capsys, tmp_path / "a.safetensors", "--format=nvfp4")["weights"] == 64


def test_compare_prints_a_table(model, capsys):
    assert run("compare", model, "--format=nf4", "--worst=2") == 0
    pairs = {name: rounded(TENSORS[name], "nf4") for name in (UP, QUERY)}
    ranked = sorted((decibels([pair]), name) for name, pair in pairs.items())
    worst, second = ([f"{ratio:.2f}", name] for ratio, name in ranked)
    overall = ["nf4", "64", "absmax", "4.58", f"{decibels(pairs.values()):.2f}"]
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[-2:] == [overall + worst, second]
