"""append_kv."""

from cuquant.core import checks
from cuquant.core.arrays import Array, Spec
from cuquant.core.op import Op, Operand
from cuquant.core.options import AppendOptions
from cuquant.cuda.attention import append as gpu
from cuquant.interop import call_one
from cuquant.ops.attention import cache
from cuquant.ops.rope import check_tables
from cuquant.quantized.array import QuantizedArray
from cuquant.reference import attention as host


def _results(options: AppendOptions, q: Spec, k: Spec, v: Spec, *specs: Spec) -> tuple[Spec]:
    positions, cos, sin, q_norm, k_norm = specs[6:]
    cache.check_query(q)
    _, _, kv_heads, head_dim = cache.cache_shape(q, (options.keys, options.values), specs)
    cache.check_positions_shape(positions, q)
    shape = (*q.shape[:2], kv_heads, head_dim)
    for name, x in (("k", k), ("v", v)):
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must be {q.dtype} as q is, not {x.dtype}")
        if x.shape != shape:
            raise ValueError(f"{name} must be [B, T, G, D] = {list(shape)}, not {list(x.shape)}")
    for name, scheme, scales in (
        ("keys", options.keys, specs[1]),
        ("values", options.values, specs[4]),
    ):
        if scheme is not None and scheme.format == "int4" and scales.dtype != q.dtype:
            raise TypeError(
                f"int4 scales have the dtype of what is quantized, {q.dtype}, and those of {name} "
                f"are {scales.dtype}; make the cache from zeros of {q.dtype}"
            )
    if (cos is None) != (sin is None):
        raise ValueError("cos and sin must be given together")
    if cos is not None:
        check_tables(cos, sin, head_dim)
    for name, weight in (("q_norm", q_norm), ("k_norm", k_norm)):
        if weight is not None and weight.shape != (head_dim,):
            raise ValueError(f"{name} must be [D] = [{head_dim}], not {list(weight.shape)}")
    return (q,)


APPEND_KV = Op(
    "append_kv",
    (
        cache.Q,
        cache.Q._replace(name="k"),
        cache.Q._replace(name="v"),
        *cache.cache_operands("keys", mutated=True),
        *cache.cache_operands("values", mutated=True),
        cache.POSITIONS,
        *[Operand(name, optional=True) for name in ("cos", "sin", "q_norm", "k_norm")],
    ),
    _results,
    host.append_kv,
    gpu.append_kv,
    changes_operands=True,
)


def append_kv(
    q: Array,
    k: Array,
    v: Array,
    keys: Array | QuantizedArray,
    values: Array | QuantizedArray,
    positions: Array,
    *,
    cos: Array | None = None,
    sin: Array | None = None,
    interleave: bool = False,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    eps: float = 1e-6,
    hadamard: bool = False,
) -> Array:
    """Store new keys and values in a cache, and give the queries that go with them.

    Each head of q and k goes through `rms_norm`, `rope` and `hadamard`, as far as these are asked
    for. Then k and v are quantized into ``[b, positions[b, t]]`` of the caches. It is one launch,
    with the bits of the separate calls. There is no gradient.

    Parameters
    ----------
    q : [B, T, H, D] of bfloat16 or float16
        D is a multiple of 32 up to 256.
    k, v : [B, T, G, D] of q's dtype
    keys, values : [B, L, G, D], as for `attention`
        Changed in place, so they cannot be JAX's arrays. ``quantize(zeros, ...)`` makes one.
    positions : [B, T] of int32 or int64
        Distinct within a sequence. A negative one is padding, and stores nothing. One of L or more
        is an IndexError on the host. On a GPU it stores nothing and its q is NaN.
    cos, sin : [P, R/2], optional
        The tables of `rope`.
    interleave : bool
        As for `rope`.
    q_norm, k_norm : [D], optional
        The weights of `rms_norm`.
    eps : float
        As for `rms_norm`.
    hadamard : bool
        Rotate q and k alike, in blocks of the largest power of two that divides D. Scores stay the
        same, and outliers of k spread out, so that they quantize better.

    Returns
    -------
    array of the shape and dtype of `q`

    Examples
    --------
    >>> import numpy as np
    >>> keys, values = np.zeros((2, 1, 3, 1, 32), np.float16)
    >>> q = k = v = np.ones((1, 1, 1, 32), np.float16)
    >>> q = append_kv(q, k, v, keys, values, [[1]])
    >>> keys[0, :, 0, 0].tolist()
    [0.0, 1.0, 0.0]
    """
    key_scheme, key_parts = cache.split_cache("append_kv", "keys", keys)
    value_scheme, value_parts = cache.split_cache("append_kv", "values", values)
    for name, each in (("keys", keys), ("values", values)):
        if isinstance(each, QuantizedArray):
            each.check_writable("append_kv", name)
    eps = checks.non_negative("append_kv", "eps", eps)
    options = AppendOptions(
        key_scheme,
        value_scheme,
        checks.flag("append_kv", "interleave", interleave),
        eps,
        checks.flag("append_kv", "hadamard", hadamard),
    )
    operands = (q, k, v, *key_parts, *value_parts, positions, cos, sin, q_norm, k_norm)
    return call_one(APPEND_KV, options, operands, None)
