"""Inputs that quantizers are apt to get wrong, with answers worked out by hand."""

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, UINT32
from cuquant.core.formats import TARGET_FORMATS
from cuquant.reference.elements import NF4_MIDPOINTS, NF4_VALUES, round_once
from tests.support.helpers import assert_same_bits, assert_same_parts, case_id, host, normal
from tests.support.quantizers import QUANTIZERS, quantizer


def quantize(backend, values, format, **options):
    return cq.quantize(backend.put(np.asarray(values, FLOAT32)), format, **options)


def values_of(q):
    return host(cq.dequantize(q, FLOAT32))


def test_ties_go_to_even(backend):
    q = quantize(backend, [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "mxfp4")
    assert values_of(q).tolist() == [6, 0, 1, 1, 2, 2, 4, 4]
    q = quantize(backend, [127, 0.5, 1.5, 2.5, -2.5], "int8")
    assert host(q.data).tolist() == [127, 0, 2, 2, -2]


def around(values):
    """Each value between the two floats below it and the two above."""
    bits = np.asarray(values, FLOAT32).view(np.int32)
    return np.sort((bits[:, None] + np.arange(-2, 3, dtype=np.int32)).view(FLOAT32))


def test_e2m1_codes_change_at_the_midpoints(backend):
    x = np.zeros((7, 32), FLOAT32)
    x[:, :5], x[:, 5] = (
        around([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]),
        np.nextafter(np.float32(8), 0),
    )
    elements = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    want = [[elements[code + up] for up in (0, 0, code % 2, 1, 1)] + [6] for code in range(7)]
    assert values_of(quantize(backend, x, "mxfp4", scale_rule="floor"))[:, :6].tolist() == want


def test_nf4_codes_change_at_the_midpoints(backend):
    want = [[NF4_VALUES[code + up] for up in (0, 0, 0, 1, 1)] for code in range(15)]
    q = quantize(backend, around(NF4_MIDPOINTS), "nf4", block="tensor", scale=1)
    assert values_of(q).tolist() == want
    q = quantize(backend, [1.01, 3, np.inf, -1.01, -3, -np.inf], "nf4", block="tensor", scale=1)
    assert values_of(q).tolist() == [1] * 3 + [-1] * 3


def test_the_even_element_is_the_low_nibble(backend):
    assert host(quantize(backend, [6, -0.5, -0.0], "mxfp4").data).tolist() == [0x97, 0x08]


def test_overflow_saturates(backend):
    q = quantize(backend, [448, 464, 465, 1000, -1000, np.inf, np.nan], "fp8_e4m3", scale=1)
    assert host(q.data).tolist() == [0x7E] * 4 + [0xFE, 0x7E, 0x7F]
    q = quantize(backend, [1e9, -np.inf, np.nan], "int8", scale=1)
    assert host(q.data).tolist() == [127, -127, 0]


def test_values_round_once(backend):
    tie = np.float32(1.0625)
    q = quantize(backend, [tie, np.nextafter(tie, np.float32(2))], "fp8_e4m3", scale=1)
    assert values_of(q).tolist() == [1, 1.125]
    under_eight = np.nextafter(np.float32(8), np.float32(0))
    assert host(quantize(backend, [under_eight], "mxfp4", scale_rule="floor").scales) == 127


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_host_rounds_float64_once_around_every_tie(dtype, sign):
    codes = np.arange(np.array(np.inf, dtype).view(np.uint16) + 1, dtype=np.uint16)
    values = codes.view(dtype)
    low = values[:-1].astype(np.float64)
    ties = low + np.diff(low, append=2 * low[-1] - low[-2]) / 2  # the last is beside infinity
    even = np.where(codes[:-1] % 2, values[1:], values[:-1])
    for nudge, want in [(-(2.0**-40), values[:-1]), (0, even), (2.0**-40, values[1:])]:
        with np.errstate(over="ignore"):
            got = round_once(sign * ties * (1 + nudge), dtype)
        assert_same_bits(got, want if sign > 0 else -want)


def test_tiny_values_survive(backend):
    q = quantize(backend, [2.0**-120, 0], "mxfp8")
    assert (host(q.scales).tolist(), host(q.data).tolist()) == ([0], [0x70, 0])
    assert values_of(q).tolist() == [2.0**-120, 0]


def test_the_ends_of_e8m0(backend):
    ones = np.full((3, 16), 0x22, np.uint8)
    q = cq.QuantizedArray(ones, np.array([[0], [254], [255]], np.uint8), "mxfp4")
    smallest, largest, nan = values_of(backend.put(q))
    assert (smallest.view(UINT32) == 0x00400000).all()
    assert (largest == 2.0**127).all() and np.isnan(nan).all()


def test_rounding_up_can_pass_the_range_of_the_dtype(backend):
    x = backend.put(np.array([57344], FLOAT16))
    assert host(cq.fake_quantize(x, "mxfp4")) == np.inf


@pytest.mark.parametrize("options", QUANTIZERS, ids=case_id)
def test_zeros_decode_to_zero(backend, options):
    x = np.zeros((256, 256), BFLOAT16)
    for corner in (0, 1e-3):
        x[-1, -1] = corner
        q = cq.quantize(backend.put(x), quantizer(options))
        assert not values_of(q).ravel()[:-1].any()
        assert np.isfinite(values_of(q)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", TARGET_FORMATS)
def test_a_scale_never_hides_nan_or_infinity(backend, name, bad):
    """Row i has it at place i of its first block. The second block must not notice."""
    options = {"nvfp4": {"scale": 0.01}, "nf4": {}}.get(name, {"block": 32})
    chosen = cq.Quantizer(name, **options)
    length = chosen.block
    clean = normal((length, 2 * length))
    x = clean.copy()
    x[np.diag_indices(length)] = bad
    q = cq.quantize(backend.put(x), chosen)
    values = values_of(q)
    assert np.isnan(values[:, :length]).all()
    assert not host(q.data)[:, : q.data.shape[1] // 2].any()
    assert_same_bits(values[:, length:], values_of(cq.quantize(clean, chosen))[:, length:])


def test_a_nan_tensor_scale_marks_every_block(backend):
    q = quantize(backend, [np.inf] + [1] * 47, "nvfp4")
    assert np.isnan(host(q.tensor_scale)) and host(q.scales).tolist() == [0x7F] * 3


def test_a_short_last_block_sees_only_its_own_values(backend):
    buffer = np.full(128, 1e30, FLOAT32)
    buffer[:65] = 0.5
    q = cq.quantize(backend.put(buffer)[:65], "nf4")
    assert host(q.data).tolist() == [0xFF] * 32 + [0x0F]
    assert host(q.scales).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("shape", [(0, 2880), (3, 0, 64), (4, 0)], ids=str)
def test_nothing_to_do(backend, shape):
    x = np.zeros(shape, BFLOAT16)
    for chosen in map(quantizer, QUANTIZERS if backend.is_gpu else QUANTIZERS[::3]):
        q = cq.quantize(backend.put(x), chosen)
        assert_same_parts(q, cq.quantize(x, chosen))
        assert cq.dequantize(q).shape == cq.fake_quantize(backend.put(x), chosen).shape == shape
    assert values_of(quantize(backend, [3], "mxfp4")) == 3


def test_groups_have_their_own_scales_and_padding_is_zeros(backend):
    x = np.array([[127, 1], [254, 2], [-508, 4], [np.nan, 9]])
    q = quantize(backend, x, "int8", groups=[1, 0, 2])
    assert host(q.scales).tolist() == [1, 1, 4]
    assert values_of(q).tolist() == [[127, 1], [256, 0], [-508, 4], [0, 0]]


def test_a_scale_means_the_same_however_it_is_given(backend):
    x = backend.put(normal((4, 64)))
    on_device = [backend.put(np.array(2, dtype)) for dtype in (FLOAT32, np.float64, BFLOAT16)]
    want = cq.quantize(x, "fp8_e4m3", scale=2)
    for scale in (2.0, np.float32(2), np.float64(2), np.array(2.0), *on_device):
        assert_same_parts(cq.quantize(x, "fp8_e4m3", scale=scale), want)


def test_fake_quantize_takes_wide_integers(backend):
    x = backend.put(np.array([-7.5, 40000.5, 3e7], FLOAT32))
    y = cq.fake_quantize(x, "int8", scale=1, qmin=0, qmax=2**24)
    assert host(y).tolist() == [0, 40000, 2**24]


def test_the_search_lowers_the_error(backend):
    x = normal((64, 256), FLOAT32)
    usual, searched = (
        np.square(values_of(quantize(backend, x, "nvfp4", scale_rule=rule)) - x).reshape(-1, 16)
        for rule in ("absmax", "mse")
    )
    assert (searched.sum(1) <= usual.sum(1) * 1.0001).all()
    assert searched.sum() < 0.8 * usual.sum()


def test_stochastic_rounding_is_unbiased_and_repeats(backend):
    x = np.full((2**15, 32), 2.25, BFLOAT16)
    x[:, 0] = 6

    def rounded(seed):
        return values_of(cq.quantize(backend.put(x), "mxfp4", rounding="stochastic", seed=seed))

    values = rounded(1)[:, 1:]
    assert set(np.unique(values)) == {2, 3}
    assert abs(values.mean() - 2.25) < 0.002
    assert_same_bits(rounded(backend.put(np.array(1, np.uint64)))[:, 1:], values)
    assert 0.3 < (rounded(2)[:, 1:] != values).mean() < 0.45
    for shift in (1, 2, 4, 31):  # neighbours share an output of the generator
        assert abs(np.corrcoef(values.ravel()[shift:], values.ravel()[:-shift])[0, 1]) < 0.005


def test_swizzled_scales_follow_the_formula(backend):
    for rows, columns in [(1, 1), (128, 4), (300, 90), (0, 5)]:
        scales = np.random.default_rng(0).integers(1, 256, (rows, columns), np.uint8)
        across, (i, j) = -(-columns // 4), np.indices(scales.shape)
        want = np.zeros(-(-rows // 128) * across * 512, np.uint8)
        want[(i // 128 * across + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4] = scales
        assert_same_bits(cq.swizzle_scales(backend.put(scales)), want)


@pytest.mark.parametrize("shape", [(3, 5, 16), (3, 5, 11)], ids=str)
@pytest.mark.parametrize("kept", ["abc", "c", "bc", "a", "ab", "b", "ac", ""])
def test_prune_broadcasts_its_mask(backend, shape, kept):
    x = normal(shape, BFLOAT16 if shape[-1] % 2 else FLOAT32)
    x[..., 3] = np.nan
    lengths = [length if axis in kept else 1 for axis, length in zip("abc", shape, strict=True)]
    mask = np.random.default_rng(1).integers(0, 3, lengths, np.uint8) * 64
    want = np.where(mask != 0, x, x.dtype.type(0))
    for given in (mask, mask != 0):
        assert_same_bits(cq.prune(backend.put(x), backend.put(given)), want)
