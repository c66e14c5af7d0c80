"""Linear and Experts give what the public calls give, and behave as torch's own modules do."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import cuquant as cq
from cuquant.nn import Experts, Linear

QUANTIZERS = [
    cq.Quantizer("mxfp4"),
    cq.Quantizer("nvfp4"),
    cq.Quantizer("int4", block=32, symmetric=False),
    cq.Quantizer("nf4"),
    cq.Quantizer("fp8_e4m3"),
    cq.Quantizer("int8", block="row"),
]
FP8_ROWS = cq.Quantizer("fp8_e4m3", block="row")


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def layer_and_input(quantizer="nvfp4", device="cpu", **options):
    weight = cq.quantize(normal(48, 64, device=device), quantizer)
    return Linear(weight, normal(48, device=device), **options), normal(2, 3, 64, device=device)


def experts_and_inputs(device="cpu", tokens=5, **options):
    weights = [cq.quantize(normal(4, 64, k, device=device), "nvfp4") for k in (64, 32)]
    biases = normal(4, 64, device=device), normal(4, 64, device=device) / 2
    indices = torch.arange(2 * tokens, device=device).reshape(tokens, 2) % 4
    inputs = normal(tokens, 64, device=device), indices, normal(tokens, 2, device=device)
    return Experts(*weights, *biases, **options), inputs, (*weights, *biases)


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=str)
def test_linear_is_the_public_call_through_casts_and_copies(quantizer, device):
    weight, x = cq.quantize(normal(48, 64, device=device), quantizer), normal(3, 64, device=device)
    layer, want = Linear(weight), cq.linear(x, weight)
    assert isinstance(layer, torch.nn.Linear)
    assert (layer.in_features, layer.out_features) == (64, 48)
    assert layer.quantized.data.data_ptr() == weight.data.data_ptr()
    before = copy.deepcopy(layer.state_dict())

    cast = copy.deepcopy(layer).half().to(torch.bfloat16).double().type(torch.float16)
    torch.testing.assert_close(cast.state_dict(), before, rtol=0, atol=0)
    assert cast.weight.dtype == torch.float16
    refilled = copy.deepcopy(layer).to("meta", torch.float16).to_empty(device=device)
    refilled.load_state_dict(before)
    moved = copy.deepcopy(layer).to("cpu", torch.float16).to(device)
    for each in (layer, cast, refilled, moved, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(each(x), want)


def test_parts_may_be_of_any_kind():
    layer, x = layer_and_input()
    from_numpy = Linear(layer.quantized.get(), layer.bias.float().tolist())
    assert torch.equal(from_numpy(x), layer(x))


def test_the_meta_device_gives_shapes():
    layer, x = layer_and_input(device="meta")
    assert layer(x).shape == (2, 3, 48) and layer.weight.is_meta


def test_float32_is_narrowed_and_autocast_is_followed(device):
    layer, x = layer_and_input(device=device)
    wide = x.float() * 1.001
    torch.testing.assert_close(layer(wide), layer(wide.bfloat16()).float(), rtol=0, atol=0)
    with torch.autocast(device, torch.float16):
        narrow = layer(wide)
    torch.testing.assert_close(narrow, layer(wide.half()), rtol=0, atol=0)


def test_gradients_reach_the_input_and_the_bias_alone(device):
    layer, x = layer_and_input(device=device)
    y = layer(x.requires_grad_())
    y.backward(torch.ones_like(y))
    assert torch.equal(x.grad, cq.linear(torch.ones_like(y), layer.quantized, transpose=True))
    assert layer.bias.grad.tolist() == [6] * 48
    assert [name for name, each in layer.named_parameters() if each.requires_grad] == ["bias"]


def test_weight_reads_as_values_and_refuses_changes():
    layer, _ = layer_and_input("fp8_e4m3")
    values = cq.dequantize(layer.quantized)
    assert torch.equal(layer.weight * 2, values * 2)
    assert layer.weight.data.tolist() == values.tolist()
    changes = [
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight.detach().copy_(values),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: torch.add(values, 1, out=layer.weight),
        lambda: setattr(layer.weight, "data", values),
        lambda: setattr(layer, "weight", torch.nn.Parameter(values)),
    ]
    for change in changes:
        with pytest.raises(RuntimeError, match="packed weight cannot be changed"):
            change()


def test_experts_are_the_public_call(device):
    options = {"activation": "clamped_swiglu", "interleave": 1, "activation_options": {"limit": 2}}
    experts, (x, *routing), weights = experts_and_inputs(device, **options)
    want = cq.moe(x, *routing, *weights, **options)
    assert torch.equal(experts(x, *routing), want)
    assert torch.equal(copy.deepcopy(experts).float()(x.float(), *routing), want.float())


@pytest.mark.parametrize("tokens", [64, 65])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_few_tokens_stay_in_16_bits_unless_batch_invariant(tokens, batch_invariant, device):
    options = {"quantize_inputs": FP8_ROWS, "batch_invariant": batch_invariant}
    used = options if batch_invariant or tokens > 64 else {}
    layer, _ = layer_and_input("mxfp4", device, **options)
    x = normal(tokens, 64, device=device)
    assert torch.equal(layer(x), cq.linear(x, layer.quantized, layer.bias, **used))
    experts, inputs, weights = experts_and_inputs(device, tokens, **options)
    assert torch.equal(experts(*inputs), cq.moe(*inputs, *weights, **used))


def test_modules_compile_to_one_graph(device):
    layer, _ = layer_and_input(device=device, quantize_inputs=FP8_ROWS)
    experts, inputs, _ = experts_and_inputs(device, tokens=70)

    def both(*inputs):
        return layer(experts(*inputs).to(layer.weight.dtype))

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), both(*inputs))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda q: Linear(normal(48, 64)), TypeError, "Linear: weight must be a QuantizedArray"),
        (lambda q: Linear(q.T), ValueError, "along its last axis"),
        (lambda q: Linear(cq.stack([q, q])), ValueError, r"must be \[N, K\]"),
        (lambda q: Linear(q, np.ones(3, np.float32)), ValueError, r"bias must be \[48\]"),
        (lambda q: Linear(q, quantize_inputs="fp9"), ValueError, "fp9"),
        (lambda q: Experts(*[cq.stack([q, q])] * 2), ValueError, r"gate_up must be \[E, 2H, K\]"),
        (lambda q: experts_and_inputs(activation="tanh"), ValueError, "activation must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, error, message):
    with pytest.raises(error, match=message):
        make(cq.quantize(normal(48, 64), "mxfp4"))


def test_each_package_is_needed_only_where_it_is_used():
    script = """
import sys, pytest, cuquant
assert "cuquant.nn" not in sys.modules
sys.modules["torch"] = sys.modules["transformers"] = None
with pytest.raises(ImportError, match="cuquant.torch."):
    import cuquant.nn
del sys.modules["torch"]
import torch, cuquant.nn
cuquant.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8)), "mxfp4")
with pytest.raises(ImportError, match="needs transformers.*cuquant.transformers."):
    cuquant.nn.from_pretrained(".")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
