import numpy as np

import cuquant as cq
from cuquant.cuda.matmul.tilings import HOPPER
from tests.helpers import HALF_DTYPES
from tests.products import COMMON_WEIGHTS, WEIGHTS, forced, sketched_weight, tilings_for
from tests.sketch import DEVICES, H100
from tests.variants import ARCHITECTURES

PORTABLE = [architecture for architecture in ARCHITECTURES if architecture != HOPPER]
# Tokens and rows that reach each streamed tiling, and the largest tiles in pairs.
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


def call(array, case):
    def weight(*shape):
        return sketched_weight(array, case["weight"], *shape)

    dtype = case["dtype"]
    if "tiling" in case:
        transpose = case["transpose"]
        tilings = tilings_for(DEVICES[case["architecture"]], case["weight"], transpose)
        rows = 4096 + (case["tiling"] == 2)  # one of each kind has ragged rows
        x = array((300, rows if transpose else 4096), dtype)
        with forced(tilings[case["tiling"] % len(tilings)]):
            cq.linear(x, weight(rows, 4096), transpose=transpose)
    elif "shape" in case:
        tokens, rows = case["shape"]
        cq.linear(array((tokens, 4096), dtype), weight(rows, 4096))
    else:
        tokens, down = case["tokens"], weight(32, 2880, 2880)
        x, indices = array((tokens, 2880), dtype), array((tokens, 4), np.int32)
        routing = array((tokens, 4), dtype)
        cq.moe(x, indices, routing, weight(32, 5760, 2880), down, interleave=tokens // 16 % 2)
        if tokens in (256, 4096):
            cq.moe_linear(x, indices, down, transpose=True, dtype=np.float32)
