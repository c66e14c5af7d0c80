"""Kernels against the reference, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32
from cuquant.core.formats import (
    E2M1,
    FORMATS,
    FP8_SCALING,
    MX_RULES,
    MX_SCALING,
    TARGET_FORMATS,
    Format,
)
from cuquant.cuda.elementwise import drivers, fusion
from tests.support.helpers import (
    DTYPES,
    HALF_DTYPES,
    assert_same_bits,
    assert_same_parts,
    case_id,
    every_value,
    normal,
    pairwise,
    varied,
)
from tests.support.quantizers import QUANTIZERS, quantizer


def check(backend, x, chosen, decodes=True):
    want = cq.quantize(x, chosen)
    got = cq.quantize(backend.put(x), chosen)
    assert_same_parts(got, want)
    if decodes:
        values = cq.dequantize(want)
        assert_same_bits(cq.dequantize(got), values, "dequantize")
        assert_same_bits(cq.fake_quantize(x, chosen), values, "the host's fake_quantize")
        assert_same_bits(cq.fake_quantize(backend.put(x), chosen), values, "fake_quantize")


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("options", QUANTIZERS, ids=case_id)
def test_every_16_bit_value(kernels, options, dtype):
    """In order, neighbours give ties. Shuffled, they give every distance from their scale."""
    ordered = every_value(dtype).reshape(-1, 256)
    finite = np.where(np.isfinite(ordered.astype(FLOAT32)), ordered, dtype.type(0))
    shuffled = np.random.default_rng(0).permuted(finite.reshape(-1, 2048), axis=1).reshape(-1, 256)
    for x in (ordered, finite, shuffled):
        check(kernels, x, quantizer(options), decodes=dtype == BFLOAT16 or kernels.is_gpu)


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2", "int8", "nf4"])
def test_every_value_under_a_given_scale(any_kernels, name):
    """Scale 1 rounds each value as it is. The others leave the range of the fast division."""
    for scale in (1.0, 0.3, 2.0**-126, 3e-30, 7e25):
        check(any_kernels, every_value(BFLOAT16), cq.Quantizer(name, block="tensor", scale=scale))


@pytest.mark.parametrize("name", TARGET_FORMATS)
def test_every_code_decodes(any_kernels, name):
    q = cq.quantize(normal((256, 512)), name)
    q.data.view(np.uint8)[:] = np.arange(q.data.shape[1]) % 256
    if q.scales.dtype == np.uint8:
        q.scales[:] = np.arange(256)[:, None]
    for dtype in DTYPES:
        assert_same_bits(cq.dequantize(any_kernels.put(q), dtype), cq.dequantize(q, dtype))


@pytest.mark.parametrize("options", QUANTIZERS, ids=case_id)
def test_float32_of_every_size(kernels, options):
    """Rows run from subnormal to near overflow, so that scales do too."""
    x = np.ldexp(normal((70, 520), FLOAT32), np.arange(-152, 126, 4)[:, None])
    for rows in (x, x[:5], x[:9], x[30:50]):
        check(kernels, rows, quantizer(options), decodes=kernels.is_gpu)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize("rule", MX_RULES)
def test_mx_rules_at_every_amax(kernels, name, rule):
    x = np.zeros((2**15, 32), BFLOAT16)
    x[:, 5] = every_value(BFLOAT16)[: 2**15]
    check(kernels, x[:: 1 if kernels.is_gpu else 7], cq.Quantizer(name, scale_rule=rule), False)


# Whole vectors with short last blocks; odd widths; and rows too long for a warp, in a batch.
SHAPES = [(136, 200), (131, 67), (2, 19, 1101)]
LAYOUTS = pairwise(options=QUANTIZERS, shape=SHAPES, axis=[-1, -2], dtype=DTYPES)


@pytest.mark.parametrize("case", LAYOUTS, ids=case_id)
def test_ragged_shapes_and_axes(kernels, case):
    check(
        kernels, varied(case["shape"], case["dtype"]), quantizer(case["options"], axis=case["axis"])
    )


# Stacks that leave one row over, or a whole stack's; rows at every offset, or at just two.
LONG_RAGGED_SHAPES = [(drivers.STACKED_ROWS + 1, 515), (2, 80, 529), (131, 548)]
LONG_RAGGED = [
    {"options": options, "shape": LONG_RAGGED_SHAPES[i % 3], "dtype": DTYPES[i // 3 % 3]}
    for i, options in enumerate(QUANTIZERS)
]


@pytest.mark.parametrize("case", LONG_RAGGED, ids=case_id)
def test_many_long_ragged_rows(kernels, case):
    check(kernels, varied(case["shape"], case["dtype"]), quantizer(case["options"]))


@pytest.mark.parametrize(
    "options", [{"format": "mxfp4"}, {"format": "int8", "block": "row"}], ids=case_id
)
@pytest.mark.parametrize("width", range(drivers.LONG_ROW + 1, drivers.LONG_ROW + 8))
def test_the_ends_of_ragged_rows_stay_in_their_rows(kernels, options, width):
    x = normal((drivers.STACKED_ROWS + 1, width))
    x[0::3, 0] = x[1::3, -1] = 30000
    x[5] = np.nan
    check(kernels, x, quantizer(options))


@pytest.mark.parametrize("options", QUANTIZERS, ids=case_id)
def test_large_matrices(any_gpu, options):
    for axis in (-1, 0):
        check(any_gpu, varied((520, 2880)), quantizer(options, axis=axis))


@pytest.mark.parametrize("shape", [(5, 40, 3, 8), (1, 40, 1), (40, 1, 1), (1, 1, 9)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_any_axis_is_moveaxis(backend, shape, axis):
    x = varied(shape)
    q = cq.quantize(backend.put(x), "mxfp4", axis=axis)
    moved = cq.quantize(np.moveaxis(x, axis, -1), "mxfp4")
    assert q.shape == shape
    assert_same_bits(q.data, moved.data)
    assert_same_bits(q.scales, moved.scales)
    assert_same_bits(cq.dequantize(q), np.moveaxis(cq.dequantize(moved), -1, axis))


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int8", "block": "row"},
        {"format": "nf4", "block": 256},
        {"format": "fp8_e4m3", "block": (16, 64)},
        {"format": "nvfp4", "row_scaled": True},
    ],
    ids=case_id,
)
def test_scales_that_span_several_transposed_patches(kernels, options):
    for shape, axis in [((2, 301, 67), 1), ((270, 3, 45), 0)]:
        x = varied(shape)
        x[1, 2, 3] = np.nan
        check(kernels, x, quantizer(options, axis=axis))


@pytest.mark.parametrize("block", FORMATS["fp8_e4m3"].blocks, ids=case_id)
def test_every_block(kernels, block):
    shape = (2, 150, 264) if isinstance(block, tuple) else (3, 9000)
    check(kernels, varied(shape), cq.Quantizer("fp8_e4m3", block=block), decodes=kernels.is_gpu)


LONGEST_HELD = drivers.MAX_THREADS * drivers.HELD_FRAGMENTS * drivers.VECTOR
EDGES = [8, 32, drivers.WARP_VALUES, 512, LONGEST_HELD // 4, LONGEST_HELD // 2, LONGEST_HELD]
EDGES += [LONGEST_HELD * drivers.MAX_CLUSTER // share for share in (4, 2, 1)]


@pytest.mark.parametrize("width", [edge + step for edge in EDGES for step in (0, 1, 8)])
def test_rows_on_both_sides_of_each_threshold(any_kernels, width):
    for dtype in (BFLOAT16, FLOAT32) if width > 16384 else (BFLOAT16,):
        x = varied((3, width), dtype)
        x[1, -1] = x[2, 0] = 30000
        check(any_kernels, x, cq.Quantizer("fp8_e4m3", block="row"), False)


@pytest.mark.parametrize("size", [fusion.ONE_BLOCK_VALUES, fusion.ONE_BLOCK_VALUES + 16])
@pytest.mark.parametrize("name", ["int8", "nvfp4"])
def test_tensors_on_both_sides_of_one_block(kernels, name, size):
    check(kernels, varied((size // 16, 16)), cq.Quantizer(name))


def test_a_format_of_known_parts_is_one_row(kernels, monkeypatch):
    monkeypatch.setitem(FORMATS, "fp4", Format("fp4", E2M1, FP8_SCALING, (32,), ("absmax",)))
    check(kernels, varied((9, 72)), cq.Quantizer("fp4"))


def test_a_new_format_may_have_long_blocks_of_scale_bytes(kernels, monkeypatch):
    monkeypatch.setitem(FORMATS, "long_mx", Format("long_mx", E2M1, MX_SCALING, (256,), MX_RULES))
    check(kernels, varied((520, 8)), cq.Quantizer("long_mx", axis=0), decodes=False)


GROUPED = [
    {"format": "fp8_e4m3"},
    {"format": "int8", "scale": 0.5},
    {"format": "int8", "block": "row"},
    {"format": "nf4", "block": "tensor"},
    {"format": "nvfp4"},
    {"format": "nvfp4", "row_scaled": True},
    {"format": "mxfp8"},
]


@pytest.mark.parametrize("options", GROUPED, ids=case_id)
def test_groups(kernels, options):
    x = varied((70, 40))
    x[60:] = np.nan
    many = [1, 0, 2] * 13
    for counts in ([0, 5, 0, 0], [0, 0], [], [20, -3, 39], [50, 2**62, 2**62, 4], many):
        want = cq.quantize(x, quantizer(options, groups=counts))
        for groups in (counts, kernels.put(np.array(counts, np.int64))):
            chosen = quantizer(options, groups=groups)
            got = cq.quantize(kernels.put(x), chosen)
            assert_same_parts(got, want)
            assert_same_bits(cq.dequantize(got), cq.dequantize(want))
            assert_same_bits(cq.fake_quantize(kernels.put(x), chosen), cq.dequantize(want))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.uint64])
def test_groups_of_any_integer_type(kernels, dtype):
    x, counts = varied((700, 8)), np.r_[np.ones(600, dtype), np.iinfo(dtype).max].astype(dtype)
    want = cq.quantize(x, "int8", groups=counts)
    for groups in (counts, kernels.put(counts)):  # host counts take two uploads
        assert_same_parts(cq.quantize(kernels.put(x), "int8", groups=groups), want)


@given(
    shape=st.lists(st.integers(0, 40), max_size=3),
    name=st.sampled_from(["mxfp4", "fp8_e4m3"]),
    seed=st.integers(0, 100),
)
def test_any_shape(kernels, shape, name, seed):
    check(kernels, varied(shape, FLOAT16, seed), cq.Quantizer(name, axis=seed % max(len(shape), 1)))
