import itertools
import re

import numpy as np

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32
from cuquant.cuda.gemm.tilings import HOPPER
from cuquant.cuda.runtime.plan import TURING
from tests.support.gemm import (
    A8_FORMATS,
    COMMON_WEIGHTS,
    SORT_QUANTIZED_FORMATS,
    WEIGHTS,
    forced,
    quantizer,
    sketched_weight,
    tilings_for,
)
from tests.support.helpers import HALF_DTYPES
from tests.support.k_quants import K_QUANTS
from tests.support.sketch import DEVICES, H100
from tests.variants import ARCHITECTURES

PORTABLE = [architecture for architecture in ARCHITECTURES if architecture not in (HOPPER, TURING)]
# Tokens and rows that reach each GEMV tiling, and multicast.
SHAPES = [
    *((tokens, rows) for tokens in (1, 8, 16) for rows in (1024, 4096, 5760)),
    *((tokens, rows) for tokens in (1, 8) for rows in (8192, 28672)),
    (4096, 4096),
]
EXPERT_TOKENS = [1, 2, 16, 64, 256, 4096]


def in_turn(settings, architectures, weights):
    """Each setting once, with the architectures, the weights and the dtypes taking turns."""
    names = list(weights)
    return [
        {
            "architecture": architectures[turn % len(architectures)],
            "weight": names[turn % len(names)],
            "dtype": HALF_DTYPES[(turn + turn // len(names)) % 2],
            **setting,
        }
        for turn, setting in enumerate(settings)
    ]


TILINGS = [
    {"transpose": transpose, "tiling": index}
    for transpose in (False, True)
    for index in range(len(tilings_for(H100, "mxfp4", transpose)))
]
PLANNED = [*({"shape": shape} for shape in SHAPES), *({"tokens": each} for each in EXPERT_TOKENS)]
CASES = [
    *in_turn([*TILINGS, *PLANNED], [HOPPER], ["mxfp4"]),
    *in_turn([*TILINGS, *PLANNED], [HOPPER], list(WEIGHTS)[1:]),
    *in_turn([*TILINGS[:3], *TILINGS[-2:], *PLANNED], PORTABLE, list(COMMON_WEIGHTS)[1:]),
    *in_turn([*TILINGS[:3], *TILINGS[-2:], *PLANNED[-6:]], PORTABLE, ["mxfp4"]),
]
# These need the most registers, and one token through experts leaves the fewest.
CASES += [
    {"architecture": HOPPER, "weight": weight, "dtype": BFLOAT16, "tokens": 1}
    for weight in ("int4-zeros", "nvfp4-tiles")
]
# With 8-bit inputs, and then batch-invariant.
CASES += [
    {"architecture": architecture, "inputs": inputs, "weight": weight, "dtype": None, **setting}
    for architectures, settings in [
        ([HOPPER], [*TILINGS[:14], *PLANNED[1::2]]),
        (PORTABLE[1:], PLANNED[-3:]),
    ]
    for turn, setting in enumerate(settings)
    for architecture in [architectures[turn % len(architectures)]]
    for inputs, weight in [A8_FORMATS[turn % len(A8_FORMATS)]]
]
# The swapped tilings, which come last, and others that have few registers to spare.
CASES += [
    {"architecture": HOPPER, "inputs": inputs, "weight": weight, "dtype": None, **setting}
    for inputs, weight, setting in [
        ("int8-row", "int8-row", {"transpose": False, "tiling": -1}),
        ("e5m2-row", "fp8-tiles", {"transpose": False, "tiling": -2}),
        ("fp8-128", "fp8-tiles", {"transpose": False, "tiling": -3}),
        ("fp8-row", "fp8-row", {"transpose": False, "tiling": -4}),
        ("fp8-128", "fp8-tiles", {"transpose": False, "tiling": -5}),
        ("fp8-128", "fp8-tiles", {"shape": (1, 14336)}),
        ("fp8-128", "mxfp4", {"shape": (256, 14336)}),
        ("fp8-128", "mxfp4", {"shape": (4096, 4096)}),
        ("fp8-128", "fp8-tiles", {"tokens": 4096}),
        ("fp8-128", "fp8-tiles", {"shape": (4096, 4096)}),
        ("fp8-128", "fp8-tiles", {"shape": (4096, 4096), "activation": "swiglu"}),
        ("fp8-row", "fp8-row", {"shape": (4096, 4096), "activation": "geglu"}),
    ]
]
CASES += [
    {**case, "invariant": True}
    for case in in_turn(
        [*TILINGS[::5], *PLANNED[-2:]], [HOPPER, HOPPER, 80], ["mxfp4", "int4-zeros"]
    )
]
CASES += [{**case, "invariant": True} for case in in_turn([TILINGS[3]], [HOPPER], ["mxfp4"])]
# Layers that quantize x as they sort it.
CASES += [
    {
        "architecture": architecture,
        "quantizes": inputs,
        "weight": weight,
        "dtype": dtype,
        "tokens": 256,
    }
    for architecture, dtype, (inputs, weight) in zip(
        [HOPPER, HOPPER, 80, 89, 100, 120],
        [BFLOAT16, BFLOAT16, FLOAT16, FLOAT32, FLOAT16, FLOAT32],
        itertools.cycle(SORT_QUANTIZED_FORMATS),
    )
]
# And those with so few tokens an expert that the epilogue quantizes the hidden values.
CASES += [
    {
        "architecture": HOPPER,
        "quantizes": "fp8-128",
        "weight": weight,
        "dtype": dtype,
        "tokens": tokens,
    }
    for weight, dtype, tokens in [("fp8-tiles", BFLOAT16, 40), ("int4-zeros", FLOAT16, 48)]
]
# 16-bit weights, and a gated activation in the epilogue of `linear`.
CASES += in_turn([*TILINGS[:17:2], *PLANNED[:10:3]], [HOPPER], ["plain"])
CASES += in_turn([TILINGS[-1], TILINGS[-2], TILINGS[3], PLANNED[7]], [HOPPER, 80], ["plain"])
CASES += [
    {**case, "activation": "swiglu"}
    for case in in_turn(
        [PLANNED[10], PLANNED[7], PLANNED[13], PLANNED[15]], [HOPPER], ["int4-zeros", "nvfp4"]
    )
]
CASES += in_turn([*TILINGS[1::2], *PLANNED], [HOPPER, HOPPER, HOPPER, 80], K_QUANTS[::-1])
CASES += [
    {**case, "dtype": FLOAT16}
    for case in in_turn([TILINGS[3], TILINGS[-1], *PLANNED[::2]], [TURING], list(COMMON_WEIGHTS))
]
# Narrow layers, which other GPUs take with a longer GEMV, or with split-K.
CASES += in_turn([{"shape": (32, 4096)}, {"shape": (64, 1024)}], [80], ["int4-zeros"])


def call(array, case):
    def weight(*shape):
        if case["weight"] == "plain":
            return array(shape, case["dtype"])
        return sketched_weight(array, case["weight"], *shape)

    def rows_of_x(*shape):
        inputs = case.get("inputs")
        return sketched_weight(array, inputs, *shape) if inputs else array(shape, case["dtype"])

    options = {"batch_invariant": case.get("invariant", False)}
    if "tiling" in case:
        transpose, device = case["transpose"], DEVICES[case["architecture"]]
        tilings = tilings_for(
            device, case["weight"], transpose, case.get("inputs"), case["dtype"], **options
        )
        rows = 4096 + (case["tiling"] == 2)  # one of each kind has ragged rows
        x = rows_of_x(300, rows if transpose else 4096)
        with forced(tilings[case["tiling"] % len(tilings)]):
            cq.linear(x, weight(rows, 4096), transpose=transpose, **options)
    elif "shape" in case:
        tokens, rows = case["shape"]
        cq.linear(
            rows_of_x(tokens, 4096),
            weight(rows, 4096),
            activation=case.get("activation"),
            **options,
        )
    else:
        width = 3072 if case["weight"] in K_QUANTS else 2880
        tokens, down = case["tokens"], weight(32, width, width)
        routed = rows_of_x(tokens, width), array((tokens, 4), np.int32)
        weights = array((tokens, 4), np.float32), weight(32, 2 * width, width), down
        inputs = quantizer(case["quantizes"]) if "quantizes" in case else None
        cq.moe(*routed, *weights, interleave=tokens // 16 % 2, quantize_inputs=inputs, **options)
        if inputs:  # other cases cover the kernels that do not quantize on the way
            array.launches[:] = [
                each for each in array.launches if re.search(r"Quantize[A-Z]", each.kernel.name)
            ]
        elif tokens == 256:
            cq.moe_linear(*routed, down, transpose=True, dtype=np.float32, **options)
