"""Random weights of any format, their exact values, and the bounds of products with them."""

from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8
from cuquant.core.formats import FORMATS, INT4_ZERO, Scheme
from tests.differential.quantizers import draw_block
from tests.support.helpers import DTYPES, assert_within, ulp
from tests.support.k_quants import d_and_dmin, enlarge_blocks, random_k_quant

K_MULTIPLE = 32
FLOAT32_MAX = float(np.finfo(FLOAT32).max)
FLOAT32_TINY = 2.0**-126
# Limits that docs/matmul.md states.
LARGEST_SCALE = float(ml_dtypes.finfo(BFLOAT16).max)
LARGEST_INVARIANT_FLOAT16_SUM = 2.0**115


class Weight(NamedTuple):
    packed: cq.QuantizedArray
    values: np.ndarray  # in float64
    is_tame: bool  # its scales are alike, so that a product's errors mostly cancel

    def rounding(self, dtype):
        """The relative error that each value may take on its way into a product with `dtype`."""
        scaling, tensor_scale = FORMATS[self.packed.format].scaling, self.packed.tensor_scale
        if scaling.byte_type and (tensor_scale is None or not tensor_scale.ndim):
            return 0.0 if tensor_scale is None else 2.0**-24
        limits = ml_dtypes.finfo(dtype)
        steps = np.frexp(np.nan_to_num(self.values))[0] * 2 ** (limits.nmant + 1)
        return 0.0 if (steps == np.rint(steps)).all() else 2 * float(limits.eps)


class Weights:
    """A family's kind of weight."""

    def __init__(self, case, format, block=None):
        self._case, self._format, family = case, FORMATS[format], case.family
        takes, block = self._format.scaling.options, block or draw_block(family, format)
        row_scaled = "row_scaled" in takes and not isinstance(block, tuple) and family.chance(0.5)
        symmetric = "symmetric" not in takes or family.chance(0.5)
        self._scheme = Scheme(format, block, row_scaled=row_scaled, symmetric=symmetric)
        self._scale_dtype = family.choice(DTYPES)
        self.k_multiple = block if self._format.is_k_quant else K_MULTIPLE

    def draw(self, shape, extreme_for=None, exponent=0):
        """A product with unit values is about 2^exponent.

        Given the dtype of x as `extreme_for`, scales may instead be any that it can meet.
        """
        draws, format, scheme = self._case.draws, self._format, self._scheme
        if format.is_k_quant:
            size = 2.0**exponent / np.sqrt(max(shape[-1], 1))
            packed = random_k_quant(draws.numpy, format.name, shape, size)
            is_tame = extreme_for is None or not draws.chance(0.3)
            if not is_tame:
                chances = draws.numpy.random(d_and_dmin(packed).shape[:-1])
                enlarge_blocks(draws.numpy, packed, chances < draws.among(0.01, 0.2, 1))
            return Weight(packed, cq.dequantize(packed, FLOAT32).astype(FLOAT64), is_tame)
        specs = scheme.parts(shape, None, self._scale_dtype)
        size = exponent + np.log2(4 / format.element.largest / np.sqrt(max(shape[-1], 1)))
        spread, is_dyadic = 1.5, draws.chance(0.5)
        if extreme_for is not None and draws.chance(0.3):
            size, spread = draws.among((draws.uniform(-60, 60), 1.5), (size, 12), (0, 140))

        draw_scales = partial(_scales, draws, is_dyadic, extreme_for == BFLOAT16)
        tensor_scale = None
        if specs.tensor_scale:
            offset = draws.uniform(-4, 7)  # of the scales under it
            tensor_scale = draw_scales(specs.tensor_scale, size - offset, 1.5)
            size = offset
        storage = getattr(ml_dtypes, format.scaling.byte_type or "", specs.scales.dtype)
        scales = draw_scales(specs.scales._replace(dtype=storage), size, spread)
        zero_points = specs.zero_points and draws.bits(*specs.zero_points) & UINT8.type(15)
        packed = cq.QuantizedArray(
            self._codes(specs.data),
            scales.view(specs.scales.dtype),
            format.name,
            block=scheme.block,
            tensor_scale=tensor_scale,
            zero_points=zero_points,
        )

        def spread_out(part, block=scheme.block):
            return _under_each_value(part.astype(FLOAT64), block, shape)

        values = packed.elements().astype(FLOAT64)
        if zero_points is not None:
            values += INT4_ZERO - spread_out(zero_points)
        values *= spread_out(scales)
        if tensor_scale is not None:
            values *= spread_out(tensor_scale, "row")
        return Weight(packed, values, spread < 2)

    def _codes(self, spec):
        draws, element = self._case.draws, self._format.element
        codes = draws.bits(*spec)
        if element.bits == 8 and spec.dtype == UINT8:
            is_finite = np.isfinite(np.arange(256, dtype=UINT8).view(element.dtype))
            codes = np.where(is_finite, np.arange(256), 0).astype(UINT8)[codes]
            if draws.chance(0.1):
                codes = draws.sprinkled(codes, 0x7F, 0xFF)
        return codes

    def put(self, weight):
        """One scale for the whole tensor may stay on the host."""
        case = self._case
        return weight.packed.map(
            lambda part: case.put(part) if part.ndim or case.draws.chance(0.5) else part
        )


def _scales(draws, is_dyadic, meet_bfloat16, spec, size, spread):
    """Within 2^spread of 2^size, as far as the dtype reaches. Rarely zero or NaN."""
    exponents = size + draws.numpy.uniform(-spread, spread, spec.shape)
    limits = ml_dtypes.finfo(spec.dtype)
    scales = np.exp2(np.rint(exponents) if is_dyadic else exponents)
    scales = np.asarray(np.clip(scales, float(limits.smallest_subnormal), float(limits.max)))
    if meet_bfloat16:
        scales = np.asarray(np.minimum(scales, LARGEST_SCALE))
        scales = np.where(scales < FLOAT32_TINY, scales.astype(BFLOAT16).astype(FLOAT64), scales)
    if draws.chance(0.1 if scales.size > 1 else 0.02):
        scales = draws.sprinkled(scales, np.nan, 0.0 if limits.min < 0 else np.nan)
    return scales.astype(spec.dtype)


def _under_each_value(scales, block, shape):
    if isinstance(block, str):
        return scales
    rows, columns = block if isinstance(block, tuple) else (1, block)
    return scales[..., np.arange(shape[-2]) // rows, :][..., np.arange(shape[-1]) // columns]


def product(x, matrix, bias, rounding, is_tame=True, is_invariant=False):
    """`x @ matrix + bias` in float64, and how far a float32 sum may be from that."""
    has_less_room = is_invariant and x.dtype == FLOAT16
    largest_sum = LARGEST_INVARIANT_FLOAT16_SUM if has_less_room else FLOAT32_MAX / 2
    x, bias = x.astype(FLOAT64), 0.0 if bias is None else bias.astype(FLOAT64)
    depth, magnitudes = x.shape[-1], np.abs(matrix)
    terms = np.abs(x) @ magnitudes
    summing = min(depth * 2.0**-24, 2.0**-17) if is_tame else depth * 2.0**-24
    bound = summing * (terms + np.abs(bias)) + rounding * terms
    # Nothing is promised where float32 underflows or overflows.
    bound += FLOAT32_TINY * (depth + np.abs(x).sum(axis=-1, keepdims=True))
    overflows = (terms > largest_sum) | (magnitudes * (1 + rounding) > FLOAT32_MAX).any(axis=0)
    return x @ matrix + bias, np.where(overflows, np.inf, bound)


def assert_product(got, want, bound, dtype):
    """`got` is a sum within `bound` of `want`, rounded to `dtype`."""
    assert (got.shape, got.dtype) == (want.shape, dtype)
    is_free = np.isinf(bound) & ~np.isnan(want)
    may_overflow = np.abs(want) + bound >= float(ml_dtypes.finfo(dtype).max)
    excused = is_free | (np.isinf(got) & may_overflow & (want * np.sign(got) + bound > 0))
    rounding = ulp(np.abs(want) + bound, dtype)  # of the sum as computed
    assert_within(got, np.where(excused, got.astype(FLOAT64), want), bound + rounding)
