"""Other libraries' products with 8-bit inputs. Quantizing x and laying out scales are not timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench import product_peers
from bench.harness import Peer


def _fp8(q: Any) -> Any:
    import torch

    return q.data.view(torch.float8_e4m3fn)


def _scaled_mm(x: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    """cuBLASLt, with promoted sums. It takes no bias with scales for blocks."""
    import torch

    by_rows = x.block == "row"
    x_scales = x.scales if by_rows else x.scales.T.contiguous().T
    product = partial(torch._scaled_mm, _fp8(x), _fp8(weight).T, x_scales, weight.scales.T)
    if by_rows:
        return lambda: (product(bias, out_dtype=bias.dtype), 0)
    return lambda: (product(out_dtype=bias.dtype), bias)


def _deep_gemm(x: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    import deep_gemm

    scales = deep_gemm.get_mn_major_tma_aligned_tensor(x.scales)
    y = bias.new_empty(len(x), len(weight))
    operands = (_fp8(x), scales), (_fp8(weight), weight.scales), y
    return lambda: (deep_gemm.fp8_gemm_nt(*operands), (y, bias))[1]


def _humming(name: str, use_pdl: bool, x: Any, weight: Any, bias: Any) -> Callable[[], Any]:
    from humming.tune import get_heuristics_config

    layer = product_peers.humming_layer(name, weight, bias, {"dtype": "float8e4m3"})
    tuning = get_heuristics_config(layer.humming_config, shape_m=len(x))
    return partial(
        layer, _fp8(x), input_scale=x.scales, tuning_config={**tuning, "use_pdl": use_pdl}
    )


def peers_of(inputs: str, name: str) -> dict[str, Peer]:
    if name == "fp8 rows":
        return {"cuBLASLt": Peer(_scaled_mm, sum)}
    if name == "fp8 tiles":
        return {"cuBLASLt": Peer(_scaled_mm, sum), "DeepGEMM": Peer(_deep_gemm, sum)}
    return product_peers.humming_peers(name, _humming) if inputs == "fp8 rows" else {}
