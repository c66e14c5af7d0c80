"""linear, with bias."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import cupy

import cuquant as cq
from bench.harness import Case, Peer, assert_close, eager, normal
from bench.peers import gemm, humming, w8a8
from bench.weights import K_QUANTS, OPTIONS, as_inputs, bits_per_weight
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, UINT8, Array, DType
from cuquant.core.formats import K_BLOCK, Scheme

TOKENS = (1, 16, 64, 256, 4096)
SMALL, WIDE = (4096, 4096), (14336, 4096)
_EIGHT_BITS: dict[tuple[int, int], tuple[float, ...]] = {
    SMALL: (7.8, 8.5, 12, 20.5, 188),
    WIDE: (21.5, 23, 27, 50, 645),
}
# Microseconds for each of TOKENS, by weight and (N, K).
TARGETS: dict[str, dict[tuple[int, int], tuple[float, ...]]] = {
    "mxfp4": {
        SMALL: (6.2, 7.5, 12, 22, 195),
        (5760, 2880): (6.0, 7.5, 12, 22, 210),
        WIDE: (13.5, 16, 23, 53, 670),
        (28672, 8192): (46, 50, 70, 195, 2850),
    },
    "nvfp4": {SMALL: (5.4, 6.6, 11, 21, 188), WIDE: (13.8, 18, 24.5, 49, 650)},
    "int4": {SMALL: (5.4, 6.6, 10.7, 20.5, 188), WIDE: (13.5, 17.5, 23.5, 49, 650)},
    "nf4": {SMALL: (6.5, 8, 13, 23, 192), WIDE: (16.5, 21, 29, 55, 675)},
    "fp8 rows": _EIGHT_BITS,
    "fp8 tiles": _EIGHT_BITS,
    "int8 rows": _EIGHT_BITS,
}
_BYTES = {SMALL: (7.8, 8.5, 9, 11.5, 105), WIDE: (21.5, 23, 24.5, 31, 360)}
# The same by inputs and weight, for an x that is quantized beforehand.
PAIR_TARGETS: dict[tuple[str, str], Mapping[tuple[int, int], tuple[float | None, ...]]] = {
    ("fp8 rows", "fp8 rows"): _BYTES,
    ("fp8 by 128", "fp8 tiles"): _BYTES,
    ("int8 rows", "int8 rows"): _BYTES,
    ("fp8 rows", "mxfp4"): {SMALL: (5.4, 6.6, 9.5, 13.5, 125), WIDE: (13, 16, 18.5, 35, 430)},
    ("fp8 rows", "int4"): {SMALL: (5.8, 7, 9.5, 14, 133), WIDE: (14, 17, 19, 36, 445)},
    ("fp8 by 128", "mxfp4"): dict.fromkeys((SMALL, WIDE), (None,) * len(TOKENS)),
}
GGUF_TOKENS = (1, 16, 256, 4096)
GGUF_TARGETS: dict[str, tuple[float | None, ...]] = {
    "q4_k": (15, 20, 56, 700),
    "q5_k": (18, 23, 59, 720),
    "q6_k": (21, 26, 61, 720),
    **dict.fromkeys(("q5_0", "q4_0", "q8_0", "int4 by 32"), (None,) * len(GGUF_TOKENS)),
}
PLAIN_TARGETS = {SMALL: 13.5, WIDE: 42}  # for up to 16 tokens
PLAIN_TOKENS = (1, 8, 16, 64, 256, 1024, 4096)
GATE_UP, HEAD = (28672, 4096), (128256, 4096)
SPACED_WEIGHTS = ("mxfp4", "nvfp4", "int4", "nf4", "fp8 rows")
PORTABLE_TOKENS = (1, 16, 32, 64, 256, 4096)
PORTABLE_SHAPES = (SMALL, WIDE, WIDE[::-1])
PORTABLE_WEIGHTS = ("int4", "mxfp4", "nvfp4", "nf4", "q4_k", "fp8 rows", "int8 rows")
INVARIANT_WEIGHTS = ("mxfp4", "fp8 rows")
# These are held to within 15% of a neighbour above.
OTHER_WEIGHTS = ("int4 by 32", "mxfp8", "fp8 tensor")
SWEPT_SHAPE = (5760, 2880)
SWEPT_TOKENS = sorted(
    {9, *(2**power for power in range(15)), *(3 * 2**power for power in range(13))}
)
LAYERS = {
    "Llama 3 8B": [(6144, 4096), (28672, 4096), (4096, 14336)],
    "Qwen2.5 7B": [(4608, 3584), (37888, 3584), (3584, 18944)],
    "gpt-oss": [(2880, 2880), (5120, 2880), (2880, 4096)],
}


def random_weight(name: str, *shape: int) -> cq.QuantizedArray:
    if name == "q5_0":
        *leading, k = shape
        data, headers = (cupy.random.randint(0, 256, (*leading, k // n), UINT8) for n in (2, 4))
        headers.view(FLOAT16)[..., ::4] = 2e-3
        return cq.QuantizedArray(data, headers, name)
    if name in K_QUANTS:
        specs = Scheme(name, K_BLOCK).parts(shape, None, BFLOAT16)
        data, headers = (cupy.random.randint(0, 256, spec.shape, UINT8) for spec in specs[:2])
        headers &= 63
        headers.view(FLOAT16)[..., 0::10], headers.view(FLOAT16)[..., 1::10] = 1e-4, 8e-4  # d, dmin
        return cq.QuantizedArray(data, headers, name)
    dtype = FLOAT16 if name == "q4_0" else BFLOAT16
    return cq.quantize(normal(shape, dtype, scale=0.02), **OPTIONS[name])


def check_rows(y: Array, x: Array, matrix: Array, bias: Array) -> None:
    """Against a float32 product with the decoded weights. Rounding those costs as much as y's."""
    want = x.astype(FLOAT32) @ matrix + bias.astype(FLOAT32)
    assert_close(y.get(), want.get(), 2**-7)


def _check(transpose: bool, y: Array, x: Array, weight: cq.QuantizedArray, bias: Array) -> None:
    matrix = cq.dequantize(weight, FLOAT32)
    for rows in (slice(None, 64), slice(-64, None)):
        check_rows(y[rows], x[rows], matrix if transpose else matrix.T, bias)


def product(
    name: str,
    tokens: int,
    shape: tuple[int, int],
    dtype: DType = BFLOAT16,
    transpose: bool = False,
    target: float | None = None,
    inputs: str = "",
) -> Case:
    rows, depth = shape
    width, outputs = (rows, depth) if transpose else (depth, rows)

    def operands() -> tuple[Any, ...]:
        x, bias = as_inputs(inputs, normal((tokens, width), dtype)), normal((outputs,), dtype)
        return x, random_weight(name, rows, depth), bias

    # cuBLAS takes the same time whatever the format that its weights came from.
    peers = {"cuBLAS": Peer(partial(gemm.cublas, transpose))} if name == "mxfp4" else {}
    if inputs:
        peers = w8a8.peers_of(name, tokens, shape)
    elif target:
        peers |= humming.peers(name, shape)
        peers |= gemm.OWN_PEERS.get(name, {})
    return Case(
        f"linear {inputs and inputs + ' x '}{name} {rows}x{depth} M={tokens}"
        + f" {dtype}" * (dtype != BFLOAT16)
        + " transposed" * transpose,
        operands,
        partial(cq.linear, transpose=transpose),
        partial(_check, transpose),
        nbytes=int(rows * depth * bits_per_weight(name) / 8) + tokens * (rows + depth) * 2,
        flops=tokens * rows * depth * (1 if inputs else 2),  # 8 bits take half the time
        target=target,
        peers=peers,
    )


def invariant(name: str, tokens: int, shape: tuple[int, int]) -> Case:
    case = product(name, tokens, shape)
    peers = {"ordinary call": eager(cq.linear, on_cupy=True)}
    call = partial(cq.linear, batch_invariant=True)
    return replace(case, name=f"invariant {case.name}", call=call, peers=peers)


def spaced(name: str, tokens: int, shape: tuple[int, int]) -> Case:
    """After a small kernel of torch's, as in a model, where products do not overlap."""
    case = product(name, tokens, shape)
    peers = {
        **case.peers,
        **humming.peers(name, shape),
        **gemm.OWN_PEERS.get(name, {}),
    }
    return replace(case, name=f"spaced {case.name}", peers=peers, is_spaced=True)


def plain(tokens: int, shape: tuple[int, int]) -> Case:
    def check(y: Array, x: Array, weight: Array, bias: Array) -> None:
        check_rows(y[-64:], x[-64:], weight.T.astype(FLOAT32), bias)

    def cublas(*operands: Any) -> Any:
        import torch

        return torch.nn.functional.linear(*operands)

    rows, depth = shape
    return Case(
        f"linear bfloat16 {rows}x{depth} M={tokens}",
        lambda: (normal((tokens, depth)), normal(shape, scale=0.02), normal((rows,))),
        cq.linear,
        check,
        nbytes=2 * (rows * depth + tokens * (rows + depth)),
        flops=2 * tokens * rows * depth,
        target=PLAIN_TARGETS.get(shape) if tokens <= 16 else None,
        peers={"cuBLAS": eager(cublas)},
    )


def gated(name: str, tokens: int) -> Iterator[Case]:
    """An MLP's gate and up projections, alone and with SwiGLU in the epilogue."""

    def apart(*operands: Any) -> Array:
        return cq.swiglu(cq.linear(*operands))

    def check(y: Array, *operands: Any) -> None:
        assert_close(y[-64:].get(), apart(*operands)[-64:].get(), 2**-7)

    case, peers = product(name, tokens, GATE_UP), {"two launches": eager(apart, on_cupy=True)}
    yield replace(case, name=f"gated {case.name} alone", peers={})
    call = partial(cq.linear, activation="swiglu")
    yield replace(case, name=f"gated {case.name} swiglu", call=call, check=check, peers=peers)


def gguf_cases() -> Iterator[Case]:
    for name, targets in GGUF_TARGETS.items():
        for tokens, target in zip(GGUF_TOKENS, targets, strict=True):
            case = product(name, tokens, WIDE)
            yield replace(case, name=f"GGUF {case.name}", target=target)


def portable_cases() -> Iterator[Case]:
    """For the path of other GPUs. Marlin is the fastest kernel that those have."""
    for name in ("int4 symmetric", *PORTABLE_WEIGHTS):
        peers = {"Marlin": Peer(gemm.marlin)} if name == "int4 symmetric" else {}
        for shape, tokens in itertools.product(PORTABLE_SHAPES, PORTABLE_TOKENS):
            case = product(name, tokens, shape)
            yield replace(case, name=f"portable {case.name}", peers=peers)


def swept(tokens: int, shape: tuple[int, int]) -> Case:
    """One of many shapes, to show any cliff in the planner's choices."""
    case = product("mxfp4", tokens, shape)
    return replace(case, name=f"sweep {case.name}")


def cases() -> Iterator[Case]:
    for name, shapes in TARGETS.items():
        for shape, targets in shapes.items():
            pairs = zip(TOKENS, targets, strict=True)
            yield from (product(name, tokens, shape, target=target) for tokens, target in pairs)
            yield from (product(name, tokens, shape, FLOAT16) for tokens in TOKENS)
            yield from (product(name, tokens, shape, transpose=True) for tokens in (256, 4096))
    for name in OTHER_WEIGHTS:
        yield from (product(name, tokens, shape) for shape in (SMALL, WIDE) for tokens in TOKENS)
    for (inputs, name), bars in PAIR_TARGETS.items():
        for shape, own in bars.items():
            for tokens, target in zip(TOKENS, own, strict=True):
                yield product(name, tokens, shape, target=target, inputs=inputs)
    yield from gguf_cases()
    for name in INVARIANT_WEIGHTS:
        yield from (invariant(name, tokens, shape) for shape in (SMALL, WIDE) for tokens in TOKENS)
    for name in SPACED_WEIGHTS:
        yield from (spaced(name, tokens, shape) for shape in (SMALL, WIDE) for tokens in (1, 16))
    yield from (plain(tokens, shape) for shape in PLAIN_TARGETS for tokens in PLAIN_TOKENS)
    yield from (plain(tokens, HEAD) for tokens in (1, 16))
    for name in ("int4", "nvfp4"):
        yield from (case for tokens in TOKENS for case in gated(name, tokens))
    yield from (swept(tokens, SWEPT_SHAPE) for tokens in SWEPT_TOKENS)
    for layers in LAYERS.values():
        yield from (swept(tokens, shape) for shape in layers for tokens in TOKENS)
