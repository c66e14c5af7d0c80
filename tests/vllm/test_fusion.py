"""The pass that moves SwiGLU into a GEMM, on graphs as Inductor hands them over."""

import pytest

from tests.vllm import engines

engines.import_vllm()

import torch  # noqa: E402
from torch._inductor.decomposition import select_decomp_table  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

import cuquant as cq  # noqa: E402
from cuquant.vllm import fusion, ops  # noqa: E402


def _fuse(is_w8a8, tokens):
    """The operators that are left, and whether the result has the bits of the separate calls."""
    torch.manual_seed(0)
    shapes = (256, 64), (64, 128)
    weights = [cq.quantize(torch.randn(shape) / 8, "fp8_e4m3", block="row") for shape in shapes]
    gemms = [ops.Gemm.of(q, [len(q) // 2] * 2, is_w8a8, False) for q in weights]
    parts = [[q.data, q.scales, None, None] for q in weights]

    def mlp(x, parts):
        y = ops.linear(x, gemms[0].text, parts[0], None, False)
        hidden = torch.nn.functional.silu(y[..., :128]) * y[..., 128:]
        return ops.linear(hidden, gemms[1].text, parts[1], None, False)

    x = torch.randn(tokens, 64, dtype=torch.bfloat16)
    graph = make_fx(mlp, select_decomp_table(), tracing_mode="fake")(x, parts)
    fusion.FuseSwiglu()(graph.graph)
    graph.recompile()
    hidden = cq.swiglu(ops.multiply(x, gemms[0], parts[0], None, False))
    want = ops.multiply(hidden, gemms[1], parts[1], None, False)
    calls = [node.target.__name__ for node in graph.graph.nodes if node.op == "call_function"]
    return calls, torch.equal(graph(x, parts), want)


@pytest.mark.parametrize(("is_w8a8", "tokens"), [(False, 5), (True, 5), (True, 600)])
def test_an_mlp_keeps_its_bits_without_a_separate_activation(is_w8a8, tokens):
    assert engines.in_a_process(_fuse, is_w8a8, tokens)[0] == (["linear.default"] * 2, True)
