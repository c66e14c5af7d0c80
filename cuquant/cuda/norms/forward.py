"""Plans rms_norm and layer_norm. The scope of the target's scale picks the sink and its team."""

from dataclasses import dataclass, replace

import numpy as np

from cuquant.core.arrays import ceil_div
from cuquant.core.options import NormOptions
from cuquant.cuda.elementwise import drivers, fusion, sinks, slots
from cuquant.cuda.elementwise.drivers import VECTOR
from cuquant.cuda.elementwise.fusion import Target
from cuquant.cuda.elementwise.sinks import Quantization
from cuquant.cuda.norms import teams
from cuquant.cuda.norms.teams import optional, type_of, words_of
from cuquant.cuda.on_chip import ctas_per_sm, quantized_axis
from cuquant.cuda.runtime.params import Buffer, Struct, struct
from cuquant.cuda.runtime.plan import WARP, Plan, kernel, matrix_of

MOST_HELD_WORDS = 32  # of x, in a thread
HELD_WORDS = 16  # of x, in a thread, when there are many rows
FEW_ROWS_HELD = 2  # vectors a thread
FEW_VECTORS_PER_SM = 1024  # up to here, latency matters more than bandwidth
SPARE_REGISTERS = 24  # that a thread needs beside the vectors that it holds
SINK_REGISTERS = 16  # more, for a sink that quantizes
PREFETCH_BYTES = 2**20  # ahead of a CTA's own rows; four times as far is up to 5% slower

_SINK_ALONE = struct("SinkAlone")


@dataclass(frozen=True)
class _Norm:
    options: NormOptions
    x: Buffer
    weight: Buffer | None
    bias: Buffer | None
    residual: Buffer | None
    total: Buffer | None  # takes x + residual

    @property
    def fields(self) -> Struct:
        gain = teams.gain(self.options, self.weight)
        return struct(
            "Norm",
            *(self.x.dtype, type_of(self.residual), gain, type_of(self.bias)),
            self.options.centered,
            x=self.x,
            residual=optional(self.residual),
            sum=self.total,
            gain=gain,
            bias=optional(self.bias),
            inverse_width=1 / matrix_of(self.x)[1],
            eps=self.options.eps,
        )

    def launch(
        self, plan: Plan, sink: Struct, scope: Struct = _SINK_ALONE, fewest_threads: int = 1
    ) -> None:
        (rows, width), x_words = matrix_of(self.x), words_of(self.x)
        is_small = rows * width <= plan.device.sms * FEW_VECTORS_PER_SM * VECTOR
        held = FEW_ROWS_HELD if is_small else HELD_WORDS // x_words
        team = teams.choose_team(width, held, MOST_HELD_WORDS // x_words, fewest_threads)
        words = words_of(self.x, self.residual)
        early_words = words + words_of(self.weight, self.bias)
        is_held = team.aligned and not team.looped
        early = is_small and is_held and team.held * early_words <= 64
        registers = team.held * words + SPARE_REGISTERS + SINK_REGISTERS * _quantizes(sink)
        ctas = ctas_per_sm(team.cta_threads, registers) if is_held and not is_small else 1
        ahead = 0 if is_small else ceil_div(PREFETCH_BYTES, team.per_cta * width * words // 2)
        shape = struct(
            "NormShape",
            rows=rows,
            width=width,
            prefetch_ctas=np.int32(ahead),
            zero=np.uint32(0),
        )
        norm, tuning = self.fields, (early, not is_small, ctas)
        plan.launch(
            kernel("norm/forward.cu", "norm_forward", norm, sink, scope, team.type, *tuning),
            ceil_div(rows, team.per_cta),
            team.cta_threads,
            *(norm, sink, scope, shape),
        )


def _quantizes(sink: Struct) -> bool:
    return sink.type.startswith("Encode")


def norm(
    plan: Plan,
    options: NormOptions,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    target: Target,
) -> None:
    _emit(plan, _Norm(options, x, weight, bias, None, None), target)


def add_and_norm(
    plan: Plan,
    options: NormOptions,
    x: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    residual: Buffer,
    target: Target,
    total: Buffer,
) -> None:
    _emit(plan, _Norm(options, x, weight, bias, residual, total), target)


def _emit(plan: Plan, norm: _Norm, target: Target) -> None:
    if not norm.x.size:
        fusion.emit(plan, drivers.load(norm.x), target)  # there may still be scales to store
    elif isinstance(target, Quantization) and _lies_along_rows(target):
        _quantize(plan, norm, target)
    else:
        with fusion.dense_values(plan, target) as values:
            norm.launch(plan, drivers.store(values))


def _lies_along_rows(target: Quantization) -> bool:
    is_tiled = isinstance(target.recipe.scheme.block, tuple)
    return not is_tiled and target.groups is None and quantized_axis(target) == -1


def _quantize(plan: Plan, norm: _Norm, target: Quantization) -> None:
    if found := fusion.warp_sink(plan, target):
        sink, lanes = found
        return norm.launch(plan, sink, fewest_threads=lanes)

    scheme, widest = target.recipe.scheme, target.widest_block
    lanes = scheme.block // VECTOR if isinstance(scheme.block, int) else 1  # nvfp4's inner scales
    if widest == "tensor" and matrix_of(norm.x)[0] > 1:
        # Normalizing twice moves fewer bytes than storing the values and reading them twice.
        measure, scaler = sinks.two_passes(plan, target, 1, slots.of_block(widest, norm.x.shape))
        norm.launch(plan, measure)
        norm = replace(norm, x=norm.total or norm.x, residual=None, total=None)
        return norm.launch(plan, sinks.sink(plan, target, scaler), fewest_threads=lanes)

    if scheme.symmetric:
        local = sinks.local_scaler(target, sinks.FROM_DRIVER)
        sink = sinks.sink(plan, target, struct("AmaxFromTeam", local, local=local))
    else:
        sink = sinks.sink(plan, target, sinks.zeros_from_driver(target))
    if isinstance(widest, str):
        return norm.launch(plan, sink, struct("RowScales", not scheme.symmetric), lanes)
    scope = struct("BlockScales", not scheme.symmetric, slots=slots.of_block(widest, norm.x.shape))
    return norm.launch(plan, sink, scope, 2 * WARP)
