"""Plans the structs of a quantizing sink: its element, rule, scaler, rounding and output."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cuquant.core.arrays import UINT32, Spec, ceil_div
from cuquant.core.formats import (
    E2M1,
    E4M3,
    FORMATS,
    FP8_SCALING,
    INT4_SCALING,
    INT4_ZERO,
    INT8_SCALING,
    INTEGER4,
    INTEGER8,
    MX_SCALING,
    NF4_SCALING,
    NVFP4_SCALING,
    Block,
    Element,
    Format,
    Parts,
    Scaling,
    mx_carry,
)
from cuquant.core.options import Recipe
from cuquant.cuda.runtime.params import Buffer, Struct, struct
from cuquant.cuda.runtime.plan import Plan

FROM_DRIVER = struct("FromDriver")  # the scope of blocks that a driver holds and measures
_ALL_BITS, _SIGN_AND_EXPONENT = np.uint32(0xFFFFFFFF), np.uint32(0xFF800000)


@dataclass(frozen=True)
class Quantization:
    """Where an op's values go when they are quantized: a quantizer's operands, then its results."""

    recipe: Recipe
    spec: Spec  # of the values
    scale: Buffer | None
    seed: Buffer | None
    groups: Buffer | None
    multiplier: Buffer | None
    history: Buffer | None
    parts: Parts = Parts(None, None)  # noqa: RUF009
    round_trip: Buffer | None = None  # takes the decoded values, in place of all the parts

    @property
    def format(self) -> Format:
        return FORMATS[self.recipe.scheme.format]

    @property
    def width(self) -> int:
        return self.recipe.scheme.moved(self.spec.shape)[-1]

    @property
    def widest_block(self) -> Block:
        return self.recipe.scheme.widest_block

    @property
    def widest_scales(self) -> Buffer | None:
        return (
            self.parts.tensor_scale if self.format.scaling.has_tensor_scale else self.parts.scales
        )

    @property
    def is_computed(self) -> bool:
        return self.scale is None and self.multiplier is None

    @property
    def is_by_index(self) -> bool:
        """Whether no scale changes within a row, and no two values share a byte of the result."""
        whole_bytes = self.round_trip is not None or self.format.element.bits == 8
        return whole_bytes and self.recipe.scheme.block in ("row", "tensor")


def _in_lanes(lanes: int, per_row: int) -> Struct:
    return struct("InLanes", lanes, per_row=per_row)


def scaler_in_lanes(target: Quantization, lanes: int, per_row: int) -> Struct:
    """The scaler of blocks that each lie in `lanes` neighbouring lanes."""
    scope = _in_lanes(lanes, per_row)
    if target.recipe.scheme.symmetric:
        return local_scaler(target, scope)
    rule = _zero_point_rule(target)
    return struct("LocalWithZeros", target.spec.dtype, lanes, rule=rule, scope=scope)


def zeros_from_driver(target: Quantization) -> Struct:
    return struct("ZerosFromDriver", target.spec.dtype, rule=_zero_point_rule(target))


def local_scaler(target: Quantization, scope: Struct) -> Struct:
    rule = _rule(target)
    return struct("Local", rule, scope, scales=target.widest_scales, rule=rule, scope=scope)


def two_passes(
    plan: Plan, target: Quantization, count: int, slots: Struct
) -> tuple[Struct, Struct]:
    """The sink of a first pass that measures `count` blocks, and the scaler of the second."""
    if target.recipe.scheme.symmetric:
        amaxes = plan.zeros((count + 1,), UINT32)
        measure = struct("Measure", slots, amaxes=amaxes, slots=slots)
        return measure, _measured_scaler(target, amaxes, slots)
    reaches = plan.zeros((count + 1, 2), UINT32)
    rule, dtype = _zero_point_rule(target), target.spec.dtype
    return (
        struct("MeasureExtremes", reaches=reaches, slots=slots),
        struct("MeasuredWithZeros", dtype, rule=rule, count=count, reaches=reaches, slots=slots),
    )


def _measured_scaler(target: Quantization, amaxes: Buffer, slots: Struct) -> Struct:
    rule = _rule(target)
    return struct(
        "Measured",
        rule,
        slots,
        scales=target.widest_scales,
        count=amaxes.size - 1,
        amaxes=amaxes,
        rule=rule,
        slots=slots,
    )


def known_scaler(plan: Plan, target: Quantization) -> Struct:
    """The scaler of a given or a delayed scale."""
    scales = target.widest_scales
    if target.scale is None:
        return struct(
            "Delayed", scales=scales, multiplier=target.multiplier, history=target.history
        )
    count = scales.size if scales else 0
    given = plan.scalar(target.scale)
    return struct("Given", target.scale.dtype, scales=scales, count=count, given=given)


def quantizer_of(plan: Plan, target: Quantization, scaler: Struct) -> Struct:
    """All of a sink but its output, around the scaler of the widest scale."""
    recipe, element = target.recipe, target.format.element
    if target.format.scaling.has_tensor_scale:
        block = recipe.scheme.block
        scope = (
            _in_lanes(2, ceil_div(target.width, block)) if isinstance(block, int) else FROM_DRIVER
        )
        minimizes_error = recipe.scale_rule == "mse"
        scaler = struct(
            "TwoLevel",
            scaler,
            scope,
            minimizes_error,
            scales=target.parts.scales,
            outer=scaler,
            scope=scope,
        )

    rounding = struct("Nearest")
    if target.seed is not None:
        rounding = struct("Stochastic", target.seed.dtype, seed=plan.scalar(target.seed))
    encoder = _encoder(element, recipe)
    return struct(
        "Quantizer", encoder, scaler, rounding, scaler=scaler, rounding=rounding, element=encoder
    )


def sink(plan: Plan, target: Quantization, scaler: Struct) -> Struct:
    """The whole sink, around the scaler of the widest scale."""
    quantizer = quantizer_of(plan, target, scaler)
    if target.parts.data is None:
        array = target.round_trip
        return struct("RoundTrip", quantizer, target.spec.dtype, quantizer=quantizer, array=array)
    codes = code_array(target.format.element, target.parts.data, target.width)
    return struct("Encode", quantizer, quantizer=quantizer, output=codes)


def code_array(element: Element, data: Buffer, width: int) -> Struct:
    return struct(
        "CodeArray", element.bits, bytes=data, row_bytes=ceil_div(width * element.bits, 8)
    )


def _encoder(element: Element, recipe: Recipe) -> Struct:
    if element is INTEGER8:
        return struct(element.name, lowest=float(recipe.qmin), highest=float(recipe.qmax))
    if element is INTEGER4:
        return struct(element.name, zero=np.uint32(INT4_ZERO))
    return struct(element.name)


def _zero_point_rule(target: Quantization) -> Struct:
    parts, dtype = target.parts, target.spec.dtype
    return struct("ZeroPointRule", dtype, scales=parts.scales, zero_points=parts.zero_points)


def _rule(target: Quantization) -> Struct:
    return _RULES[target.format.scaling](target)


def _mx_rule(target: Quantization) -> Struct:
    element = target.format.element
    carry = mx_carry(element, target.recipe.scale_rule)
    return struct("MxRule", element.name, carry=np.uint32(carry))


def _reciprocal_rule(recipe: Recipe, largest: float) -> Struct:
    return struct(
        "ReciprocalRule",
        largest=largest,
        min_amax=abs(recipe.amax_epsilon),  # -0 would compare as the largest of all
        kept_bits=_SIGN_AND_EXPONENT if recipe.scale_rule == "pow2" else _ALL_BITS,
    )


# The rule of each widest scale.
_RULES: dict[Scaling, Callable[[Quantization], Struct]] = {
    INT8_SCALING: lambda target: struct("Int8Rule", highest=float(target.recipe.qmax)),
    INT4_SCALING: lambda target: struct("Int4Rule", target.spec.dtype),
    FP8_SCALING: lambda target: _reciprocal_rule(target.recipe, target.format.element.largest),
    MX_SCALING: _mx_rule,
    NVFP4_SCALING: lambda target: _reciprocal_rule(target.recipe, E2M1.largest * E4M3.largest),
    NF4_SCALING: lambda target: struct("Nf4Rule"),
}
