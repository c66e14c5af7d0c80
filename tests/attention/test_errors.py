"""Bad arguments are refused by name, and leave the caches as they were."""

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import FLOAT16, FLOAT32


def ones(*shape, dtype=FLOAT16):
    return np.ones(shape, dtype)


def cache(*shape, format=None, dtype=FLOAT16, **options):
    zeros = np.zeros(shape or (2, 8, 2, 32), dtype)
    return cq.quantize(zeros, format, **options) if format else zeros


SHARED = [
    ({"q": ones(2, 4, 32)}, ValueError, r"q must be \[B, T, H, D\]"),
    ({"q": ones(2, 1, 4, 32, dtype=FLOAT32)}, TypeError, "q must be bfloat16 or float16"),
    ({"q": ones(2, 1, 4, 80)}, ValueError, "multiple of 32 up to 256, not 80"),
    ({"q": ones(2, 1, 4, 288)}, ValueError, "multiple of 32 up to 256, not 288"),
    ({"q": ones(2, 1, 3, 32)}, ValueError, "the 2 heads of keys must divide the 3 heads of q"),
    ({"keys": cache(1, 8, 2, 32)}, ValueError, r"keys must be \[B, L, G, D\] with q's B = 2"),
    ({"values": cache(2, 9, 2, 32)}, ValueError, "values must have the shape of keys"),
    ({"keys": cache(dtype=np.int8)}, TypeError, "keys must be float16 as q is, or a Quantized"),
    ({"keys": cache(format="mxfp4")}, ValueError, "int4 with block=32.*it is mxfp4"),
    ({"values": cache(format="int8")}, ValueError, "values must be .*block='tensor'"),
    ({"keys": cache(format="int8", block="row", axis=1)}, ValueError, "along axis 1"),
    ({"positions": [0, 1]}, ValueError, r"positions must be \[B, T\] = \[2, 1\]"),
    ({"positions": ones(2, 1)}, TypeError, "positions must be int64 or int32"),
    ({"positions": [[0], [8]]}, IndexError, "position 8 is past the 8 slots of the cache"),
]
ATTENTION = [
    ({"causal": False}, ValueError, "positions and window do not apply"),
    ({"causal": False, "positions": None, "window": 4}, ValueError, "do not apply"),
    ({"causal": 1}, TypeError, "causal must be True or False"),
    ({"q": ones(2, 9, 4, 32), "positions": None}, ValueError, "there are only L = 8"),
    ({"window": 0}, ValueError, "window must be positive"),
    ({"softcap": -1}, ValueError, "softcap must be positive"),
    ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ({"sinks": ones(2)}, ValueError, r"sinks must be \[H\] = \[4\]"),
    ({"out": ones(2, 1, 2, 32)}, ValueError, "out must hold"),
]
ONE_CACHE = cache(format="int8", block="row")
READ_ONLY = np.broadcast_to(cache(), (2, 8, 2, 32))
APPEND = [
    ({"k": ones(2, 1, 4, 32)}, ValueError, r"k must be \[B, T, G, D\] = \[2, 1, 2, 32\]"),
    ({"cos": ones(8, 16)}, ValueError, "cos and sin must be given together"),
    (
        {"cos": ones(8, 32), "sin": ones(8, 32)},
        ValueError,
        "64 values, and a head has only 32",
    ),
    ({"cos": ones(8, 16), "sin": ones(8, 8)}, ValueError, "sin must have cos's shape"),
    ({"cos": ones(3, 16), "sin": ones(3, 16)}, IndexError, "past the 3 rows of cos and sin"),
    ({"k_norm": ones(2, 32)}, ValueError, r"k_norm must be \[D\] = \[32\]"),
    ({"eps": -1.0}, ValueError, "eps must not be negative"),
    ({"keys": cache(format="int4", block=32, dtype=FLOAT32)}, TypeError, "zeros of float16"),
    ({"keys": ONE_CACHE, "values": ONE_CACHE}, ValueError, "values overlaps keys"),
    ({"keys": np.broadcast_to(cache(8, 2, 32), (2, 8, 2, 32))}, ValueError, "not be broadcast"),
    ({"values": READ_ONLY}, ValueError, "values is read-only"),
    ({"keys": cache().tolist()}, TypeError, "keys must be an array, not list"),
    (
        {"keys": cache(2, 8, 2, 64, format="int8", block="row")[..., :32]},
        ValueError,
        "keys is a view that shares a scale",
    ),
]


def usual():
    return {"q": ones(2, 1, 4, 32), "keys": cache(), "values": cache(), "positions": [[0], [3]]}


@pytest.mark.parametrize(("changes", "error", "message"), SHARED + ATTENTION)
def test_attention(changes, error, message):
    with pytest.raises(error, match=f"^attention: .*{message}"):
        cq.attention(**usual() | changes)


@pytest.mark.parametrize(("changes", "error", "message"), SHARED + APPEND)
def test_append_kv(changes, error, message):
    arguments = usual() | {"k": ones(2, 1, 2, 32), "v": ones(2, 1, 2, 32)}
    with pytest.raises(error, match=f"^append_kv: .*{message}"):
        cq.append_kv(**arguments | changes)
    assert not arguments["keys"].any() and not arguments["values"].any()


def test_one_array_as_both_caches_is_refused_on_a_gpu(kernels):
    x, both = kernels.put(ones(2, 1, 2, 32)), kernels.put(cache())
    with pytest.raises(ValueError, match="values overlaps keys"):
        cq.append_kv(x, x, x, both, both, [[0], [1]])
