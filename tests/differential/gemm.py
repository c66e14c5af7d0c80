"""The GEMMs against float64, and the reductions in their gradients."""

import itertools
from contextlib import nullcontext
from functools import wraps

import numpy as np

import cuquant as cq
from cuquant.core.arrays import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT32,
    Spec,
    ceil_div,
    round_up,
)
from cuquant.core.formats import FORMATS, TARGET_FORMATS
from cuquant.cuda.gemm.tilings import HOPPER
from cuquant.interop import call
from cuquant.ops.gemm.expert_gradients import DOT_BY_EXPERT, SUM_BY_EXPERT
from cuquant.reference.elements import round_once
from tests.differential.activations import draw_gate_options
from tests.differential.weights import K_MULTIPLE, Weights, assert_product, product
from tests.support.activations import GATED, factors, side_columns, textbook
from tests.support.gemm import (
    A8_FORMATS,
    QUANTIZING_TILING,
    as_if_large,
    forced,
    quantized,
    quantizer,
    unfused,
)
from tests.support.helpers import DTYPES, assert_same_bits, assert_within
from tests.support.sketch import SMALL_GPU

WEIGHT_BUDGETS = {2**11: 30, 2**13: 40, 2**15: 25, 2**17: 4.5, 2**19: 0.45, 2**22: 0.05}  # values
WORK_PER_WEIGHT = 2**22  # multiplications, if that leaves room for a few tokens
MOST_TOKENS = 600
MAX_EXPERTS = 1024
QUANTIZED_SHARE, INVARIANT_SHARE, LARGE_SHARE = 0.3, 0.2, 0.25  # of the families


def _sometimes_as_if_large(check):
    """No drawn shape is large enough for the largest tilings. The simulator is too slow in them."""

    @wraps(check)
    def wrapped(case):
        is_large = case.family.chance(LARGE_SHARE) and case.backend.is_gpu
        with as_if_large() if is_large else nullcontext():
            check(case)

    return wrapped


def _weights(case):
    return Weights(case, case.in_turn(FORMATS))


def _a8_formats(case):
    """The kinds of a quantized x and its weight: mostly those of the 8-bit tensor cores."""
    family, fp8 = case.family, ("fp8_e4m3", "fp8_e4m3", "fp8_e5m2")
    if family.chance(0.2):
        return Weights(case, family.choice(list(TARGET_FORMATS))), _weights(case)
    format = family.among("int8", "mxfp4", "int4", *fp8[1:])
    if format == "int8":
        return [Weights(case, format, family.among("tensor", "row")) for _ in range(2)]
    blocks = {"mxfp4": [32], "int4": [128, "row"]}.get(format, ["tensor", "row", 128, (128, 128)])
    inputs = Weights(case, family.choice(fp8), family.among("tensor", "row", 128))
    return inputs, Weights(case, format, family.choice(blocks))


def _bound_for_codes(want, terms, x, weight):
    """FP8 accumulation is accurate to 2^-9, and inexact operands may be rounded to 16 bits."""
    lengths = np.linalg.norm(np.nan_to_num(want), axis=-1, keepdims=True)
    rounding = x.rounding(BFLOAT16) + weight.rounding(BFLOAT16) + 2.0**-22
    return 2.0**-9 * np.maximum(terms, lengths) + rounding * terms


def _with_quantized_inputs(case, experts=None):
    inputs, weights = _a8_formats(case)
    dtype, transpose = case.family.choice(DTYPES), case.family.chance(0.1)
    rows, n, k = _draw_sizes(case, experts or 1, weights.k_multiple)
    n = round_up(n, K_MULTIPLE) if transpose else n
    weight = weights.draw(
        (*[experts] * (experts is not None), n, k),
        exponent=case.draws.among(0, case.draws.uniform(-12, 12)),
    )
    n, k = (k, n) if transpose else (n, k)
    sizes = weight._replace(values=abs(weight.values))
    options = {"transpose": transpose, "dtype": dtype}
    if experts is None:
        x, function, routing = inputs.draw((rows, k)), cq.linear, []
        want, terms = (
            values @ (each.values if transpose else each.values.T)
            for values, each in ((x.values, weight), (abs(x.values), sizes))
        )
    else:
        indices, is_real = _draw_routing(case, rows, experts)
        is_read = case.draws.among(is_real.any(axis=1), is_real)
        x = inputs.draw((*is_read.shape, k))
        if x.packed.block in ("row", 128):
            x.packed.scales[...] = _nan_unless(is_read, x.packed.scales)
        function, routing = cq.moe_linear, [case.put(indices)]
        want, terms = (
            _by_expert(values, indices, each, None, BFLOAT16, transpose)[0]
            for values, each in ((x.values, weight), (abs(x.values), sizes))
        )
    out = case.out(Spec(want.shape, dtype))
    y = case.run(function, inputs.put(x), *routing, weights.put(weight), **options, out=out)
    assert_product(y, want, _bound_for_codes(want, terms, x, weight), dtype)


def _assert_invariant(case, function, y, by_token, *others, **options):
    """A few of the tokens have the same bits by themselves."""
    chosen = case.draws.numpy.permutation(len(y))[: case.draws.among(1, 3, 17)]
    alone = case.run(function, *(case.put(each[chosen]) for each in by_token), *others, **options)
    assert_same_bits(alone, y[chosen], "tokens by themselves")


def _draw_sizes(case, experts=1, k_multiple=K_MULTIPLE):
    """M, N and K."""
    draws, budget = case.draws, case.budget(WEIGHT_BUDGETS)
    units = max(budget // max(experts, 1) // k_multiple, 1)
    n, k = draws.shape(2, units, draws.randrange(2))
    n = round_up(n, draws.among(1, 1, 8, 16, 128) if units >= 128 * k else 1)
    k = min(k * k_multiple, 2**14)
    most = max(case.larger * WORK_PER_WEIGHT // max(n * k, 1), 16)
    return draws.length(min(most, draws.among(17, 70, MOST_TOKENS))), n, k


def _draw_bias(case, shape):
    dtype = case.family.choice(DTYPES)
    return case.draws.normal(shape, dtype) if case.family.chance(0.5) else None


@_sometimes_as_if_large
def linear(case):
    if case.family.chance(QUANTIZED_SHARE):
        _with_quantized_inputs(case)
        return
    family, draws, weights = case.family, case.draws, _weights(case)
    dtype, transpose = case.mma_dtype(), family.chance(0.35)
    result_dtype = family.among(dtype, FLOAT32)
    rows, n, k = _draw_sizes(case, 1, weights.k_multiple)
    weight = weights.draw((n, k), extreme_for=dtype)
    matrix = weight.values if transpose else weight.values.T
    batch = draws.divisor(rows)
    leading = draws.among((rows,), (batch, rows // batch), () if rows == 1 else (rows,))
    x, bias = draws.normal((*leading, len(matrix)), dtype), _draw_bias(case, matrix.shape[1:])
    is_invariant = family.chance(INVARIANT_SHARE)
    want, bound = product(x, matrix, bias, weight.rounding(dtype), weight.is_tame, is_invariant)

    placed, options = weights.put(weight), {"dtype": result_dtype}
    function, operands = cq.linear, (case.put(x), placed, case.put(bias))
    if is_invariant or bias is not None or draws.chance(0.4):
        options |= {"transpose": transpose, "batch_invariant": is_invariant}
    elif draws.chance(0.5):
        function, operands = cq.matmul, (operands[0], placed if transpose else placed.T)
    else:
        x, want, bound = (
            each.swapaxes(-1, -2) if x.ndim > 1 else each for each in (x, want, bound)
        )
        function, operands = cq.matmul, (placed.T if transpose else placed, case.put(x))
    y = case.run(function, *operands, **options, out=case.out(Spec(want.shape, result_dtype)))
    assert_product(y, want, bound, result_dtype)
    if is_invariant and x.ndim > 1:
        _assert_invariant(case, cq.linear, y, [x], *operands[1:], **options)


@_sometimes_as_if_large
def plain_linear(case):
    family, draws = case.family, case.draws
    dtype, transpose = case.mma_dtype(), family.chance(0.3)
    result_dtype, is_invariant = family.among(dtype, FLOAT32), family.chance(INVARIANT_SHARE)
    rows, n, k = _draw_sizes(case)
    weight = draws.normal((n, k), dtype)
    matrix = (weight if transpose else weight.T).astype(FLOAT64)
    x, bias = draws.normal((rows, len(matrix)), dtype), _draw_bias(case, matrix.shape[1:])
    want, bound = product(x, matrix, bias, 0, True, is_invariant)
    operands = [*map(case.put, (x, weight, bias))]
    options = {"transpose": transpose, "dtype": result_dtype, "batch_invariant": is_invariant}
    y = case.run(cq.linear, *operands, **options, out=case.out(Spec(want.shape, result_dtype)))
    assert_product(y, want, bound, result_dtype)
    if is_invariant:
        _assert_invariant(case, cq.linear, y, [x], *operands[1:], **options)


@_sometimes_as_if_large
def gated_linear(case):
    """Within what the activation may give, for any rounding that the GEMM is allowed."""
    family, draws = case.family, case.draws
    dtype, transpose = case.mma_dtype(), family.chance(0.15)
    result_dtype, name = family.among(dtype, dtype, FLOAT32), family.choice(GATED)
    kind = family.weighted({"packed": 5, "plain": 2, "quantized x": 3})
    inputs, weights = _a8_formats(case) if kind == "quantized x" else (None, _weights(case))
    rows, n, k = _draw_sizes(case, 1, K_MULTIPLE if kind == "plain" else weights.k_multiple)
    interleave = family.among(0, 0, 0, 1, 1, 8)
    n = round_up(n, K_MULTIPLE if transpose else 2 * max(interleave, 1))
    bias = _draw_bias(case, (k if transpose else n,))
    if kind == "quantized x":
        x, weight = inputs.draw((rows, n if transpose else k)), weights.draw((n, k))
        matrix, addend = (
            weight.values if transpose else weight.values.T,
            0 if bias is None else bias,
        )
        both, terms = x.values @ matrix, abs(x.values) @ abs(matrix)
        bound = _bound_for_codes(both, terms, x, weight) + 2.0**-23 * abs(np.float64(addend))
        both, operands = both + np.float64(addend), (inputs.put(x), weights.put(weight))
    else:
        x = draws.normal((rows, n if transpose else k), dtype)
        if kind == "plain":
            values = draws.normal((n, k), dtype, 0.1)
            placed, values, rounding = case.put(values), values.astype(FLOAT64), 0
        else:
            weight = weights.draw((n, k))
            placed, values, rounding = weights.put(weight), weight.values, weight.rounding(dtype)
        both, bound = product(x, values if transpose else values.T, bias, rounding, False, False)
        operands = case.put(x), placed
    options = draw_gate_options(draws, name)
    want, radius = _hidden_values(
        name, both, bound, result_dtype, options | {"interleave": interleave}
    )
    activation, _, form = name.partition("-")
    y = case.run(
        cq.linear,
        *operands,
        case.put(bias),
        activation=activation,
        interleave=interleave,
        activation_options=options | ({"approximate": False} if form else {}),
        transpose=transpose,
        dtype=result_dtype,
        out=case.out(Spec(want.shape, result_dtype)),
    )
    assert_product(y, want, radius, result_dtype)


def _draw_experts(case):
    return case.draws.length(case.draws.weighted({8: 70, 40: 25, 256: 4, MAX_EXPERTS * 8 // 9: 1}))


def _draw_routing(case, assignments, experts):
    """Indices that are even or skewed and may skip slots, and which slots are real."""
    draws, dtype = case.draws, case.family.among(INT32, INT64, UINT32)
    slots = draws.among(1, 2, 4, 4, 8, draws.length(12))
    shape = (ceil_div(assignments, max(slots, 1)), slots)
    shares = draws.numpy.dirichlet([draws.among(0.05, 0.5, 50)] * max(experts, 1))
    indices = draws.numpy.choice(len(shares), shape, p=shares)
    padding = draws.numpy.choice([-1, -1, experts, 2**31 - 1, -(2**31), 2**32 + 2**31], shape)
    is_skipped = draws.numpy.random(draws.among(shape, (shape[0], 1))) < draws.among(0, 0, 0.2, 0.9)
    indices = np.where(is_skipped, padding, indices).astype(dtype)
    return indices, (indices >= 0) & (indices < experts)


def _nan_unless(is_read, array):
    """Padding may hold anything."""
    is_read = is_read.reshape(is_read.shape + (1,) * (array.ndim - is_read.ndim))
    return np.where(is_read, array, array.dtype.type(np.nan))


def _draw_rows(case, is_real, width, dtype, by_slot):
    """A row for each slot, or for each token."""
    is_read = is_real if by_slot else is_real.any(axis=1)
    return _nan_unless(is_read, case.draws.normal((*is_read.shape, width), dtype))


def _by_expert(x, indices, weight, bias, dtype, transpose=False, is_invariant=False):
    """`product` for each slot, and zeros for those that are skipped."""
    matrices = weight.values if transpose else weight.values.swapaxes(1, 2)
    rows = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*indices.shape, x.shape[-1]))
    want, bound = np.zeros((2, *indices.shape, matrices.shape[2]))
    rounding = weight.rounding(dtype)
    for expert in np.intersect1d(indices, np.arange(len(matrices))):
        chosen, own_bias = indices == expert, None if bias is None else bias[expert]
        want[chosen], bound[chosen] = product(
            rows[chosen], matrices[expert], own_bias, rounding, weight.is_tame, is_invariant
        )
    return want, bound


def moe_linear(case):
    if case.family.chance(QUANTIZED_SHARE):
        _with_quantized_inputs(case, _draw_experts(case))
        return
    family, weights, experts = case.family, _weights(case), _draw_experts(case)
    dtype, transpose = case.mma_dtype(), family.chance(0.35)
    result_dtype = family.among(dtype, FLOAT32)
    assignments, n, k = _draw_sizes(case, experts, weights.k_multiple)
    weight = weights.draw((experts, n, k), extreme_for=dtype)
    n, k = (k, n) if transpose else (n, k)
    indices, is_real = _draw_routing(case, assignments, experts)
    x = _draw_rows(case, is_real, k, dtype, by_slot=case.draws.chance(0.5))
    bias = _draw_bias(case, (experts, n))
    is_invariant = family.chance(INVARIANT_SHARE)
    want, bound = _by_expert(x, indices, weight, bias, dtype, transpose, is_invariant)

    operands = case.put(x), case.put(indices), weights.put(weight), case.put(bias)
    out = case.out(Spec(want.shape, result_dtype))
    options = {"transpose": transpose, "dtype": result_dtype, "batch_invariant": is_invariant}
    y = case.run(cq.moe_linear, *operands, **options, out=out)
    assert_product(y, want, bound, result_dtype)
    assert not y[~is_real].view(UINT8).any(), "a skipped slot is not +0"
    if is_invariant:
        _assert_invariant(case, cq.moe_linear, y, [x, indices], *operands[2:], **options)


def _hidden_values(name, both, bound, dtype, options):
    """The middle and the radius of what the gate may give, if its input is within `bound`.

    That input is rounded to `dtype`, and so is its result, so the radius is often 0.
    """
    low, middle, high = (round_once(both + side * bound, dtype) for side in (-1, 0, 1))
    is_a = np.isin(
        np.arange(both.shape[-1]), side_columns(both.shape[-1], options["interleave"])[0]
    )
    extremes = []
    for a, b in itertools.product((low, middle, high), (low, high)):
        x = np.where(is_a, a, b)
        y = textbook(name, x, **options)
        error = 2e-5 * np.abs(y) + 1e-6 * factors(name, x, **options)
        extremes += [y - error, y + error]
    least, most = (
        round_once(pick(extremes, axis=0), dtype).astype(FLOAT64) for pick in (np.min, np.max)
    )
    return (least + most) / 2, (most - least) / 2


def quantizing_moe(case):
    """It has the bits of a layer whose quantizers are launches of their own."""
    family, draws, experts = case.family, case.draws, _draw_experts(case)
    in_epilogue = family.chance(0.4)
    kinds = ("-128",) if in_epilogue else ("-128", "-row")
    inputs, name = family.choice([formats for formats in A8_FORMATS if formats[0].endswith(kinds)])
    dtype, interleave = family.choice(DTYPES), family.among(0, 0, 1, 1, 8)
    assignments, hidden, k = _draw_sizes(case, 3 * experts)
    hidden = round_up(hidden, K_MULTIPLE)
    k = min(k, round_up(max(WEIGHT_BUDGETS) // max(experts * hidden, 1), K_MULTIPLE))
    shapes = (2 * hidden, k), (k, hidden)
    weights = [quantized(name, draws.normal((experts, *shape), FLOAT32, 0.1)) for shape in shapes]
    indices, is_real = _draw_routing(case, assignments, experts)
    x = _draw_rows(case, is_real, k, dtype, by_slot=False)
    if draws.chance(0.2):
        x = draws.sprinkled(x, np.nan, np.inf, 0.0)
    routing, bias = draws.normal(indices.shape, FLOAT32), _draw_bias(case, (experts, 2 * hidden))

    operands = [*map(case.put, (x, indices, routing, *weights, bias))]
    options = {"interleave": interleave, "quantize_inputs": quantizer(inputs)}
    options["batch_invariant"] = family.chance(0.5)  # which sorts however few the tokens
    # The planner keeps the tiling whose epilogue quantizes for larger layers than these.
    is_hopper = getattr(case.backend, "device", SMALL_GPU).architecture == HOPPER
    with forced(QUANTIZING_TILING) if in_epilogue and is_hopper else nullcontext():
        y = case.run(cq.moe, *operands, **options, out=case.out(x))
        with unfused():
            assert_same_bits(y, case.run(cq.moe, *operands, **options))


def moe(case):
    family, draws, weights, experts = case.family, case.draws, _weights(case), _draw_experts(case)
    dtype = case.mma_dtype()
    name, multiple = family.choice(GATED), weights.k_multiple
    experts = min(experts, max(WEIGHT_BUDGETS) // multiple**2)
    assignments, hidden, k = _draw_sizes(case, 3 * experts, multiple)
    hidden = round_up(hidden, multiple)
    k = min(k, round_up(max(WEIGHT_BUDGETS) // max(experts * hidden, 1), multiple))
    interleave = family.among(0, 0, 1, 1, 2, 4, 8, 16, 32, draws.divisor(hidden))
    options = draw_gate_options(draws, name)
    gate_up = weights.draw((experts, 2 * hidden, k))
    down = weights.draw((experts, k, hidden))
    biases = [_draw_bias(case, (experts, width)) for width in (2 * hidden, k)]
    indices, is_real = _draw_routing(case, assignments, experts)
    x = _draw_rows(case, is_real, k, dtype, by_slot=False)
    routing = draws.normal(indices.shape, family.choice(DTYPES), 0.5)

    both, bound = _by_expert(x, indices, gate_up, biases[0], dtype)
    values, radius = _hidden_values(name, both, bound, dtype, options | {"interleave": interleave})
    slots, bound = _by_expert(values, indices, down._replace(is_tame=False), biases[1], dtype)
    bound += _by_expert(radius, indices, down._replace(values=abs(down.values)), None, dtype)[0]
    shares = routing.astype(FLOAT64)[..., None]
    bound += (indices.shape[1] + 1) * 2.0**-24 * np.abs(slots)

    activation, _, form = name.partition("-")
    y = case.run(
        cq.moe,
        *map(case.put, (x, indices, _nan_unless(is_real, routing))),
        *map(weights.put, (gate_up, down)),
        *map(case.put, biases),
        activation=activation,
        interleave=interleave,
        activation_options=options | ({"approximate": False} if form else {}),
        out=case.out(x),
    )
    assert_product(y, (slots * shares).sum(axis=1), (bound * abs(shares)).sum(axis=1), dtype)


def expert_gradients(case):
    family, draws, experts = case.family, case.draws, case.draws.length(12)
    assignments, width = draws.shape(2, min(case.budget(), 2**16))
    indices, is_real = _draw_routing(case, assignments, experts)
    by_slot, (grad_dtype, dtype) = draws.chance(0.5), family.choices(DTYPES, k=2)
    grad = _draw_rows(case, is_real, min(width, 1100), grad_dtype, by_slot)
    shares = draws.normal(indices.shape, dtype) if draws.chance(0.5) else None
    bias = draws.normal((experts, grad.shape[-1]), dtype)

    def by_expert(op, options, *operands):
        return call(op, options, operands)[0]

    for op, options, last in ((SUM_BY_EXPERT, experts, shares), (DOT_BY_EXPERT, None, bias)):
        got = case.run(by_expert, op, options, *map(case.put, (grad, indices, last)))
        want = by_expert(op, options, grad, indices, last).astype(FLOAT64)
        size = by_expert(op, options, abs(grad), indices, None if last is None else abs(last))
        assert_within(got, want, 2**-20 * size, op.name)
