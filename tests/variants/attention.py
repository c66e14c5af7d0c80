import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT32
from tests.support.attention import sketched_cache

# The architecture, the cache, the dtype, the head size, and the tokens, of 4 rows each.
ATTENTION = [
    (90, "plain", BFLOAT16, 128, 1),
    (90, "int8", BFLOAT16, 128, 1),
    (90, "int4-zeros", BFLOAT16, 128, 1),
    (90, "plain", BFLOAT16, 128, 4096),
    (90, "fp8", FLOAT16, 64, 4096),
    (75, "int8", FLOAT16, 128, 1),
    (75, "plain", FLOAT16, 256, 4096),
    (80, "fp8", BFLOAT16, 128, 4),
    (80, "plain", FLOAT16, 128, 4096),
    (89, "int4", FLOAT16, 96, 8),
    (89, "plain", BFLOAT16, 256, 4096),
    (100, "int8", FLOAT16, 256, 4),
    (100, "int4-zeros", BFLOAT16, 128, 4096),
    (120, "plain", BFLOAT16, 64, 1),
    (120, "int8", BFLOAT16, 128, 16),
]
# In place of the tokens, the pairs that are rotated.
APPEND = [
    (90, "int8", BFLOAT16, 128, 64),
    (80, "fp8", FLOAT16, 96, 12),
    (120, "int4-zeros", BFLOAT16, 256, 32),
]
CASES = [
    {"architecture": architecture, "appends": table is APPEND, "call": others}
    for table in (ATTENTION, APPEND)
    for architecture, *others in table
]


def call(array, case):
    name, dtype, head_dim, count = case["call"]
    keys, values = (sketched_cache(array, name, (1, 2**15, 2, head_dim), dtype) for _ in "kv")
    if case["appends"]:
        x, table = array((1, 1, 2, head_dim), dtype), array((2**15, count), FLOAT32)
        steps = {"cos": table, "sin": table, "k_norm": array((head_dim,), dtype), "hadamard": True}
        cq.append_kv(x, x, x, keys, values, array((1, 1), INT32), **steps)
    else:
        softcap = 50.0 if head_dim == 256 else None  # as in Gemma 2
        cq.attention(array((1, count, 8, head_dim), dtype), keys, values, softcap=softcap)
