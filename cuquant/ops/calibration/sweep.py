"""The op that rounds a panel of columns in order. Only `search` calls it, with operands that fit.

For each row and candidate, and each column j in turn::

    v = values[j] + sum((anchors[i] - rounded[i]) * coupling[i, j] for i in range(j))
    rounded[j] = the storable value nearest to v, under scales[j] and offsets[j]
    losses += importance[j] * (v - rounded[j]) ** 2

kernels_cu/calibration/sweep.cu has the shapes.
"""

from cuquant.core.arrays import FLOAT32, Spec
from cuquant.core.op import Op, Operand
from cuquant.cuda import calibration as gpu
from cuquant.reference import calibration as host


def _results(
    format: str, values: Spec, anchors: Spec, coupling: Spec, importance: Spec, *scales: Spec
) -> tuple[Spec, Spec]:
    trials = scales[0].shape[1:]
    return Spec((values.shape[0], *trials), FLOAT32), Spec(trials, FLOAT32)


SWEEP = Op(
    "calibration_sweep",
    (
        Operand("values", (FLOAT32,), alignment=1),
        Operand("anchors", (FLOAT32,), optional=True, alignment=1),
        Operand("coupling", (FLOAT32,), optional=True),
        Operand("importance", (FLOAT32,), alignment=1),
        Operand("scales", (FLOAT32,), alignment=1),
        Operand("offsets", (FLOAT32,), optional=True, alignment=1),
    ),
    _results,
    host.sweep,
    gpu.sweep,
)
