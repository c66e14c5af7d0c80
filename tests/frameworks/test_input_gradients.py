"""Quantized inputs through the frameworks: compilation, and straight-through gradients."""

import pytest

import cuquant as cq
from cuquant.core.arrays import FLOAT32
from tests.frameworks import calls
from tests.frameworks.calls import GRAD, INDICES, ROUTING, X, assert_same_results
from tests.frameworks.places import map_arrays
from tests.frameworks.test_gradients import LAYER_INPUTS, assert_same_gradients

ROWS = cq.Quantizer("fp8_e4m3", block="row")


def test_compiled_calls_give_the_same_bits(place):
    def function(x, indices, routing, gate_up, down):
        codes = cq.quantize(x, ROWS)
        return (
            cq.matmul(codes, gate_up[0].T),
            cq.linear(x, gate_up[0], quantize_inputs="int8"),
            cq.moe_linear(codes, indices, gate_up, batch_invariant=True),
            cq.moe(codes, indices, routing, gate_up, down),
            cq.moe(x, indices, routing, gate_up, down, quantize_inputs=ROWS),
        )

    operands = calls.LAYER[:5]
    want = function(*map_arrays(place.native.put, operands))
    for run in (function, place.compile(function)):
        assert_same_results(run(*place.put(operands)), want)


def test_the_gradient_of_linear_goes_straight_through(place):
    weight, x, grad = place.put((calls.WEIGHT, X.astype(FLOAT32), GRAD[:, :32]))
    _, got = place.pull_back(lambda x: cq.linear(x, weight, quantize_inputs=ROWS), [x], grad)
    assert_same_results([got], [cq.matmul(grad, weight, dtype=FLOAT32)])


@pytest.mark.parametrize("staged", [False, True])
def test_the_gradients_of_moe_are_those_of_its_steps(place, staged):
    indices, gate_up, down = place.put((INDICES, calls.GATE_UP, calls.DOWN))

    def layer(x, routing, *biases):
        return cq.moe(x, indices, routing, gate_up, down, *biases, quantize_inputs="mxfp4")

    def steps(x, routing, gate_up_bias, down_bias):
        settings = {"quantize_inputs": "mxfp4"}
        both = cq.moe_linear(x, indices, gate_up, gate_up_bias, dtype=X.dtype, **settings)
        slots = cq.moe_linear(cq.swiglu(both), indices, down, down_bias, dtype=FLOAT32, **settings)
        return (slots * routing[..., None]).sum(1)

    assert_same_gradients(place, layer, steps, LAYER_INPUTS, staged)


def test_routing_weights_get_their_gradient_beside_a_quantized_x(place):
    x, indices, routing, gate_up, down, grad = place.put(
        (X, INDICES, ROUTING, calls.GATE_UP, calls.DOWN, GRAD)
    )
    codes = cq.quantize(x, "mxfp4")

    def pulled_back(x):
        return place.pull_back(lambda r: cq.moe(x, indices, r, gate_up, down), [routing], grad)

    assert_same_results(pulled_back(codes), pulled_back(cq.dequantize(codes)))
