"""Plans attention: one launch, and a second to merge its splits where they are not a cluster."""

import math

import numpy as np

from cuquant.core.arrays import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    UINT8,
    ceil_div,
    next_power_of_two,
    round_up,
)
from cuquant.core.checks import FLOAT32_MAX
from cuquant.core.options import AttentionOptions
from cuquant.cuda.attention import operands, tiling
from cuquant.cuda.attention.operands import Cache
from cuquant.cuda.attention.tiling import PARTIAL_BYTES, Problem
from cuquant.cuda.elementwise.drivers import VECTOR
from cuquant.cuda.runtime.params import Buffer, Struct, divider, struct
from cuquant.cuda.runtime.plan import WARP, Plan, kernel

MERGE_THREADS = 128


def attention(plan: Plan, options: AttentionOptions, q: Buffer, *buffers: Buffer) -> None:
    keys, values = Cache(options.keys, *buffers[:3]), Cache(options.values, *buffers[3:6])
    positions, sinks, out = buffers[6:]
    if not out.size:
        return
    batches, tokens, heads, head_dim = q.shape
    plan.device.check_mma(q.dtype, "q")
    length, kv_heads = keys.codes.shape[1:3]
    window, rows = min(options.window or length, length), tokens * heads // kv_heads
    span = min(window + tokens - 1, length)
    problem = Problem(batches * kv_heads, rows, head_dim, span, keys, values)
    schedule = tiling.choose(plan.device, problem)
    tiles, row_tiles = schedule.tiling, ceil_div(rows, schedule.tiling.rows)

    # Without the causal mask, every query sees what the last key's would.
    first, step = (length - tokens, 1) if options.causal else (length - 1, 0)
    queries = struct(
        "Queries",
        q=operands.heads(q),
        positions=operands.positions(plan, positions, length, first, step),
        sinks=_sinks(plan, sinks),
        kv_heads=divider(kv_heads),
        heads_per_kv_head=divider(heads // kv_heads),
        row_tiles=divider(row_tiles),
        rows=np.int32(rows),
        window=np.int32(window),
    )
    vectors, scratch = out.size // VECTOR, None
    if schedule.splits > 1 and not schedule.is_cluster:
        scratch = plan.scratch((vectors, schedule.splits, PARTIAL_BYTES), UINT8)
    lanes = min(next_power_of_two(schedule.splits), WARP)
    splits = struct(
        "Splits",
        count=divider(schedule.splits),
        scratch=scratch,
        lane_bits=np.int32(lanes.bit_length() - 1),
    )

    has_softcap, shared_bytes = options.softcap is not None, tiles.shared_bytes(problem)
    config = struct(
        "AttentionConfig", q.dtype, keys.format, values.format, head_dim, has_softcap, *tiles
    )
    ctas_per_sm = tiles.ctas_per_sm(plan.device, problem)
    requested_bytes = shared_bytes + schedule.inbox_bytes(problem)
    if tiles.teams == 8:
        # The grid has one CTA for each SM. Under PDL they start while the previous kernel still
        # holds some SMs, and would pair up on the others if two had room there.
        requested_bytes = max(requested_bytes, round_up(plan.device.shared_bytes // 2 + 1, 128))
    plan.launch(
        kernel("attention/attention.cu", "attention", config, ctas_per_sm, shared_bytes),
        problem.kv_heads * row_tiles * schedule.splits,
        tiles.threads,
        *(queries, keys.arrays, values.arrays, _scoring(options, head_dim), splits),
        np.int32(schedule.prefetched_tiles),
        out,
        shared_bytes=requested_bytes,
        cluster=schedule.splits if schedule.is_cluster else 1,
    )
    if scratch:
        merge = kernel("attention/merge.cu", "merge_splits", q.dtype)
        ctas = ceil_div(vectors * lanes, MERGE_THREADS)
        plan.launch(merge, ctas, MERGE_THREADS, splits, out, vectors)


def _sinks(plan: Plan, sinks: Buffer | None) -> Struct:
    sinks = sinks and plan.on_device(sinks)
    types = FLOAT32, FLOAT16, BFLOAT16
    return Struct(
        "Sinks", tuple(sinks if sinks and sinks.dtype == each else None for each in types)
    )


def _scoring(options: AttentionOptions, head_dim: int) -> Struct:
    scale, softcap, log2_e = options.score_scale(head_dim), options.softcap, math.log2(math.e)
    inner, outer = (scale * log2_e, 0) if softcap is None else (scale / softcap, softcap * log2_e)
    inner, outer = np.clip([inner, outer], -FLOAT32_MAX, FLOAT32_MAX).tolist()
    return struct("Scoring", inner=inner, outer=outer)
