"""The kinds of weight that the benchmarks multiply by."""

from functools import cache
from typing import Any

import numpy as np

import cuquant as cq
from cuquant.core.arrays import BFLOAT16
from cuquant.core.formats import E2M1, E4M3, FORMATS, INTEGER4, NF4, Scheme
from cuquant.cuda.gemm.problem import InputKind, WeightKind

# The arguments of `quantize`, by the name that cases show.
OPTIONS: dict[str, dict[str, Any]] = {
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "int4": {"format": "int4", "symmetric": False},
    "int4 symmetric": {"format": "int4"},
    "int4 by 32": {"format": "int4", "symmetric": False, "block": 32},
    "nf4": {"format": "nf4"},
    "fp8 rows": {"format": "fp8_e4m3", "block": "row"},
    "fp8 tiles": {"format": "fp8_e4m3", "block": (128, 128)},
    "fp8 by 128": {"format": "fp8_e4m3", "block": 128},
    "fp8 tensor": {"format": "fp8_e4m3"},
    "mxfp8": {"format": "mxfp8"},
    "int8 rows": {"format": "int8", "block": "row"},
    # As GGUF's Q4_0 and Q8_0 load. The first is made from float16, the type of its scales.
    "q4_0": {"format": "int4", "block": 32},
    "q8_0": {"format": "int8", "block": 32},
}
K_QUANTS = ("q4_k", "q5_k", "q6_k")
# As the planner sees some of them in x W^T.
KINDS = {
    "mxfp4": WeightKind(E2M1, 32),
    "nvfp4": WeightKind(E2M1, 16),
    "int4": WeightKind(INTEGER4, 128, scale_bytes=2, has_zero_points=True),
    "nf4": WeightKind(NF4, 64, scale_bytes=4),
    "fp8 rows": WeightKind(E4M3, None, scale_bytes=4),
    "fp8 tiles": WeightKind(E4M3, 128, scale_bytes=4, has_128x128_scales=True, has_2d_groups=True),
}
INPUT_KINDS = {"fp8 rows": InputKind(E4M3, False), "fp8 by 128": InputKind(E4M3, True)}


@cache
def bits_per_weight(name: str) -> float:
    """With its scales, in rows of a usual length."""
    if name not in OPTIONS:  # one of GGUF's
        parts = Scheme(name, FORMATS[name].blocks[0]).parts((256,), None, BFLOAT16)
        return (parts.data.nbytes + parts.scales.nbytes) / 32
    values = np.zeros((128, 4096), BFLOAT16)
    return 8 * cq.quantize(values, **OPTIONS[name]).nbytes / values.size


def as_inputs(name: str, x: Any) -> Any:
    """`x` quantized as a weight of that name is. With no name, `x` itself."""
    return cq.quantize(x, **OPTIONS[name]) if name else x
