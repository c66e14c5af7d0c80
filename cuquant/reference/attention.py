"""Attention in float64, a slab of queries and of keys at a time, and `append_kv`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuquant.core.arrays import FLOAT32, FLOAT64, INT64, Shape
from cuquant.core.formats import FORMATS, Scheme
from cuquant.core.options import (
    AppendOptions,
    AttentionOptions,
    Decoding,
    NormOptions,
    Recipe,
    RopeOptions,
)
from cuquant.reference.hadamard import hadamard
from cuquant.reference.norms import norm
from cuquant.reference.quantization import to_parts, to_values
from cuquant.reference.rope import rope
from cuquant.reference.slabs import SLAB_VALUES, LazyResults, slabs, whole

SLAB_KEYS = 1024


class _Cache(NamedTuple):
    scheme: Scheme | None
    data: np.ndarray
    scales: np.ndarray | None
    zero_points: np.ndarray | None

    def read(self, batch: int, keys: slice, head: int, head_dim: int) -> np.ndarray:
        data, scales, zero_points = (
            None if part is None else part[batch, keys, head] for part in self[1:]
        )
        if self.scheme is None:
            return np.asarray(data, FLOAT64)
        decoding = Decoding(self.scheme, (keys.stop - keys.start, head_dim), FLOAT32)
        return to_values(decoding, data, scales, None, None, zero_points).astype(FLOAT64)

    def store(self, batch: np.ndarray, position: np.ndarray, tokens: np.ndarray) -> None:
        if self.scheme is None:
            self.data[batch, position] = tokens
            return
        recipe = Recipe(self.scheme, FORMATS[self.scheme.format].scale_rules[0])
        parts = to_parts(recipe, tokens)
        for part, new in zip(self[1:], (parts.data, parts.scales, parts.zero_points), strict=True):
            if part is not None:
                part[batch, position] = new


def _check_positions(function: str, positions: np.ndarray, limit: int, what: str) -> None:
    if positions.size and positions.max() >= limit:
        raise IndexError(f"{function}: position {positions.max()} is past the {limit} {what}")


def _positions(options: AttentionOptions, shape: Shape, length: int) -> np.ndarray:
    """Without the causal mask, every query sees what the last key's would."""
    tokens = np.arange(length - shape[1], length) if options.causal else length - 1
    return np.broadcast_to(tokens, shape)


def _key_slabs(firsts: np.ndarray, lasts: np.ndarray) -> Iterator[slice]:
    """From the first key that a query sees to the last. No other is ever read."""
    end = int(lasts.max()) + 1
    for start in range(int(firsts.min()), end, SLAB_KEYS):
        yield slice(start, min(start + SLAB_KEYS, end))


def attention(options: AttentionOptions, q: np.ndarray, *arrays: np.ndarray) -> tuple[LazyResults]:
    keys, values = _Cache(options.keys, *arrays[:3]), _Cache(options.values, *arrays[3:6])
    positions, sinks = arrays[6:]
    batches, tokens, heads, head_dim = q.shape
    length, kv_heads = keys.data.shape[1:3]
    sharing = heads // kv_heads
    if positions is None:
        positions = _positions(options, (batches, tokens), length)
    _check_positions("attention", positions, length, "slots of the cache")
    window = min(options.window or length, length)

    def attend(
        batch: int, kv_head: int, rows: np.ndarray, lasts: np.ndarray, sink: np.ndarray
    ) -> np.ndarray:
        """`rows` is [queries, heads, D]. The softmax runs on from one slab of keys to the next."""
        firsts = np.maximum(lasts - window + 1, 0)
        top = np.maximum(np.broadcast_to(sink, (*rows.shape[:2], 1)), np.finfo(FLOAT64).min)
        total, result = np.exp(sink - top), np.zeros(rows.shape)
        for some in _key_slabs(firsts, lasts):
            scores = rows @ keys.read(batch, some, kv_head, head_dim).T
            scores *= options.score_scale(head_dim)
            if options.softcap is not None:
                scores = options.softcap * np.tanh(scores / options.softcap)
            index = np.arange(some.start, some.stop)
            is_seen = (firsts[:, None] <= index) & (index <= lasts[:, None])
            scores = np.where(is_seen[:, None], scores, -np.inf)
            old_top, top = top, np.maximum(top, scores.max(-1, keepdims=True))
            weights, kept = np.exp(scores - top), np.exp(old_top - top)
            total = total * kept + weights.sum(-1, keepdims=True)
            result = result * kept + weights @ values.read(batch, some, kv_head, head_dim)
        return result / total

    def write(out: np.ndarray) -> None:
        rows_at_once = SLAB_VALUES // SLAB_KEYS
        for batch, kv_head in np.ndindex(batches, kv_heads):
            own_heads = slice(kv_head * sharing, (kv_head + 1) * sharing)
            for box in slabs((slice(0, tokens), own_heads), size=rows_at_once):
                lasts = positions[batch, box[0]].astype(INT64)
                is_real, rows = lasts >= 0, q[batch][box].astype(FLOAT64)
                sink = np.array(-np.inf) if sinks is None else sinks[box[1], None].astype(FLOAT64)
                if is_real.any():
                    rows[is_real] = attend(batch, kv_head, rows[is_real], lasts[is_real], sink)
                rows[~is_real] = 0
                out[batch][box] = rows

    return (LazyResults(1, write),)


def append_kv(
    options: AppendOptions, q: np.ndarray, k: np.ndarray, v: np.ndarray, *arrays: np.ndarray
) -> tuple[LazyResults]:
    keys, values = _Cache(options.keys, *arrays[:3]), _Cache(options.values, *arrays[3:6])
    positions, cos, sin, q_norm, k_norm = arrays[6:]
    heads, head_dim = q.shape[2:]
    _check_positions("append_kv", positions, keys.data.shape[1], "slots of the cache")
    if cos is not None:
        _check_positions("append_kv", positions, len(cos), "rows of cos and sin")

    def transformed(x: np.ndarray, weight: np.ndarray | None, own: np.ndarray) -> np.ndarray:
        box, block = whole(x.shape), head_dim & -head_dim
        if weight is not None:
            x = norm(NormOptions(False, options.eps), x, weight, None)[0].read(box)
        if cos is not None:
            x = rope(RopeOptions(options.interleave), x, cos, sin, own)[0].read(box)
        if options.hadamard:
            x = hadamard(x, float(FLOAT32.type(block**-0.5)), -1, block, None, False).read(box)
        return x

    def write(out: np.ndarray) -> None:
        tokens_at_once = max(SLAB_VALUES // max(heads * head_dim, 1), 1)
        for box in slabs(whole(positions.shape), size=tokens_at_once) if positions.size else ():
            own = positions[box]
            out[box] = transformed(q[box], q_norm, own)
            is_real = own >= 0
            batch = np.nonzero(is_real)[0] + box[0].start
            keys.store(batch, own[is_real], transformed(k[box], k_norm, own)[is_real])
            values.store(batch, own[is_real], v[box][is_real])

    return (LazyResults(1, write),)
