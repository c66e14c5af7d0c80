"""Plans the mixtures of experts: routing on the device, then the products of `matmul`."""

from typing import TYPE_CHECKING

import numpy as np

from cuquant.arrays import FLOAT32, INT32, INT64, ceil_div
from cuquant.cuda import activations, matmul_tilings
from cuquant.cuda.matmul import THREADS, Tokens, Weights, any_floats, multiply, store_product
from cuquant.cuda.matmul_tilings import DecodeTiling
from cuquant.cuda.params import Buffer, Struct, divider, struct
from cuquant.cuda.plan import Plan, kernel
from cuquant.formulas import Activation

if TYPE_CHECKING:
    from cuquant.ops.matmul import Product
    from cuquant.ops.moe import Gate

_SORT_THREADS = 1024
_TILE_WORDS = 4  # of a TokenTile


class _Router:
    """Sends pairs of a token and a slot through experts. It sorts them at most once."""

    def __init__(self, plan: Plan, indices: Buffer, experts: int) -> None:
        self._plan = plan
        self._pairs, self._slots, self._experts = indices.size, indices.shape[1], experts
        self._width: int | None = None
        self.indices = struct(
            "Indices",
            words=indices,
            is_wide=indices.dtype == INT64,
            pairs=np.int32(indices.size),
            experts=np.int32(experts),
        )

    def multiply(self, x: Buffer, weights: Weights, transpose: bool, epilogue: Struct) -> None:
        problem = weights.problem(self._pairs, transpose)
        if not problem.outputs:
            return
        tiling = matmul_tilings.choose(self._plan.device, problem, self._width)
        slots = divider(self._slots if len(x.shape) == 2 else 1)
        if isinstance(tiling, DecodeTiling):
            source = struct("RoutedTokens", tiling.tokens, indices=self.indices, slots=slots)
            tokens = Tokens(source, self._pairs)
        else:
            if self._width is None:
                self._sort(tiling.tokens)
            source = struct(
                "SortedTokens",
                order=self._order,
                tiles=self._tiles,
                count=self._count,
                slots=slots,
                experts=np.int32(self._experts),
            )
            tokens = Tokens(source, self._tiles.shape[0])
        multiply(self._plan, problem, tiling, x, weights, tokens, epilogue)

    def _sort(self, width: int) -> None:
        # At worst every expert, and the skipped pairs, end on a tile of one.
        ragged = min(self._experts + 1, self._pairs)
        most_tiles = ragged + (self._pairs - ragged) // width
        self._width = width
        self._order = self._plan.scratch((self._pairs,), INT32)
        self._tiles = self._plan.scratch((most_tiles, _TILE_WORDS), INT32)
        self._count = self._plan.scratch((), INT32)
        parameters = (self.indices, np.int32(width), self._order, self._tiles, self._count)
        self._plan.launch(kernel("matmul/routing.cu", "sort_pairs"), 1, _SORT_THREADS, *parameters)


def moe_matmul(
    plan: Plan,
    options: "Product",
    x: Buffer,
    indices: Buffer,
    codes: Buffer,
    scales: Buffer,
    bias: Buffer | None,
    y: Buffer,
) -> None:
    if y.size:
        router = _Router(plan, indices, scales.shape[0])
        router.multiply(x, Weights(codes, scales, bias), options.transpose, store_product(y))


def _gated_product(
    plan: Plan, router: _Router, gate: Activation, x: Buffer, weights: Weights, hidden: Buffer
) -> None:
    assert gate.clamp is not None
    if gate.interleave == 1:
        function = activations.clamped_swiglu(gate.clamp)
        router.multiply(x, weights, False, struct("StoreGated", x.dtype, y=hidden, gate=function))
    else:
        # The two sides of such a gate end up in different threads, or different blocks.
        both = plan.scratch((*hidden.shape[:-1], weights.rows), x.dtype)
        router.multiply(x, weights, False, store_product(both))
        activations.forward(plan, gate, both, None, hidden)


def moe(
    plan: Plan,
    gate: "Gate",
    x: Buffer,
    indices: Buffer,
    routing_weights: Buffer,
    gate_up: Buffer,
    gate_up_scales: Buffer,
    down: Buffer,
    down_scales: Buffer,
    gate_up_bias: Buffer | None,
    down_bias: Buffer | None,
    y: Buffer,
) -> None:
    if not y.size:
        return
    experts, both_sides, _ = gate_up_scales.shape
    router = _Router(plan, indices, experts)
    hidden = plan.scratch((*indices.shape, both_sides // 2), x.dtype)
    products = plan.scratch((*indices.shape, y.shape[1]), FLOAT32)
    if indices.size:
        first = Weights(gate_up, gate_up_scales, gate_up_bias)
        _gated_product(plan, router, gate.activation, x, first, hidden)
        second = Weights(down, down_scales, down_bias)
        router.multiply(hidden, second, False, store_product(products))
    quads = y.size // 4
    plan.launch(
        kernel("matmul/routing.cu", "sum_slots", y.dtype),
        ceil_div(quads, THREADS),
        THREADS,
        products,
        router.indices,
        any_floats(routing_weights),
        y,
        np.int32(indices.shape[1]),
        divider(y.shape[1] // 4),
        quads,
    )
