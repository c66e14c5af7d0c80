"""attention on every back end. tests/differential draws the shapes between these."""

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32
from cuquant.interop import to_host as host
from tests.support.attention import (
    CACHES,
    TOLERANCES,
    as_cache,
    assert_attention,
    exact_attention,
    poison_unused,
    sketched_cache,
)
from tests.support.helpers import assert_same_bits, case_id, normal
from tests.support.sketch import DEVICES, Planner


def operands(shape, length, kv_heads, cache="plain", dtype=BFLOAT16):
    """Scores are large, so that each result leans on a few keys and a wrong one shows."""
    cache_shape = shape[0], length, kv_heads, shape[3]
    sizes = np.exp2(normal((*cache_shape[:3], shape[3] // 32), FLOAT32, 3) / 3).repeat(32, -1)
    keys, values = ((normal(cache_shape, FLOAT32, seed) * sizes).astype(dtype) for seed in (1, 2))
    key_format, _, value_format = cache.partition("/")
    q = normal(shape, dtype, scale=3)
    return q, as_cache(keys, key_format), as_cache(values, value_format or key_format)


def check(backend, q, keys, values, positions=None, **options):
    if positions is not None:
        positions = np.asarray(positions, INT32)
        for cache in (keys, values):
            poison_unused(cache, positions, options.get("window"))
    placed = {**options, "sinks": backend.put(options.get("sinks"))}
    got = cq.attention(*map(backend.put, (q, keys, values, positions)), **placed)
    assert_attention(got, q, keys, values, positions, **options)
    return host(got)


@pytest.mark.parametrize(
    ("cache", "dtype", "head_dim"),
    [
        ("plain", BFLOAT16, 128),
        ("int8", BFLOAT16, 128),
        ("fp8", FLOAT16, 64),
        ("int4", FLOAT16, 96),
        ("int4-zeros", BFLOAT16, 128),
        ("int8/int4-zeros", FLOAT16, 256),
    ],
    ids=case_id,
)
def test_decoding_a_ragged_batch(backend, cache, dtype, head_dim):
    check(backend, *operands((3, 1, 8, head_dim), 300, 2, cache, dtype), [[299], [-1], [40]])


@pytest.mark.parametrize(
    ("tokens", "cache", "dtype", "head_dim"),
    [
        (3, "int8", BFLOAT16, 64),  # 12 rows: two octets in each warp
        (7, "int4-zeros", FLOAT16, 64),  # 28 rows: warps share their tiles of keys
        (16, "fp8", BFLOAT16, 32),
        (45, "plain", BFLOAT16, 64),  # two CTAs of rows, the second of them ragged
        (45, "int4-zeros", BFLOAT16, 32),
        (20, "plain", FLOAT16, 160),
    ],
    ids=case_id,
)
def test_several_queries_with_a_window_and_sinks(backend, tokens, cache, dtype, head_dim):
    positions = np.stack([np.arange(tokens) + 150, np.arange(tokens) - 2])
    sinks = normal(4, FLOAT32, scale=4)
    arrays = operands((2, tokens, 4, head_dim), 200, 1, cache, dtype)
    check(backend, *arrays, positions, window=140, sinks=sinks)


@pytest.mark.parametrize("length", [1, 700, 2500])  # one CTA, a cluster, and a second launch
def test_keys_split_over_ctas(any_kernels, length):
    arrays = operands((1, 1, 3, 32), length, 1, "plain", FLOAT16)
    sinks = normal(3, FLOAT16, scale=5)
    first = check(any_kernels, *arrays, sinks=sinks)
    assert_same_bits(check(any_kernels, *arrays, sinks=sinks), first)


@pytest.mark.parametrize("scale", [None, 0.0, -0.3, 1e4])
def test_defaults_and_scales(backend, scale):
    arrays = operands((1, 2, 2, 32), 70, 1, "plain", FLOAT16)
    check(backend, *arrays, scale=scale)
    check(backend, *arrays, scale=scale, causal=False)


@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e7])
def test_soft_caps_stay_accurate_at_any_size(backend, softcap):
    check(backend, *operands((1, 2, 2, 32), 70, 1, "plain", FLOAT16), softcap=softcap)


@pytest.mark.parametrize("size", [2e-4, 8000])
def test_float16_values_of_any_size(backend, size):
    """A probability times such a scale is far outside float16's normal range."""
    q, keys, _ = operands((1, 1, 4, 64), 300, 1, "fp8", FLOAT16)
    values = (np.abs(normal(keys.shape, FLOAT32)) * size).astype(FLOAT16)
    check(backend, (q / 8).astype(FLOAT16), keys, as_cache(values, "fp8"))


def test_scores_that_keep_rising_move_the_reference(backend):
    q, keys, values = operands((1, 1, 1, 32), 600, 1, "plain", FLOAT16)
    keys[0, :, 0] = np.linspace(-3, 3, 600)[:, None] * q[0, 0, 0]
    check(backend, q, keys, values)


def test_one_key_gives_its_value_exactly(backend):
    q, keys, values = operands((1, 1, 1, 32), 5, 1, "plain", FLOAT16)
    assert_same_bits(check(backend, q, keys, values, [[3]], window=1), values[:, 3:4])


def test_the_q_of_padding_changes_nothing(backend):
    q, keys, values = operands((1, 2, 2, 32), 90, 1, "plain", FLOAT16)
    clean = check(backend, q, keys, values, [[-7, 80]])
    q[0, 0] = [[np.nan], [60000]]
    assert_same_bits(check(backend, q, keys, values, [[-7, 80]]), clean)


def test_a_position_past_the_cache_gives_nan_on_a_gpu(kernels):
    q, keys, values = operands((1, 3, 2, 32), 20, 1, "plain", FLOAT16)
    got = host(cq.attention(*map(kernels.put, (q, keys, values)), [[20, 7, 2**32 + 1]]))
    assert np.isnan(got[0, ::2]).all()
    assert_attention(got[:, 1:2], q[:, 1:2], keys, values, [[7]])


@pytest.mark.parametrize("shape", [(0, 1, 2, 32), (1, 0, 2, 32), (1, 2, 0, 32), (1, 2, 2, 32)])
def test_nothing_to_attend_with_or_to(backend, shape):
    q, cache = normal(shape, FLOAT16), np.zeros((shape[0], 0, 1, 32), FLOAT16)
    got = cq.attention(*map(backend.put, (q, cache, cache)), causal=False)
    assert_same_bits(got, np.zeros_like(q))


def test_views_are_read_in_place(kernels):
    qkv, both = normal((2, 1, 8, 128), scale=3), normal((2, 2, 2, 400, 128), seed=1)
    q, (keys, values) = qkv[:, :, :4], both.swapaxes(2, 3)[:, :, 399:99:-1]
    placed = list(map(kernels.put, (q, keys, values)))
    assert_attention(cq.attention(*placed), q, keys, values)
    assert cq.attention(*placed, out=placed[0]) is placed[0]
    assert_attention(placed[0], q, keys, values)


@pytest.mark.parametrize("architecture", DEVICES)
def test_every_head_size_and_format_fits_and_no_cache_is_expanded(architecture):
    array, dtype = Planner(DEVICES[architecture]), FLOAT16 if architecture == 75 else BFLOAT16
    for head_dim in range(32, 257, 32):
        for name in CACHES:
            cache = sketched_cache(array, name, (1, 2**20, 2, head_dim), dtype)
            for tokens in (1, 4, 8, 16, 100):
                cq.attention(array((1, tokens, 8, head_dim), dtype), cache, cache)
    assert array.scratch_bytes <= 2**24


def test_the_bound_sees_a_key_too_many():
    q, keys, values = operands((1, 1, 8, 64), 12, 1)
    with pytest.raises(AssertionError, match="heads are wrong"):
        assert_attention(cq.attention(q, keys, values, [[11]]), q, keys, values, [[10]])


def test_the_reference_joins_its_slabs(quick_backend):
    """More rows and more keys than one slab holds. Errors are relative to the result itself."""
    q, keys, values = operands((1, 70, 4, 32), 2300, 1, "int8", FLOAT16)
    want, _ = exact_attention(q, keys, values, window=2100)
    got = host(cq.attention(*map(quick_backend.put, (q, keys, values)), window=2100))
    errors = np.linalg.norm(got.astype(FLOAT64) - want, axis=-1)
    assert (errors <= TOLERANCES[FLOAT16] * np.linalg.norm(want, axis=-1)).all()
