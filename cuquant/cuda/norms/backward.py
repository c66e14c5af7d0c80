"""Plans rms_norm_backward and layer_norm_backward."""

import numpy as np

from cuquant.core.arrays import FLOAT32, ceil_div
from cuquant.core.options import NormOptions
from cuquant.cuda.elementwise.drivers import VECTOR
from cuquant.cuda.norms import teams
from cuquant.cuda.norms.teams import optional, type_of, words_of
from cuquant.cuda.on_chip import ctas_per_sm
from cuquant.cuda.runtime.params import Buffer, struct
from cuquant.cuda.runtime.plan import WARP, Plan, kernel, matrix_of

MOST_HELD_WORDS = 80  # of operands and of partial sums, in a thread
HELD = 2  # vectors a thread, unless the row is too long
SPARE_REGISTERS = 32  # that a thread needs besides
# In a step, each team reads one row. A step of fewer bytes than this is too short to hide a
# prefetch, so rows are then prefetched two steps ahead, not one.
SHORT_STEP_BYTES = 3 * 2**20
PARTIAL_SUM_BYTES = 2**24  # at most, unless a single row of them is larger
FEWEST_ROWS = 4  # for a team, once every SM has one: its partial sums cost as much as a row does
SLOPES_FLOATS = 5  # in a Slopes
SUM_WARPS = 16
SUM_GROUP_ROWS = 512


def norm_backward(
    plan: Plan,
    options: NormOptions,
    x: Buffer,
    grad: Buffer,
    weight: Buffer | None,
    sum_grad: Buffer | None,
    dx: Buffer,
    dweight: Buffer,
    dbias: Buffer | None,
) -> None:
    rows, width = matrix_of(x)
    if not width:
        return
    gain = teams.gain(options, weight)
    gradient = struct(
        "NormGradient",
        *(x.dtype, grad.dtype, gain, type_of(sum_grad), options.centered),
        x=x,
        grad=grad,
        gain=gain,
        sum_grad=optional(sum_grad),
        inverse_width=1 / width,
        eps=options.eps,
    )
    words = words_of(x, grad, weight, dweight, dbias)
    team = teams.choose_team(width, HELD, MOST_HELD_WORDS // words)
    slopes, chunks = None, 1
    if team.looped:
        slopes = plan.scratch((rows, SLOPES_FLOATS), FLOAT32)
        finder = kernel("norm/backward.cu", "norm_slopes", gradient, team.type)
        plan.launch(finder, rows, team.size, gradient, slopes, width)
        team, chunks = team._replace(looped=False), ceil_div(width, team.size * team.held * VECTOR)

    registers = team.held * (words + words_of(sum_grad)) + SPARE_REGISTERS
    ctas = ctas_per_sm(team.cta_threads, registers * (1 if team.aligned else 2))
    totals = [dweight, dbias] if dbias else [dweight]
    one_each = ceil_div(plan.device.sms * team.per_cta, chunks)
    count = min(max(one_each, rows // FEWEST_ROWS), one_each * ctas, rows)
    count = max(min(count, PARTIAL_SUM_BYTES // (dweight.spec.nbytes * len(totals))), 1)
    sums = _room_for_sums(plan, totals, count)
    step_bytes = count * width * (x.dtype.itemsize + grad.dtype.itemsize)
    shape = struct(
        "BackwardShape",
        rows=rows,
        width=width,
        teams=np.int32(count),
        prefetch_steps=np.int32(2 if step_bytes < SHORT_STEP_BYTES else 1),
        zero=np.uint32(0),
    )
    plan.launch(
        kernel("norm/backward.cu", "norm_backward", gradient, team.type, bool(slopes), ctas),
        (chunks, count) if slopes else ceil_div(count, team.per_cta),
        team.cta_threads,
        *(gradient, slopes, dx, sums[0], sums[-1], shape),
    )
    _finish_sums(plan, sums, totals)


def _room_for_sums(plan: Plan, totals: list[Buffer], rows: int) -> list[Buffer]:
    """`rows` rows of partial sums for each total. A single row is the total already."""
    if rows == 1:
        return [total.reshape(1, total.size) for total in totals]
    return [plan.scratch((rows, total.size), FLOAT32) for total in totals]


def _finish_sums(plan: Plan, terms: list[Buffer], totals: list[Buffer]) -> None:
    while terms[0].shape[0] > 1:
        rows, width = terms[0].shape
        groups = ceil_div(rows, SUM_GROUP_ROWS)
        sums = _room_for_sums(plan, totals, groups)
        first, second = (struct("ColumnSums", terms=terms[i], sums=sums[i]) for i in (0, -1))
        plan.launch(
            kernel("norm/sum_columns.cu", "sum_columns", SUM_WARPS, SUM_GROUP_ROWS),
            (ceil_div(width, WARP), groups, len(totals)),
            (WARP, SUM_WARPS),
            *(first, second, rows, width),
        )
        terms = sums
