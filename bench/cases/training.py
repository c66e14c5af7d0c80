"""The forward and backward pass of Llama 3 8B's MLP, with all six products in FP8."""

from collections.abc import Iterator
from typing import Any

import cuquant as cq
from bench.harness import Case, assert_close, eager, ends, normal
from cuquant.core.arrays import FLOAT32, Array

TOKENS, WIDTH, HIDDEN = 8192, 4096, 14336
FP8_ERROR = 0.15  # of a gradient, after three products whose operands keep two or three bits


class Fp8Layer:
    """The recipe of docs/quantized-inputs.md, without autograd."""

    def __init__(self) -> None:
        formats = "fp8_e4m3", "fp8_e4m3", "fp8_e5m2"
        self.scalings = [cq.DelayedScaling(format, history=16) for format in formats]

    def forward(self, x: Array, weight: Array) -> Array:
        of_x, of_weight, _ = self.scalings
        self.saved = cq.quantize(x, of_x, axis=0), cq.quantize(weight, of_weight, axis=0)
        return cq.quantize(x, of_x) @ cq.quantize(weight, of_weight).T

    def backward(self, grad: Array) -> tuple[Array, Array]:
        (x, weight), of_grad = self.saved, self.scalings[-1]
        gradients = cq.quantize(grad, of_grad) @ weight, cq.quantize(grad, of_grad, axis=0).T @ x
        for scaling in self.scalings:
            scaling.update()
        return gradients


def _step(
    x: Array, grad: Array, gate_up: Array, down: Array, first: Fp8Layer, second: Fp8Layer
) -> tuple[Array, ...]:
    both = first.forward(x, gate_up)
    y = second.forward(cq.swiglu(both), down)
    grad_hidden, grad_down = second.backward(grad)
    grad_x, grad_gate_up = first.backward(cq.swiglu_backward(grad_hidden, both))
    return grad_gate_up, grad_down, grad_x, y


def _plain_step(x: Array, grad: Array, gate_up: Array, down: Array, *_: Any) -> tuple[Array, ...]:
    """With the same activation kernels, so that only the products differ."""
    both = x @ gate_up.T
    hidden = cq.swiglu(both)
    grad_both = cq.swiglu_backward(grad @ down, both)
    return grad_both.T @ x, grad.T @ hidden, grad_both @ gate_up, hidden @ down.T


def _operands() -> tuple[Any, ...]:
    weights = normal((2 * HIDDEN, WIDTH), scale=0.02), normal((WIDTH, HIDDEN), scale=0.02)
    operands = normal((TOKENS, WIDTH)), normal((TOKENS, WIDTH)), *weights, Fp8Layer(), Fp8Layer()
    _step(*operands)  # which chooses the scales
    return operands


def _check(results: tuple[Array, ...], x: Array, grad: Array, *others: Any) -> None:
    _, _, grad_x, y = results
    plain = _plain_step(*(each.astype(FLOAT32) for each in (x[:64], grad[:64], *others[:2])))
    for got, want in zip((grad_x, y), plain[2:], strict=True):
        assert_close(ends(got[:64]), ends(want), FP8_ERROR)


def cases() -> Iterator[Case]:
    weights = 3 * WIDTH * HIDDEN
    yield Case(
        f"training Llama 3 8B's MLP T={TOKENS}",
        _operands,
        _step,
        _check,
        nbytes=4 * weights,
        flops=3 * TOKENS * weights,  # 8 bits take half the time
        peers={"cuBLAS": eager(_plain_step, values=lambda both: both[0], tolerance=FP8_ERROR)},
    )
