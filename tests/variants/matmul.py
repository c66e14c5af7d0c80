import numpy as np

import cuquant as cq
from cuquant.cuda.matmul.tilings import HOPPER, candidates
from tests.helpers import HALF_DTYPES, pairwise
from tests.products import forced
from tests.sketch import DEVICES
from tests.variants import ARCHITECTURES

PORTABLE = [architecture for architecture in ARCHITECTURES if architecture != HOPPER]

# Every tiling once, with the dtypes and the portable architectures taking turns.
TILINGS = [
    {
        "architecture": architecture,
        "dtype": HALF_DTYPES[turn % 2],
        "transpose": transpose,
        "turn": turn,
    }
    for transpose in (False, True)
    for family in ([HOPPER], PORTABLE)
    for turn in range(len(candidates(DEVICES[family[0]], transpose)))
    for architecture in [family[turn % len(family)]]
]
PLANNED = [
    *pairwise(
        architecture=ARCHITECTURES, dtype=HALF_DTYPES, shape=[(1, 5760), (8, 28672), (8, 4096)]
    ),
    *(
        {"architecture": HOPPER, "dtype": HALF_DTYPES[turn % 2], "shape": shape}
        for turn, shape in enumerate(
            [
                (1, 4096),
                (16, 4096),
                (8, 4096),
                (1, 28672),
                (4096, 4096),
                (16, 1024),
                (16, 5760),
                (8, 5760),
                (1, 1024),
            ]
        )
    ),
]
EXPERTS = [
    {"architecture": architecture, "dtype": HALF_DTYPES[turn % 2], "tokens": tokens}
    for turn, (architecture, tokens) in enumerate(
        [
            (90, 1),
            (90, 16),
            (90, 64),
            (90, 256),
            (90, 4096),
            (80, 1),
            (89, 256),
            (120, 4096),
            (90, 2),
            (90, 1),
        ]
    )
]
CASES = [*TILINGS, *PLANNED, *EXPERTS]


def call(array, case):
    def weight(*shape):
        parts = (array((*shape[:-1], shape[-1] // unit), np.uint8) for unit in (2, 32))
        return cq.QuantizedArray(*parts, "mxfp4")

    dtype = case["dtype"]
    if "turn" in case:
        tilings = list(candidates(DEVICES[case["architecture"]], case["transpose"]))
        rows = 4096 + (case["turn"] == 2)  # one of each kind has ragged rows
        x = array((300, rows if case["transpose"] else 4096), dtype)
        with forced(tilings[case["turn"]]):
            cq.mxfp4_matmul(x, weight(rows, 4096), transpose=case["transpose"])
    elif "shape" in case:
        tokens, rows = case["shape"]
        cq.mxfp4_matmul(array((tokens, 4096), dtype), weight(rows, 4096))
    else:
        tokens, down = case["tokens"], weight(32, 2880, 2880)
        x, indices = array((tokens, 2880), dtype), array((tokens, 4), np.int32)
        cq.mxfp4_moe(x, indices, array((tokens, 4), dtype), weight(32, 5760, 2880), down)
        if tokens in (256, 4096):
            cq.mxfp4_moe_matmul(x, indices, down, transpose=True, dtype=np.float32)
