from cuquant.core.arrays import FLOAT32
from cuquant.interop import call as call_op
from cuquant.ops.calibration.sweep import SWEEP

CASES = [
    {"architecture": 80, "format": "nvfp4"},
    {"architecture": 89, "format": "nf4"},
    {"architecture": 90, "format": "int4"},
    {"architecture": 100, "format": "mxfp4"},
    {"architecture": 120, "format": "nf4"},
]


def call(array, case):
    shapes = (64, 4096), (64, 4096), (64, 64), (64,), (1, 12, 4096)
    call_op(SWEEP, case["format"], (*(array(shape, FLOAT32) for shape in shapes), None))
