"""Random quantizers, and the ops that are exact: they must give the bits of the reference."""

from math import prod

import numpy as np

import cuquant as cq
from cuquant.core.arrays import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT32,
    UINT64,
    ceil_div,
)
from cuquant.core.formats import FORMATS, TARGET_FORMATS
from cuquant.cuda.elementwise.drivers import PATCH_ROWS
from cuquant.cuda.on_chip import around_axis
from tests.differential.draws import RANKS
from tests.support.backends import BACKENDS
from tests.support.helpers import DTYPES, assert_same_bits, assert_same_parts
from tests.support.k_quants import K_QUANTS, random_k_quant

SPARE_PATCHES = 6
MOST_EMBEDDED_VALUES = 2**24


def _wastes_patches(matrices, rows, width):
    """Tiles and columns take a block of threads for each patch, which the simulator feels."""
    patches = matrices * ceil_div(rows, PATCH_ROWS) * ceil_div(width, PATCH_ROWS)
    return patches > SPARE_PATCHES + 4 * matrices * rows * width / PATCH_ROWS**2


def draw_block(draws, format):
    """Each kind of block is as likely as another, however many sizes it has."""
    blocks = FORMATS[format].blocks
    kind = draws.choice(list(dict.fromkeys(map(type, blocks))))
    return draws.choice([block for block in blocks if type(block) is kind])


class Quantizing:
    """A family's quantizer. Each case draws the axis, and the values of its operands."""

    def __init__(self, case, name=None, stores_codes=True):
        self._case, family = case, case.family
        name = name or family.choice(list(TARGET_FORMATS))
        format, block = FORMATS[name], draw_block(family, name)
        takes, is_tiled = format.scaling.options, isinstance(block, tuple)
        self.is_delayed = format.scaling.may_be_delayed and family.chance(0.2)
        self._is_columnwise = not self.is_delayed and family.chance(0.25)
        self._options = options = {"format": name}
        self._operand_dtypes = dtypes = {}
        if self.is_delayed:
            return
        options["block"] = block
        has_one_scale = block == "tensor" or format.scaling.has_tensor_scale
        if "scale" in takes and has_one_scale and family.chance(0.25):
            dtypes["scale"] = family.among(FLOAT32, FLOAT64, *DTYPES)
        else:
            rules = [rule for rule in format.scale_rules if not (rule == "mse" and is_tiled)]
            options["scale_rule"] = family.choice(rules)
            if "row_scaled" in takes and not is_tiled:
                options["row_scaled"] = family.chance(0.3)
            if "amax_epsilon" in takes:
                options["amax_epsilon"] = case.draws.among(0.0, 0.0, 1e-4, 30.0)
        if "rounding" in takes and options.get("scale_rule") != "mse" and family.chance(0.2):
            options["rounding"] = "stochastic"
            dtypes["seed"] = family.among(UINT64, UINT64, INT64, UINT32, INT32)
        if "groups" in takes and not (is_tiled or self._is_columnwise) and family.chance(0.2):
            dtypes["groups"] = family.among(INT64, INT64, INT32, UINT32)
        if "symmetric" in takes:
            options["symmetric"] = family.chance(0.5)
        if "qmax" in takes and case.draws.chance(0.3):
            most = 127 if stores_codes else case.draws.among(127, 2**24 - 1)
            options |= {
                "qmin": -case.draws.randint(0, most + 1),
                "qmax": case.draws.randint(1, most),
            }

    def suits(self, shape):
        """Draws the axis for `shape`, and tells whether to go on with the two."""
        rank = len(shape)
        axis = self._case.draws.randrange(-rank, rank) if self._is_columnwise and rank else -1
        self._axis, self._rows = axis, shape[0] if shape else 0
        if "groups" in self._operand_dtypes:
            return rank == 2
        if self._is_columnwise and rank:
            before, length, after = around_axis(shape, axis)
            if _wastes_patches(before, length, after):
                return False
        if isinstance(self._options.get("block"), tuple):
            if rank < 2:
                return False
            *batch, rows = np.delete(shape, axis).tolist()
            return not _wastes_patches(prod(batch), rows, shape[axis])
        return True

    def pair(self):
        """The same quantizer for the back end and for the host, once `suits` has agreed."""
        case = self._case
        if self.is_delayed:
            return self._delayed_pair()
        ours, theirs = {}, {}
        for name, dtype in self._operand_dtypes.items():
            values = np.asarray(getattr(self, f"_draw_{name}")(case.draws, dtype), dtype)
            theirs[name] = values.astype(FLOAT32) if name == "scale" else values
            ours[name] = case.put(values) if case.draws.chance(0.6) else theirs[name]
        return [cq.Quantizer(**self._options, axis=self._axis, **each) for each in (ours, theirs)]

    def _draw_scale(self, draws, dtype):
        return 2.0 ** draws.uniform(-12, 6)

    def _draw_seed(self, draws, dtype):
        return draws.randint(0, np.iinfo(dtype).max)

    def _draw_groups(self, draws, dtype):
        """Some are empty or negative, and they end before the last row or after it."""
        groups = draws.among(1, 2, 3, 8, 33, 300)
        counts = draws.numpy.multinomial(self._rows, draws.numpy.dirichlet([0.5] * groups))
        if draws.chance(0.5):
            counts = draws.sprinkled(
                counts, 0, 1, self._rows, np.iinfo(dtype).max, np.iinfo(dtype).min
            )
        return counts

    def _delayed_pair(self):
        case, draws = self._case, self._case.draws
        settings = {
            "history": max(draws.length(3000), 1),
            "margin": draws.among(0, 0, 1, 32),
            "algorithm": draws.among("max", "most_recent"),
        }
        ours, theirs = (cq.DelayedScaling(**self._options, **settings) for _ in range(2))
        for _ in range(draws.randint(0, 3)):
            earlier = draws.any_values((8,), FLOAT32)
            cq.quantize(case.put(earlier), ours)
            cq.quantize(earlier, theirs)
            ours.update()
            theirs.update()
        return ours, theirs


def draw_shape(case, quantizing=None, axis=-1, ranks=RANKS, adjust=lambda shape: shape):
    """A shape that `quantizing`, if any, suits. `adjust` fits it to an op's own rules first."""
    while True:
        rank, budget = case.draws.weighted(ranks), case.budget()
        if rank >= -axis or axis == -1:
            shape = adjust(case.draws.shape(rank, budget, axis))
            if prod(shape) <= 4 * budget and (not quantizing or quantizing.suits(shape)):
                return shape


def assert_same_state(ours, theirs):
    if isinstance(ours, cq.DelayedScaling):
        assert_same_bits(ours.amax_history, theirs.amax_history, "amax_history")
        assert_same_bits(ours.scale, theirs.scale, "scale")


def check_fusion(case, quantizing, unfused, function, *arguments, **options):
    """With `quantize=`, the call gives the bytes of quantizing `unfused`, its results without."""
    values, *others = unfused if isinstance(unfused, list) else [unfused]
    ours, theirs = quantizing.pair()
    want = cq.quantize(values, theirs)
    fused = case.run(function, *arguments, **options, quantize=ours, out=case.out(want))
    got, *fused_others = fused if others else [fused]
    assert_same_parts(got, want)
    for fused_other, other in zip(fused_others, others, strict=True):
        assert_same_bits(fused_other, other, "a further result")
    assert_same_state(ours, theirs)


def _operands(case, stores_codes=True):
    quantizing = Quantizing(case, case.in_turn(TARGET_FORMATS), stores_codes)
    dtype = case.family.choice(DTYPES)
    return case.draws.any_values(draw_shape(case, quantizing), dtype), *quantizing.pair()


def quantize(case):
    x, ours, theirs = _operands(case)
    want = cq.quantize(x, theirs)
    assert_same_parts(case.run(cq.quantize, case.put(x), ours, out=case.out(want)), want)
    assert_same_state(ours, theirs)


def fake_quantize(case):
    x, ours, theirs = _operands(case, stores_codes=False)
    placed = case.put(x)
    got = case.run(cq.fake_quantize, placed, ours, out=case.out(x, placed))
    assert_same_bits(got, cq.fake_quantize(x, theirs))
    assert_same_state(ours, theirs)


def _draw_k_quant(case, format, ndim):
    (block,) = FORMATS[format].blocks
    *leading, blocks = case.draws.shape(ndim, max(case.budget() // block, 1))
    shape = (*leading, blocks * block)
    return random_k_quant(case.draws.numpy, format, shape, exact_terms=False)


def dequantize(case):
    dtype = case.family.among(None, *DTYPES)
    if case.family.chance(0.2):
        q = _draw_k_quant(case, case.family.choice(K_QUANTS), case.draws.among(1, 2, 3))
        q = q.mT if q.ndim > 1 and case.draws.chance(0.3) else q
    else:
        x, _, theirs = _operands(case)
        q = cq.quantize(x, theirs)
    if case.draws.chance(0.3):  # codes and scales that no quantizer of ours would give
        for part in (q.data, q.scales):
            part[...] = case.draws.bits(part.shape, part.dtype)
    want = cq.dequantize(q, dtype)
    assert_same_bits(case.run(cq.dequantize, case.put(q), dtype, out=case.out(want)), want)


def embedding(case):
    draws, family = case.draws, case.family
    format = case.in_turn([*FORMATS, None])
    dtype, index_dtype = family.among(None, *DTYPES), family.among("i4", "i8", "u4", "u8")
    table = draws.any_values(draws.shape(2, case.budget()), family.choice(DTYPES))
    if format in K_QUANTS:
        table = _draw_k_quant(case, format, 2)
    elif format is not None:
        options = {"block": family.choice(FORMATS[format].blocks)}
        if format == "int4":
            options["symmetric"] = family.chance(0.5)
        if format == "nvfp4" and options["block"] == 16:
            options["row_scaled"] = family.chance(0.5)
        table = cq.quantize(table, format, **options)
    rows, width = table.shape
    shape = draws.shape(draws.among(0, 1, 1, 2, 3), max(case.budget() // max(width, 1), 1))
    while prod(shape) * width > MOST_EMBEDDED_VALUES:  # a narrow shape may exceed its budget
        shape = tuple(ceil_div(length, 2) if length == max(shape) else length for length in shape)
    indices = draws.numpy.integers(0, max(rows, 1), shape if rows else (0,), index_dtype)
    want = cq.embedding(indices, table, dtype=dtype)
    if draws.chance(0.8):
        if case.backend is not BACKENDS["reference"] and draws.chance(0.3):
            limits = np.iinfo(index_dtype)
            indices = draws.sprinkled(indices, rows, limits.max, limits.min or rows)
            want[(indices < 0) | (indices >= rows)] = np.nan
        indices = case.put(indices)
    got = case.run(cq.embedding, indices, case.put(table), dtype=dtype, out=case.out(want))
    is_nan = np.isnan(want)  # converting a plain table need not keep a NaN's payload
    assert (np.isnan(got) == is_nan).all(), "NaN in other places"
    assert_same_bits(got[~is_nan], want[~is_nan])


def prune(case):
    draws, dtype = case.draws, case.family.choice(DTYPES)
    x = draws.any_values(draw_shape(case), dtype)
    lengths = [draws.among(length, length, 1) for length in x.shape]
    mask = draws.numpy.choice([0, 0, 1, 128], lengths[draws.among(0, draws.randint(0, x.ndim)) :])
    mask, placed = np.asarray(mask).astype(draws.among(BOOL, UINT8)), case.put(x)
    got = case.run(cq.prune, placed, case.put(mask), out=case.out(x, placed))
    assert_same_bits(got, cq.prune(x, mask))


def swizzle_scales(case):
    scales = case.draws.bits(case.draws.shape(2, min(case.budget(), 2**13)), UINT8)
    assert_same_bits(case.run(cq.swizzle_scales, case.put(scales)), cq.swizzle_scales(scales))
