"""mxfp4_matmul against a float64 product."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuquant as cq
from cuquant.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.helpers import (
    DTYPES,
    HALF_DTYPES,
    assert_same_bits,
    assert_within,
    case_id,
    host,
    normal,
    pairwise,
    ulp,
    views_of,
)

E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_weight(*shape, scales=(118, 130), seed=1):
    rng = np.random.default_rng(seed)
    *leading, depth = shape
    data = rng.integers(0, 256, (*leading, depth // 2), np.uint8)
    return cq.QuantizedArray(
        data, rng.integers(*scales, (*leading, depth // 32), np.uint8), "mxfp4"
    )


def exact_values(weight):
    """Decoded here from the format's definition, apart from the package."""
    codes = np.stack([weight.data & 15, weight.data >> 4], axis=-1).reshape(weight.shape)
    scales = np.where(weight.scales == 255, np.nan, np.exp2(weight.scales - 127.0))
    return E2M1_VALUES[codes] * scales.repeat(32, axis=-1)


def assert_product(y, x, matrix, bias=None):
    """`y` is `x @ matrix + bias`, within the bound for zero-mean data."""
    x, bias = x.astype(FLOAT64), 0 if bias is None else bias.astype(FLOAT64)
    want, size = x @ matrix + bias, np.abs(x) @ np.abs(matrix) + np.abs(bias)
    assert_within(y, want, ulp(want, y.dtype) + min(2**-17, x.shape[-1] * 2**-24) * size)


def check(backend, x, weight, bias=None, dtype=None):
    y = cq.mxfp4_matmul(backend.put(x), backend.put(weight), bias=backend.put(bias), dtype=dtype)
    assert y.dtype == (dtype or x.dtype)
    assert_product(y, x, exact_values(weight).T, bias)


# K is under a step, a step and a bit, and many steps with a tail. M and N end tiles at each place.
CASES = pairwise(
    tokens=[1, 3, 8, 9, 17],
    rows=[1, 16, 45],
    depth=[32, 160, 2880],
    dtype=HALF_DTYPES,
    bias=[None, *DTYPES],
    result=[None, FLOAT32],
)


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_small_products(backend, case):
    x = normal((case["tokens"], case["depth"]), case["dtype"])
    bias = None if case["bias"] is None else normal(case["rows"], case["bias"], seed=2)
    check(backend, x, random_weight(case["rows"], case["depth"]), bias, case["result"])


@pytest.mark.large
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(5760, 2880), (4096, 4096), (14339, 1056), (200, 16416)], ids=str
)
def test_real_layers_at_decode_sizes(any_gpu, shape, dtype):
    weight, bias = random_weight(*shape, scales=(116, 124)), normal(shape[0], dtype)
    matrix, on_gpu = exact_values(weight).T, any_gpu.put(weight)
    for tokens in (1, 2, 5, 8):
        x = normal((tokens, shape[1]), dtype)
        y = cq.mxfp4_matmul(any_gpu.put(x), on_gpu, bias=any_gpu.put(bias))
        assert_product(y, x, matrix, bias)


@given(
    batch=st.lists(st.integers(0, 4), max_size=3), rows=st.integers(0, 40), blocks=st.integers(0, 9)
)
def test_any_shape(backend, batch, rows, blocks):
    x = normal((*batch, blocks * 32))
    check(backend, x, random_weight(rows, blocks * 32), normal(rows, FLOAT32))


@pytest.mark.parametrize("depth", [32, 96, 1440, 2880])
def test_ragged_tiles(backend, depth):
    for tokens, rows in [(m, n) for m in (1, 17, 129) for n in (1, 2880 if backend.is_gpu else 17)]:
        values = np.zeros((rows, depth), FLOAT32)
        values[:, -32:] = 1
        x = backend.put(np.ones((tokens, depth), BFLOAT16))
        y = host(cq.mxfp4_matmul(x, backend.put(cq.quantize(values, "mxfp4"))))
        assert y.shape == (tokens, rows) and (y == 32).all()


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("factor", [1.0, 2.0**-10])
def test_every_scale_byte_with_every_code(backend, dtype, factor):
    """Token j picks out code j, so that nothing is summed and every result is exact."""
    codes = np.arange(32, dtype=np.uint8) % 16
    data = np.tile(codes[0::2] | codes[1::2] << 4, (256, 1))
    weight = cq.QuantizedArray(data, np.arange(256, dtype=np.uint8)[:, None], "mxfp4")
    x = (np.eye(16, 32) * factor).astype(dtype)
    for tokens in (slice(0, 8), slice(8, 16), slice(0, 16)):
        y = cq.mxfp4_matmul(backend.put(x[tokens]), backend.put(weight), dtype=FLOAT32)
        want = x[tokens].astype(FLOAT64) @ exact_values(weight).T
        assert_within(y, want, np.where(np.abs(want) < 2.0**-126, 2.0**-126, 0) * (factor != 1))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_scales_far_apart_in_one_row(backend, dtype):
    weight = random_weight(40, 512, scales=(60, 200))
    weight.scales[3, 5] = 255
    check(backend, normal((5, 512), dtype), weight, dtype=FLOAT32)


def test_float16_sums_and_weights_may_pass_its_range(backend):
    x = np.repeat([1024, -1024], 32).astype(FLOAT16)
    sixes = cq.quantize(np.full((1, 64), 6, FLOAT32), "mxfp4")
    assert host(cq.mxfp4_matmul(backend.put(x), backend.put(sixes))) == 0
    huge = cq.quantize(np.full((1, 32), 2**17, FLOAT32), "mxfp4")
    tiny = np.full(32, 2**-10, FLOAT16)
    assert host(cq.mxfp4_matmul(backend.put(tiny), backend.put(huge))) == 4096


def test_a_nan_token_stays_in_its_row(backend):
    x = normal((4, 96))
    x[2, 40] = np.nan
    check(backend, x, random_weight(20, 96))


def test_weight_forms_agree(backend):
    weight, x = backend.put(random_weight(24, 96)), backend.put(normal((2, 96)))
    want = cq.mxfp4_matmul(x, weight)
    blocks = weight.data.reshape(24, 3, 16)
    assert_same_bits(cq.mxfp4_matmul(x, weight.data, weight.scales), want)
    assert_same_bits(cq.mxfp4_matmul(x, blocks, weight.scales), want)
    assert_same_bits(cq.mxfp4_matmul(x, cq.QuantizedArray(blocks, weight.scales, "mxfp4")), want)
    assert_same_bits(cq.mxfp4_matmul(x, weight[5:16]), host(want)[:, 5:16])


@pytest.mark.parametrize("view", views_of(np.zeros(1)))
def test_views_of_every_operand(backend, view):
    x, weight, bias = normal((3, 96)), random_weight(20, 96), normal(20)
    operands = [views_of(array)[view] for array in (x, weight.data, weight.scales, bias)]
    out = backend.put(views_of(np.zeros((3, 20), BFLOAT16))[view])
    assert cq.mxfp4_matmul(*map(backend.put, operands), out=out) is out
    assert_product(out, x, exact_values(weight).T, bias)


def test_bad_arguments(backend):
    x, weight = backend.put(normal((2, 64))), backend.put(random_weight(64, 64))
    square = backend.put(normal((64, 64)))
    data, scales = weight.data, weight.scales
    for error, message, arguments, options in [
        (ValueError, "along its last axis", (x, cq.quantize(square, "mxfp4", axis=0)), {}),
        (ValueError, "must be mxfp4", (x, cq.quantize(square, "nf4")), {}),
        (ValueError, "multiple of 32, not 63", (x, cq.quantize(square[:, :63], "mxfp4")), {}),
        (ValueError, r"needs scales \[64, 2\], not \[64, 1\]", (x, data, scales[:, :1]), {}),
        (ValueError, r"x must be \[..., 64\]", (x[:, :32], weight), {}),
        (ValueError, r"bias must be \[64\]", (x, weight), {"bias": x}),
        (ValueError, r"weight must be \[N, K/2\]", (x, data[0], scales[0]), {}),
        (ValueError, "out overlaps x", (x, weight), {"out": x}),
        (TypeError, "bias=", (x, weight, x[0]), {}),
        (TypeError, "bytes with scales", (x, data), {}),
        (
            TypeError,
            r"x.astype\(ml_dtypes.bfloat16",
            (backend.put(normal(64, FLOAT32)), weight),
            {},
        ),
        (TypeError, "dtype must be x's", (x, weight), {"dtype": FLOAT16}),
        (TypeError, "transpose must be True or False", (x, weight), {"transpose": 1}),
    ]:
        with pytest.raises(error, match=f"^mxfp4_matmul: .*{message}"):
            cq.mxfp4_matmul(*arguments, **options)
    assert cq.mxfp4_matmul(x, weight).shape == (2, 64)
