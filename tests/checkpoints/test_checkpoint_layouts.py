"""`load` on other libraries' layouts. Expected values are worked out here from the bytes."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest

import cuquant as cq
from cuquant.checkpoints.files import gguf_blocks
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32
from cuquant.reference.elements import NF4_VALUES
from tests.support.checkpoint_files import (
    E4M3,
    E5M2,
    fp4,
    positive,
    powers,
    random_bytes,
    write,
    write_folder,
    write_gguf,
)
from tests.support.helpers import assert_same_bits, host, normal

NORM = normal(16)


@pytest.fixture
def load(tmp_path):
    return lambda tensors: cq.load(write(tmp_path / "m.safetensors", {**tensors, "norm": NORM}))


def assert_loads_as(checkpoint, name, format, want):
    assert set(checkpoint) == {name, "norm"}
    assert checkpoint[name].format == format
    np.testing.assert_array_equal(cq.dequantize(checkpoint[name], FLOAT32), want, strict=True)
    assert_same_bits(checkpoint["norm"], NORM)


@pytest.mark.parametrize("separator", "_.")
def test_gpt_oss(load, separator, backend):
    blocks, scales = random_bytes((3, 5, 2, 16)), random_bytes((3, 5, 2), 120, 130)
    checkpoint = load({f"p{separator}blocks": blocks, f"p{separator}scales": scales})
    want = fp4(blocks.reshape(3, 5, 32)) * powers(scales, 32)
    assert_loads_as(checkpoint, "p", "mxfp4", want)
    assert_same_bits(host(cq.dequantize(backend.put(checkpoint["p"]))), want.astype(BFLOAT16))


@pytest.mark.parametrize("scale_type", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_compressed_tensors_mxfp4(load, scale_type):
    data, scales = random_bytes((5, 32)), random_bytes((5, 2), 120, 130)
    checkpoint = load({"p.weight_packed": data, "p.weight_scale": scales.view(scale_type)})
    assert_loads_as(checkpoint, "p.weight", "mxfp4", fp4(data) * powers(scales, 32))


@pytest.mark.parametrize(
    ("codes", "outer", "factor"),
    [
        ("p.weight_packed", {"p.weight_global_scale": np.float32([8])}, 0.125),
        ("p.weight", {"p.weight_scale_2": np.float32(8)}, 8),
    ],
    ids=["compressed-tensors divides", "ModelOpt multiplies"],
)
def test_nvfp4(load, codes, outer, factor):
    data, scales = random_bytes((5, 24)), positive((5, 3)).astype(E4M3)
    checkpoint = load({codes: data, "p.weight_scale": scales, **outer})
    want = fp4(data) * scales.astype(FLOAT32).repeat(16, -1) * factor
    assert_loads_as(checkpoint, "p.weight", "nvfp4", want)


@pytest.mark.parametrize(
    ("dtype", "format"), [(E4M3, "fp8_e4m3"), (E5M2, "fp8_e5m2"), (np.int8, "int8")]
)
@pytest.mark.parametrize(
    ("suffix", "shape", "block", "span"),
    [
        ("scale", (), "tensor", (130, 320)),
        ("scale", (1,), "tensor", (130, 320)),
        ("scale", (130,), "row", (1, 320)),
        ("scale", (130, 1), "row", (1, 320)),
        ("scale", (130, 5), 64, (1, 64)),
        ("scale_inv", (2, 3), (128, 128), (128, 128)),  # ragged both ways
    ],
)
def test_scaled_bytes(load, dtype, format, suffix, shape, block, span):
    codes, scales = normal((130, 320), FLOAT32, scale=20).astype(dtype), positive(shape)
    checkpoint = load({"p.weight": codes, f"p.weight_{suffix}": scales})
    grid = scales.reshape(shape[0] if shape else 1, -1)
    spread = grid.repeat(span[0], 0).repeat(span[1], 1)[:130, :320]
    assert_loads_as(checkpoint, "p.weight", format, codes.astype(FLOAT32) * spread)
    assert (checkpoint["p.weight"].block, checkpoint["p.weight"].dtype) == (block, BFLOAT16)


def test_fused_experts_with_a_bfloat16_scale_each(load):
    codes, scales = normal((3, 4, 32)).astype(E4M3), positive(3).astype(BFLOAT16)
    want = codes.astype(FLOAT32) * scales.astype(FLOAT32)[:, None, None]
    assert_loads_as(load({"up": codes, "up_scale": scales}), "up", "fp8_e4m3", want)


def test_mxfp8(load):
    codes, scales = normal((4, 64)).astype(E4M3), random_bytes((4, 2), 120, 130)
    checkpoint = load({"p.weight": codes, "p.weight_scale": scales})
    assert_loads_as(checkpoint, "p.weight", "mxfp8", codes.astype(FLOAT32) * powers(scales, 32))


def test_zero_points_that_are_all_zero_are_no_obstacle(load):
    codes = random_bytes((4, 32)).view(np.int8)
    parts = {"p.weight_scale": np.float32(2), "p.weight_zero_point": np.zeros(1, np.int8)}
    assert_loads_as(load({"p.weight": codes, **parts}), "p.weight", "int8", codes * np.float32(2))


def test_the_config_gives_the_tile_and_parts_join_across_shards(tmp_path):
    codes, scales = normal((40, 100)).astype(E4M3), positive((2, 2))
    config = {"quantization_config": {"weight_block_size": [32, 64]}}
    shards = [{"p.weight": codes}, {"p.weight_scale_inv": scales, "norm": NORM}]
    want = codes.astype(FLOAT32) * scales.repeat(32, 0).repeat(64, 1)[:40, :100]
    checkpoint = cq.load(write_folder(tmp_path / "m", shards, config))
    assert_loads_as(checkpoint, "p.weight", "fp8_e4m3", want)


def test_lookalikes_pass_through(load):
    tensors = {
        "dense.weight": normal((4, 32)),
        "dense.weight_scale": positive((4, 1)),
        "unscaled.weight": normal((4, 32)).astype(E4M3),
        "num_blocks": random_bytes(3),
        "p.input_scale": positive(()),
    }
    checkpoint = load(tensors)
    for name, array in tensors.items():
        assert_same_bits(checkpoint[name], array)


def bitsandbytes(shape=(3, 128), kind="nf4", **state):
    size = int(np.prod(shape))
    state = {"quant_type": kind, "blocksize": 64, "dtype": "float16", "shape": shape, **state}
    return {
        "p.weight": random_bytes((-(-size // 2), 1)),
        "p.weight.absmax": positive(-(-size // 64)),
        "p.weight.quant_map": NF4_VALUES,
        f"p.weight.quant_state.bitsandbytes__{kind}": np.frombuffer(
            json.dumps(state).encode(), np.uint8
        ),
    }


@pytest.mark.parametrize("variety", ["plain", "nested", "stored as bfloat16", "one odd row"])
def test_bitsandbytes(load, variety):
    shape = (1, 65) if variety == "one odd row" else (3, 128)
    parts = bitsandbytes(shape, nested_blocksize=4, nested_offset=0.25)
    data, scales = parts["p.weight"], parts["p.weight.absmax"]
    if variety == "nested":
        codes, book, outer = random_bytes(6), np.linspace(-1, 1, 256, dtype=FLOAT32), positive(2)
        parts["p.weight.absmax"] = codes
        parts |= {"p.weight.nested_quant_map": book, "p.weight.nested_absmax": outer}
        scales = book[codes] * outer.repeat(4)[:6] + 0.25
    if variety == "stored as bfloat16":
        parts["p.weight"] = data.reshape(-1, 2).view(BFLOAT16)
    size = shape[0] * shape[1]
    want = NF4_VALUES[np.hstack([data >> 4, data & 15]).ravel()[:size]] * scales.repeat(64)[:size]
    checkpoint = load(parts)
    assert_loads_as(checkpoint, "p.weight", "nf4", want.reshape(shape))
    assert checkpoint["p.weight"].dtype == FLOAT16


def without(parts, name):
    return {key: part for key, part in parts.items() if key != name}


INT8 = {"p.weight": random_bytes((4, 64)).view(np.int8), "p.weight_scale": positive((4, 1))}
NVFP4 = {"p.weight": random_bytes((4, 32)), "p.weight_scale": positive((4, 4)).astype(E4M3)}
WORDS = np.zeros((4, 8), np.int32)
UNDECODABLE = [
    ("zero points", INT8 | {"p.weight_zero_point": np.ones((4, 1), np.int8)}),
    ("g_idx", INT8 | {"p.weight_g_idx": WORDS}),
    ("both scale and scale_inv", INT8 | {"p.weight_scale_inv": positive((4, 1))}),
    ("no known blocks", INT8 | {"p.weight_scale": positive((1, 64))}),
    ("no known blocks", INT8 | {"p.weight_scale": positive((4, 3))}),
    ("global scale is missing", NVFP4),
    ("is 0", NVFP4 | {"p.weight_global_scale": np.float32(0)}),
    ("not one number", NVFP4 | {"p.weight_scale_2": positive(4)}),
    ("pre_quant", NVFP4 | {"p.weight_scale_2": positive(()), "p.pre_quant_scale": positive(64)}),
    ("scale is missing", {"p.weight_packed": random_bytes((4, 32))}),
    ("needs scales", {"p.weight_packed": random_bytes((4, 32)), "p.weight_scale": random_bytes(9)}),
    ("unknown layout", {"p.weight_packed": WORDS, "p.weight_scale": positive((4, 1))}),
    ("unknown layout", {"p.weight": random_bytes((4, 32)), "p.weight_scale": positive(1)}),
    ("unknown layout", {"p.weight": WORDS, "p.scales": positive(4), "p.biases": positive(4)}),
    ("GPTQ or AWQ", {"p.qweight": WORDS, "p.qzeros": WORDS, "p.scales": positive(4)}),
    ("LLM.int8", {"p.weight": INT8["p.weight"], "p.SCB": positive(4)}),
    ("scales are missing", {"p.weight_blocks": random_bytes((4, 2, 16))}),
    (
        "not E8M0",
        {"p.weight_blocks": random_bytes((4, 2, 16)), "p.weight_scales": positive((4, 2))},
    ),
    ("code book is bitsandbytes' fp4", bitsandbytes(kind="fp4")),
    ("code book, quant_map", bitsandbytes() | {"p.weight.quant_map": NF4_VALUES[::-1]}),
    ("cross its rows", bitsandbytes((4, 96))),
    ("positive integers", bitsandbytes(blocksize=0)),
    ("absmax is missing", without(bitsandbytes(), "p.weight.absmax")),
    ("packed weight is missing", without(bitsandbytes(), "p.weight")),
    ("not valid JSON", bitsandbytes() | {"p.weight.quant_state.bitsandbytes__nf4": WORDS}),
]


@pytest.mark.parametrize(("reason", "parts"), UNDECODABLE, ids=[row[0] for row in UNDECODABLE])
def test_what_cannot_be_decoded_is_named_and_the_rest_loads(load, reason, parts):
    checkpoint = load(parts)
    assert set(checkpoint) == {"p.weight", "norm"}
    assert "p.weight" in checkpoint
    with pytest.raises(ValueError, match=rf"cannot load p\.weight from .*{reason}"):
        checkpoint["p.weight"]
    assert_same_bits(checkpoint["norm"], NORM)


def test_a_type_that_numpy_lacks_is_named(tmp_path):
    header = json.dumps({"p": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "m").write_bytes(len(header).to_bytes(8, "little") + header + b"ab")
    with pytest.raises(ValueError, match=r"cannot load p .* F4"):
        cq.load(tmp_path / "m")["p"]


@pytest.mark.parametrize("type_name", ["MXFP4", "Q8_0", "Q4_1", "F32", "F16", "BF16"])
def test_gguf_gives_what_its_own_package_decodes(tmp_path, type_name):
    values, kind = normal((2, 3, 64), FLOAT32), gguf.GGMLQuantizationType[type_name]
    loaded = cq.load(write_gguf(tmp_path / "m.gguf", {"w": (values, type_name)}))["w"]
    assert isinstance(loaded, cq.QuantizedArray) == (type_name in ("MXFP4", "Q8_0"))
    assert loaded.dtype == {"MXFP4": BFLOAT16, "BF16": BFLOAT16, "F16": FLOAT16}.get(
        type_name, FLOAT32
    )
    got = cq.dequantize(loaded, FLOAT32) if type_name == "MXFP4" else loaded.astype(FLOAT32)
    np.testing.assert_array_equal(got, gguf.dequantize(gguf.quantize(values, kind), kind))


@pytest.mark.parametrize(
    ("type_name", "format", "bits"),
    [
        ("Q4_0", "int4", 4.5),
        ("Q8_0", "int8", 9),
        ("Q5_0", "int8", 9),
        ("IQ4_NL", "int8", 9),
        ("IQ4_XS", "int8", 9),
        ("Q3_K", "int8", 10),
        ("Q4_K", "q4_k", 4.625),
        ("Q5_K", "q5_k", 5.625),
        ("Q6_K", "q6_k", 6.625),
    ],
)
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_random_gguf_blocks_stay_packed_with_their_values(
    backend, tmp_path, type_name, format, bits, leading
):
    kind = gguf.GGMLQuantizationType[type_name]
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    data = random_bytes((*leading, 512 // values * nbytes))
    q = cq.load(write_gguf(tmp_path / "m.gguf", {"w": (data, type_name)}))["w"]
    assert (q.format, 8 * q.nbytes / q.size) == (format, bits)
    with np.errstate(invalid="ignore"):  # some scales are NaN or infinite
        got, want = host(cq.dequantize(backend.put(q))), gguf.dequantize(data, kind)
    np.testing.assert_array_equal(got, want, strict=True)


def test_q5_0_has_the_same_values_in_six_bits(backend):
    kind, data = gguf.GGMLQuantizationType.Q5_0, random_bytes((2, 5, 3 * 22))
    q = gguf_blocks.as_q5_0(gguf_blocks.as_quantized(data, kind))
    assert 8 * q.nbytes == 6 * q.size
    with np.errstate(invalid="ignore"):
        got, want = host(cq.dequantize(backend.put(q))), gguf.dequantize(data, kind)
    np.testing.assert_array_equal(got, want, strict=True)


def test_gguf_tensors_that_cannot_be_decoded(tmp_path):
    tensors = {
        "a.weight": (random_bytes((2, 292)), "Q8_K"),
        "b.weight": (normal((2, 32), FLOAT32), "MXFP4"),
        "b.scale": (positive(1), "F32"),
    }
    checkpoint = cq.load(write_gguf(tmp_path / "m.gguf", tensors))
    for name, reason in (("a.weight", "Q8_K"), ("b.weight", "b.scale scales it again")):
        with pytest.raises(ValueError, match=f"{name} .*{reason}"):
            checkpoint[name]
    assert_same_bits(checkpoint["b.scale"], positive(1))
