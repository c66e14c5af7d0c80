"""The backward rule of each op, written over other ops, for every framework with gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

from cuquant.arrays import FLOAT32, Array, Spec
from cuquant.formulas import Activation
from cuquant.interop import call
from cuquant.interop.kind import Framework
from cuquant.op import OPS, Op
from cuquant.ops import activation_gradients
from cuquant.ops.expert_gradients import DOT_BY_EXPERT, SUM_BY_EXPERT
from cuquant.ops.hadamard import HADAMARD, HadamardOptions
from cuquant.ops.matmul import MATMUL, Product
from cuquant.ops.moe import MOE, MOE_MATMUL, Gate
from cuquant.ops.prune import PRUNE
from cuquant.ops.quantization import FAKE_QUANTIZE
from cuquant.ops.softmax import SOFTMAX, SOFTMAX_BACKWARD

Gradients: TypeAlias = dict[str, Array]  # by operand name, in any float dtype
RESULT = "result"


class Request(NamedTuple):
    framework: Framework
    wanted: dict[str, Spec]  # the operands that need a gradient


class Rule(NamedTuple):
    # (request, the forward's options, the result's gradient, *what it reads)
    backward: Callable[..., Gradients]
    reads: tuple[str, ...] | None = None  # operands by name, or RESULT. None is every operand


def _one(op: Op, options: Any, *operands: Array) -> Array:
    return call(op, options, operands)[0]


def _activation(
    backward: Op, request: Request, options: Activation, grad: Array, x: Array, row_scale: Array
) -> Gradients:
    options = options._replace(return_scale_grad="row_scale" in request.wanted)
    dx, _, scale_grad = call(backward, options, (x, grad, row_scale))
    return {"x": dx, "row_scale": scale_grad}


def _softmax(request: Request, options: Any, grad: Array, y: Array) -> Gradients:
    return {"x": _one(SOFTMAX_BACKWARD, options, grad, y)}


def _hadamard(
    request: Request, options: HadamardOptions, grad: Array, signs: Array, scale: Array
) -> Gradients:
    transposed = options._replace(transpose=not options.transpose)
    return {"x": _one(HADAMARD, transposed, grad, signs, scale)}


def _prune(request: Request, options: None, grad: Array, mask: Array) -> Gradients:
    return {"x": _one(PRUNE, None, grad, mask)}


def _straight_through(request: Request, options: Any, grad: Array) -> Gradients:
    return {"x": grad}


def _matmul(request: Request, options: Product, grad: Array, *weight: Array) -> Gradients:
    framework, wanted = request
    found = {}
    if x := wanted.get("x"):
        narrow = framework.astype(grad, x.dtype)
        found["x"] = _one(MATMUL, Product(not options.transpose, None), narrow, *weight, None)
    if "bias" in wanted:
        found["bias"] = framework.sum(grad.reshape(prod(grad.shape[:-1]), grad.shape[-1]), 0)
    return found


def _moe_matmul(
    request: Request, options: Product, grad: Array, indices: Array, *weight: Array
) -> Gradients:
    framework, wanted = request
    found = {}
    if x := wanted.get("x"):
        is_shared = len(x.shape) == 2  # by a token's slots, whose sum is then rounded once
        backward = Product(not options.transpose, FLOAT32 if is_shared else None)
        slots = _one(MOE_MATMUL, backward, framework.astype(grad, x.dtype), indices, *weight, None)
        found["x"] = framework.sum(slots, 1) if is_shared else slots
    if bias := wanted.get("bias"):
        found["bias"] = _one(SUM_BY_EXPERT, bias.shape[0], grad, indices, None)
    return found


def _moe(
    request: Request,
    gate: Gate,
    grad: Array,
    x: Array,
    indices: Array,
    routing_weights: Array,
    gate_up: Array,
    gate_up_scales: Array,
    down: Array,
    down_scales: Array,
    gate_up_bias: Array | None,
    down_bias: Array | None,
) -> Gradients:
    """Computes the gate_up product again, so that the forward pass keeps nothing but its inputs.

    A routing weight scales a row after the down product, or equally before it. As the activation's
    `row_scale`, it gets its gradient with no second down product, but for the bias's share.
    """
    framework, wanted = request
    found = {}
    if bias := wanted.get("down_bias"):
        found["down_bias"] = _one(SUM_BY_EXPERT, bias.shape[0], grad, indices, routing_weights)
    if wanted.keys() == found.keys():
        return found

    forward, backward = Product(False, None), Product(True, FLOAT32)
    gate_up_grad, found["routing_weights"] = activation_gradients.clamped_swiglu_backward(
        _one(MOE_MATMUL, backward, grad, indices, down, down_scales, None),
        _one(MOE_MATMUL, forward, x, indices, gate_up, gate_up_scales, gate_up_bias),
        row_scale=routing_weights,
        return_scale_grad=True,
        **gate._asdict(),
    )
    if "routing_weights" in wanted and down_bias is not None:
        bias_share = _one(DOT_BY_EXPERT, None, grad, indices, down_bias)
        found["routing_weights"] = found["routing_weights"] + bias_share
    if bias := wanted.get("gate_up_bias"):
        found["gate_up_bias"] = _one(SUM_BY_EXPERT, bias.shape[0], gate_up_grad, indices, None)
    if "x" in wanted:
        slots = _one(MOE_MATMUL, backward, gate_up_grad, indices, gate_up, gate_up_scales, None)
        found["x"] = framework.sum(slots, 1)
    return found


RULES = {
    **{
        OPS[name.removesuffix("_backward")]: Rule(partial(_activation, OPS[name]))
        for name in activation_gradients.__all__
    },
    SOFTMAX: Rule(_softmax, (RESULT,)),
    HADAMARD: Rule(_hadamard, ("signs", "scale")),
    PRUNE: Rule(_prune, ("mask",)),
    FAKE_QUANTIZE: Rule(_straight_through, ()),
    MATMUL: Rule(_matmul, ("weight", "scales")),
    MOE_MATMUL: Rule(_moe_matmul, ("indices", "weight", "scales")),
    MOE: Rule(_moe),
}


def kept(op: Op, operands: Sequence[Array], results: Sequence[Array]) -> list[Array]:
    """What a forward call must keep for `pull_back`."""
    reads = RULES[op].reads if op in RULES else ()
    if reads is None:
        return list(operands)
    named = {operand.name: value for operand, value in zip(op.operands, operands, strict=True)}
    return [results[0] if name == RESULT else named[name] for name in reads]


def pull_back(
    framework: Framework,
    op: Op,
    options: Any,
    grad: Array,
    saved: Sequence[Array],
    needed: Sequence[Spec | None],
) -> list[Array | None]:
    """The gradient of each operand that has its spec in `needed`, and None for the others."""
    if op not in RULES:
        raise missing(op)
    names = [operand.name for operand in op.operands]
    wanted = {name: spec for name, spec in zip(names, needed, strict=True) if spec}
    found = RULES[op].backward(Request(framework, wanted), options, grad, *saved)
    if dropped := wanted.keys() - found.keys():
        raise missing(op, min(dropped))
    return [
        framework.astype(found[name], wanted[name].dtype) if name in wanted else None
        for name in names
    ]


_STOP_IT = "use .detach() in torch or jax.lax.stop_gradient"


def missing(op: Op, operand: str = "its arguments") -> ValueError:
    if op.name.endswith("_backward"):
        return ValueError(f"{op.name} has no gradient, so there are no second derivatives")
    return ValueError(f"{op.name} has no gradient for {operand}; to do without, {_STOP_IT}")


def dropped_by_codes(op: Op) -> ValueError:
    return ValueError(
        f"{op.name}: quantized codes carry no gradient, and an argument needs one; "
        f"fake_quantize passes it straight through, and to do without, {_STOP_IT}"
    )
