"""attention and append_kv: heads, lengths, windows, padding and formats, among NaNs."""

import numpy as np

import cuquant as cq
from cuquant.core.arrays import FLOAT32, INT32, INT64, ceil_div
from tests.support.attention import (
    CACHES,
    appended,
    as_cache,
    assert_attention,
    parts_of,
    poison_unused,
    separate_calls,
)
from tests.support.helpers import DTYPES, assert_same_bits

HEAD_DIMS = {32: 3, 64: 4, 96: 2, 128: 4, 160: 1, 192: 1, 224: 1, 256: 2}
MOST_ROWS = (8, 16, 32, 64, 300)  # for each KV head: every one takes another kernel


def _draw_formats(case):
    keys = case.in_turn(CACHES)
    return keys, keys if case.family.chance(0.7) else case.family.choice(list(CACHES))


def _draw_positions(draws, batches, tokens, length):
    """A run of tokens that starts anywhere, or scattered ones, with padding on either side."""
    positions = np.full((batches, tokens), draws.among(-1, -1, -(2**31)), draws.among(INT32, INT64))
    for own in positions:
        count = min(draws.among(tokens, tokens, draws.randint(0, tokens)), length)
        start = draws.among(0, length - count, draws.randint(0, length - count))
        chosen = range(start, start + count)
        first = draws.among(0, tokens - count)
        own[first : first + count] = (
            draws.sample(range(length), count) if draws.chance(0.2) else chosen
        )
    return positions


def attention(case):
    family, draws = case.family, case.draws
    dtype, head_dim = case.mma_dtype(), family.weighted(HEAD_DIMS)
    formats, most_rows = _draw_formats(case), family.choice(MOST_ROWS)
    softcap = draws.among(1.0, 30.0) if family.chance(0.25) else None

    rows = draws.randint(most_rows // 2 + 1 if most_rows > 8 else 1, most_rows)
    sharing = draws.choice([count for count in (1, 2, 3, 4, 7, 8, 16, 71) if count <= rows])
    tokens = draws.among(rows // sharing, rows // sharing, ceil_div(rows, sharing))
    batches, kv_heads = draws.among(1, 1, 2, 3), draws.among(1, 1, 2, 3)
    longest = case.budget({2**11: 3, 2**13: 4, 2**15: 2, 2**19: 0.02}) // (
        rows * batches * kv_heads
    )
    length = max(draws.length(max(longest, 40)), 1)

    q = draws.normal((batches, tokens, sharing * kv_heads, head_dim), dtype, draws.among(0.3, 2, 4))
    shape = batches, length, kv_heads, head_dim
    keys = as_cache(draws.values(shape, dtype, spread=1), formats[0])
    values = as_cache(draws.values(shape, dtype, draws.among(1, 1, 0.02, 300), 2), formats[1])
    options = {"scale": draws.among(None, None, 0.05, -0.1), "softcap": softcap}
    positions = None
    if draws.chance(0.1):
        options["causal"] = False
    else:
        options["window"] = draws.among(None, None, draws.length(length) + 1, 2**40)
        if tokens > length or draws.chance(0.8):
            positions = _draw_positions(draws, batches, tokens, length)
            q[positions < 0] = np.nan
            for cache in (keys, values):
                poison_unused(cache, positions, options["window"])
    sinks = draws.normal(q.shape[2:3], draws.choice(DTYPES), 4) if draws.chance(0.4) else None

    placed = [case.put(x) for x in (q, keys, values)]
    small = [case.put(x) if draws.chance(0.8) else x for x in (positions, sinks)]
    out = case.out(q, placed[0])
    got = case.run(cq.attention, *placed, small[0], sinks=small[1], out=out, **options)
    assert_attention(got, q, keys, values, positions, sinks=sinks, **options)


def append_kv(case):
    family, draws = case.family, case.draws
    dtype, head_dim = case.mma_dtype(), family.weighted(HEAD_DIMS)
    formats = _draw_formats(case)
    options = {"interleave": family.chance(0.3), "hadamard": family.chance(0.5)}
    options["eps"] = draws.among(1e-6, 0.1)
    batches, tokens, length = draws.randint(1, 3), draws.length(9), draws.length(30) + 1
    kv_heads, sharing = draws.randint(1, 3), draws.among(1, 2, 7)

    q, k, v = (
        case.put(draws.values((batches, tokens, heads, head_dim), dtype, spread=4))
        for heads in (sharing * kv_heads, kv_heads, kv_heads)
    )
    positions = _draw_positions(draws, batches, tokens, length)
    cos = sin = None
    if family.chance(0.8):
        pairs = family.among(head_dim // 2, head_dim // 2, 8, family.randint(1, head_dim // 2))
        angles, table_dtype = draws.normal((length, pairs), FLOAT32, 3), family.choice(DTYPES)
        cos, sin = (case.put(each(angles).astype(table_dtype)) for each in (np.cos, np.sin))
    q_norm, k_norm = (
        case.put(draws.normal((head_dim,), family.choice(DTYPES))) if family.chance(0.5) else None
        for _ in "qk"
    )
    shape = batches, length, kv_heads, head_dim
    old = [as_cache(draws.normal(shape, dtype), name) for name in formats]
    caches = [case.put(cache) for cache in old]
    placed = case.put(positions) if draws.chance(0.8) else positions

    def append_and_give_caches():
        steps = {"cos": cos, "sin": sin, "q_norm": q_norm, "k_norm": k_norm}
        return cq.append_kv(q, k, v, *caches, placed, **steps, **options), *caches

    case.calls.append(f"{formats} of {shape}, {sharing} heads each, at {positions}, {options}")
    got, *after = case.run(append_and_give_caches)
    placed = case.put(positions)  # rope takes none from the host
    assert_same_bits(got, separate_calls(q, placed, q_norm, cos, sin, **options))
    new = separate_calls(k, placed, k_norm, cos, sin, **options), v
    for cache, before, x, name in zip(after, old, new, formats, strict=True):
        wanted = appended(before, x if name == "plain" else as_cache(x, name), positions)
        for part, want in zip(parts_of(cache), wanted, strict=True):
            assert_same_bits(part, want)
