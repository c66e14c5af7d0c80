"""route."""

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, INT32, Array, Spec
from cuquant.core.op import Op, Operand
from cuquant.core.options import RouteOptions
from cuquant.cuda import route as gpu
from cuquant.interop import call
from cuquant.reference import route as host

MOST_EXPERTS = 2**16
SCORES = ("softmax", "sigmoid")


def _results(options: RouteOptions, logits: Spec, bias: Spec | None) -> tuple[Spec, Spec]:
    if not logits.shape:
        raise ValueError("logits must be [..., E], with one for each expert, not a single number")
    experts = logits.shape[-1]
    if experts > MOST_EXPERTS:
        raise ValueError(f"there may be at most {MOST_EXPERTS} experts, and logits has {experts}")
    if not 1 <= options.topk <= experts:
        raise ValueError(
            f"topk must be from 1 to the number of experts, {experts}, not {options.topk}"
        )
    if bias is not None and bias.shape != (experts,):
        raise ValueError(f"bias must be [{experts}], one for each expert, not {list(bias.shape)}")
    shape = (*logits.shape[:-1], options.topk)
    return Spec(shape, INT32), Spec(shape, FLOAT32)


ROUTE = Op(
    "route",
    (Operand("logits", alignment=1), Operand("bias", optional=True, alignment=1)),
    _results,
    host.route,
    gpu.route,
)


def route(
    logits: Array,
    topk: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
) -> tuple[Array, Array]:
    """Each token's `topk` experts, best first, and their weights, as `moe` takes them.

    Ties go to the lower index. A token with a score that is NaN gets the experts 0 to ``topk - 1``,
    with NaN weights. There is no gradient.

    Parameters
    ----------
    logits : array of float32, float16 or bfloat16, [..., E]
        E may be up to 65536.
    topk : int
    score : "softmax" or "sigmoid"
        What turns logits into scores.
    normalize : bool
        Divide the chosen scores by their sum.
    bias : array of float32, float16 or bfloat16, [E], optional
        Added to the scores for choosing only, as in DeepSeek-V3. The weights are without it.

    Returns
    -------
    indices : int32 array, [..., topk]
    routing_weights : float32 array, [..., topk]

    Examples
    --------
    >>> [result.tolist() for result in route([[0.0, 3.0, 1.0, 3.0]], 2)]
    [[[1, 3]], [[0.5, 0.5]]]
    """
    score = checks.choice("route", "score", score, SCORES)
    options = RouteOptions(
        checks.integer("route", "topk", topk), score, checks.flag("route", "normalize", normalize)
    )
    indices, routing_weights = call(ROUTE, options, (logits, bias))
    return indices, routing_weights
