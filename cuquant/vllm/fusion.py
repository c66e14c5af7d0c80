"""A pass over vLLM's compiled graphs that moves an MLP's SwiGLU into the gate_up GEMM.

That saves a launch, and writing and reading the widest activation of the model. The pass sees
``silu(y[..., :h]) * y[..., h:]`` after Inductor has decomposed it.
"""

import inspect
import sys
from typing import Any

import torch
from torch.fx import Graph, Node

from cuquant.vllm import compat, ops

aten, _CAST = torch.ops.aten, torch.ops.prims.convert_element_type.default


class FuseSwiglu(compat.InductorPass):
    def __call__(self, graph: Graph) -> None:
        for product in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            if gemm := _gated_gemm(product):
                _fuse(product, gemm)

    def uuid(self) -> str:
        """For the cache of compiled graphs."""
        return self.hash_source(inspect.getsource(sys.modules[__name__]))


def _inputs(node: Any, target: Any) -> tuple[Any, ...]:
    """The node's arguments if it calls `target`, and no others."""
    is_call = isinstance(node, Node) and node.target is target and not node.kwargs
    return node.args if is_call else ()


def _without_cast(node: Any) -> Any:
    return next(iter(_inputs(node, _CAST)), node)


def _silu_input(node: Any) -> Node | None:
    """torch spells it ``x * sigmoid(x)`` or ``x / (exp(-x) + 1)``, by release."""
    match _inputs(node, aten.mul.Tensor):
        case (x, sigmoid) if _inputs(sigmoid, aten.sigmoid.default) == (x,):
            return x
    match _inputs(node, aten.div.Tensor):
        case (x, denominator):
            match _inputs(denominator, aten.add.Tensor):
                case (power, 1):
                    for negative in _inputs(power, aten.exp.default):
                        if _inputs(negative, aten.neg.default) == (x,):
                            return x
    return None


def _columns(node: Any) -> tuple[Node, range] | None:
    """What the node slices along the last axis, and the columns that it takes."""
    match _inputs(node, aten.slice.Tensor):
        case (whole, int(axis), int(start), int(stop)):
            shape = whole.meta["val"].shape
            if axis in (-1, len(shape) - 1) and isinstance(shape[-1], int):
                return whole, range(shape[-1])[start:stop]
    return None


def _gated_gemm(product: Node) -> Node | None:
    """The GEMM whose halves `product` gates, if nothing else reads them."""
    activated, second = product.args
    first = _without_cast(_silu_input(_without_cast(activated)))
    gate, up = _columns(first), _columns(second)
    if not (gate and up and gate[0] is up[0] and _inputs(gate[0], ops.linear)):
        return None
    gemm = gate[0]
    width = gemm.meta["val"].shape[-1]
    are_halves = (gate[1], up[1]) == (range(width // 2), range(width // 2, width))
    is_sole_reader = all(len(node.users) == 1 for node in (activated, first, second))
    keeps_dtype = product.meta["val"].dtype == gemm.meta["val"].dtype
    if are_halves and is_sole_reader and keeps_dtype and len(gemm.users) == 2:
        return gemm if ops.parse(gemm.args[1]).has_halves and not gemm.args[-1] else None
    return None


def _fuse(product: Node, gemm: Node) -> None:
    with product.graph.inserting_before(product):
        fused = product.graph.call_function(ops.linear, (*gemm.args[:-1], True))
    fused.meta.update(val=product.meta["val"])
    product.replace_all_uses_with(fused)
    _erase_unused(product)


def _erase_unused(node: Node) -> None:
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        if not each.users and not each._erased and each.op == "call_function":
            _erase_unused(each)
