"""What all activations share: their checks, their result shapes and their four ops each."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from cuquant.core import checks
from cuquant.core.arrays import FLOAT32, Array, Spec
from cuquant.core.formulas import Activation, Clamp, checked_clamp
from cuquant.core.op import Gradients, Op, Operand, Request, Rule
from cuquant.cuda.elementwise import activations as gpu
from cuquant.interop import call, call_one
from cuquant.ops.fusion import AnyQuantizer, Quantizing
from cuquant.reference import activations as host

_X, _GRAD = Operand("x", reusable=True), Operand("grad", reusable=True)
_ROW_SCALE = Operand("row_scale", optional=True, alignment=1)


def _forward_results(options: Activation, x: Spec, row_scale: Spec | None) -> tuple[Spec]:
    if options.interleave is not None:
        if not x.shape or x.shape[-1] % 2:
            raise ValueError(
                f"a gate halves the last axis, which must have an even length; x is {list(x.shape)}"
            )
        if options.interleave and x.shape[-1] // 2 % options.interleave:
            raise ValueError(
                f"interleave must divide the result's width, {x.shape[-1] // 2}, "
                f"and {options.interleave} does not"
            )
    if row_scale is not None and row_scale.shape != x.shape[:-1]:
        raise ValueError(
            f"row_scale must be {list(x.shape[:-1])}, one for each row of x, "
            f"not {list(row_scale.shape)}"
        )
    return (Spec(options.result_shape(x.shape), x.dtype),)


def _backward_results(
    options: Activation, x: Spec, grad: Spec, row_scale: Spec | None
) -> tuple[Spec | None, ...]:
    (y,) = _forward_results(options, x, row_scale)
    if grad.shape != y.shape:
        raise ValueError(
            f"grad must be {list(y.shape)}, the shape of the forward result for x {list(x.shape)}, "
            f"not {list(grad.shape)}"
        )
    if options.return_scale_grad and row_scale is None:
        raise ValueError("return_scale_grad=True needs a row_scale")
    scale_grad = Spec(x.shape[:-1], FLOAT32) if options.return_scale_grad else None
    return x, x if options.return_dense else None, scale_grad


def _gradient(
    backward: Op, request: Request, options: Activation, grad: Array, x: Array, row_scale: Array
) -> Gradients:
    options = options._replace(return_scale_grad="row_scale" in request.wanted)
    dx, _, scale_grad = call(backward, options, (x, grad, row_scale))
    return {"x": dx, "row_scale": scale_grad}


class Forward:
    """One activation's ops, with and without a quantizer."""

    def __init__(self, name: str, backward: Op) -> None:
        rule = Rule(partial(_gradient, backward))
        self.op = Op(
            name, (_X, _ROW_SCALE), _forward_results, host.forward, gpu.forward, gradient=rule
        )
        self.quantizing = Quantizing(self.op, Activation.result_shape)

    def __call__(
        self,
        options: Activation,
        x: Array,
        row_scale: Array | None,
        quantize: AnyQuantizer | None,
        out: Array | None,
    ) -> Array:
        if quantize is None:
            return call_one(self.op, options, (x, row_scale), out)
        return self.quantizing(options, (x, row_scale), quantize, out)[0]


class Backward:
    """One gradient's ops. x is the first operand, because dx takes its shape and dtype."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.op = Op(name, (_X, _GRAD, _ROW_SCALE), _backward_results, host.backward, gpu.backward)
        self.quantizing = Quantizing(self.op)

    def __call__(
        self,
        options: Activation,
        grad: Array,
        x: Array,
        row_scale: Array | None,
        quantize: AnyQuantizer | None,
        out: Array | None,
        return_dense: bool,
        return_scale_grad: bool,
    ) -> Any:
        wants_dense = checks.flag(self.name, "return_dense", return_dense)
        wants_scale_grad = checks.flag(self.name, "return_scale_grad", return_scale_grad)
        if wants_dense or wants_scale_grad:
            options = Activation(
                *options[:3], wants_dense and quantize is not None, wants_scale_grad
            )
        operands = (x, grad, row_scale)
        if quantize is None:
            dx, _, scale_grad = call(self.op, options, operands, () if out is None else (out,))
            dense = dx
        else:
            dx, dense, scale_grad = self.quantizing(options, operands, quantize, out)
        if wants_dense:
            return (dx, dense, scale_grad) if wants_scale_grad else (dx, dense)
        return (dx, scale_grad) if wants_scale_grad else dx


def gelu_form(name: str, approximate: bool) -> str:
    return "gelu" if checks.flag(name, "approximate", approximate) else "erf_gelu"


def gated(name: str, function: str, interleave: int, clamp: Clamp | None = None) -> Activation:
    interleave = checks.integer(name, "interleave", interleave)
    if interleave < 0:
        raise ValueError(f"{name}: interleave must be 0 or more, not {interleave}")
    return Activation(function, interleave, clamp)


# Each gated activation's function, and its own keywords with their defaults.
GATES: dict[str, tuple[str, dict[str, Any]]] = {
    "glu": ("sigmoid", {}),
    "geglu": ("gelu", {"approximate": True}),
    "qgeglu": ("qgelu", {}),
    "reglu": ("relu", {}),
    "sreglu": ("srelu", {}),
    "swiglu": ("silu", {}),
    "clamped_swiglu": ("silu", {"limit": 7.0, "alpha": 1.702, "linear_offset": 1.0}),
}


def gated_by_name(
    caller: str, activation: str, interleave: int, keywords: Mapping[str, Any] | None
) -> Activation:
    """The options that the public function `activation` makes of the same arguments."""
    function, settings = GATES[checks.choice(caller, "activation", activation, GATES)]
    if keywords is not None:
        if not isinstance(keywords, Mapping):
            raise TypeError(f"{caller}: activation_options must be a mapping, not {keywords!r}")
        for keyword in keywords:
            if keyword not in settings:
                raise TypeError(
                    f"{caller}: {activation} takes {checks.either(settings or ['nothing'])} in "
                    f"activation_options, not {keyword!r}"
                )
        settings = {**settings, **keywords}
    if activation == "geglu":
        function = gelu_form(caller, **settings)
    clamp = checked_clamp(caller, **settings) if activation == "clamped_swiglu" else None
    return gated(caller, function, interleave, clamp)
