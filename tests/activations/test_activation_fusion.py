"""`quantize=` on an activation gives the bytes of quantizing its result, in one kernel."""

import itertools

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32
from cuquant.cuda.elementwise.drivers import MAX_CLUSTER, MAX_THREADS, TEAM_THREADS, VECTOR
from tests.support.activations import GATED, NAMES, operands, result_shape, run
from tests.support.helpers import (
    DTYPES,
    assert_same_bits,
    assert_same_parts,
    case_id,
    host,
    pairwise,
)
from tests.support.quantizers import QUANTIZERS
from tests.support.sketch import Planner

DELAYED = {"format": "fp8_e4m3", "history": 2}
GROUPS = [3, 0, 20, 9]  # of 37 rows
MORE_QUANTIZERS = [
    DELAYED,
    {"format": "mxfp8", "axis": 0},
    {"format": "nvfp4", "axis": 0},
    {"format": "int8", "block": "row", "axis": 0},
    *({"format": name, "groups": GROUPS} for name in ("fp8_e4m3", "nvfp4", "mxfp8")),
]


def make(options):
    return cq.DelayedScaling(**options) if options is DELAYED else cq.Quantizer(**options)


def check(backend, name, backward, quantizer, layout=(128, 0), dtype=BFLOAT16, extras=""):
    """`extras` has "s" for a row scale and its gradient, and "d" for the dense gradient."""
    width, interleave = layout
    x, grad, row_scale = operands(name, (37, width), dtype)
    x *= np.exp2(np.arange(37) % 5 - 3)[:, None].astype(dtype)
    x, grad, row_scale = map(backend.put, (x, grad if backward else None, row_scale))
    options = {"interleave": interleave} if name in GATED else {}
    if "s" in extras:
        options["row_scale"] = row_scale
    if backward:
        options |= {"return_dense": "d" in extras, "return_scale_grad": "s" in extras}

    def results(stale_byte, **more):
        backend.dirty(stale_byte)
        found = run(name, x, grad, **options, **more)
        return found if isinstance(found, tuple) else (found,)

    ours, theirs = make(quantizer), make(quantizer)
    values, *others = results(0)
    want = cq.quantize(host(values), theirs)
    got, *fused_others = results(0xFF, quantize=ours)
    assert_same_parts(got, want)
    for fused, plain in zip(fused_others, others, strict=True):
        assert_same_bits(fused, plain)
    if quantizer is DELAYED:
        assert_same_bits(ours.amax_history, theirs.amax_history)


def options_of(format, **options):
    return {"format": format, **options}


# Each driver, and each way out of fusion, under the sources that stress it most.
@pytest.mark.parametrize(
    "case",
    [
        ("gelu", False, options_of("mxfp4"), (23, 0)),
        ("swiglu", False, options_of("mxfp8")),
        ("swiglu", False, options_of("fp8_e4m3", block="row"), (1032, 8)),
        ("swiglu", False, options_of("mxfp8", axis=0)),
        ("swiglu", False, options_of("int8", block=(16, 64)), (24, 3)),
        ("clamped_swiglu", False, options_of("nvfp4", groups=GROUPS), (96, 1), FLOAT16, "s"),
        ("gelu", True, DELAYED, (136, 0), BFLOAT16, "d"),
        ("gelu", True, options_of("mxfp8", axis=0), (136, 0), FLOAT32, "s"),
        ("gelu", True, options_of("fp8_e4m3", block=(128, 128)), (136, 0), BFLOAT16, "s"),
        ("swiglu", True, options_of("mxfp4", rounding="stochastic", seed=3)),
        ("swiglu", True, options_of("int8", scale=0.1, rounding="stochastic", seed=3), (23, 0)),
        ("swiglu", True, options_of("mxfp8"), (48, 0)),
        ("swiglu", True, options_of("mxfp8", groups=GROUPS), (160, 32), BFLOAT16, "sd"),
        ("swiglu", True, options_of("fp8_e4m3", block="row"), (520, 0), BFLOAT16, "s"),
        ("swiglu", True, options_of("fp8_e4m3", block="row"), (4104, 0), BFLOAT16, "s"),
        ("swiglu", True, options_of("fp8_e4m3"), (136, 0), BFLOAT16, "d"),
        ("swiglu", True, options_of("nf4", block="row"), (151, 0)),
        ("swiglu", True, options_of("nf4", block="row"), (150, 0)),
        ("swiglu", True, options_of("mxfp8"), (24, 3)),
        ("swiglu", True, options_of("mxfp8"), (72, 1)),
    ],
    ids=lambda case: "-".join(map(case_id, case)),
)
def test_fused_equals_unfused(backend, case):
    check(backend, *case)


@pytest.mark.parametrize("format", ["mxfp8", "fp8_e4m3"])
@pytest.mark.parametrize("interleave", [0, 1, 2])
@pytest.mark.parametrize("backward", [False, True])
def test_blocks_along_an_axis_of_length_one(backend, format, interleave, backward):
    """As in the columnwise copy of a single token."""
    quantizer = cq.Quantizer(format, axis=0)
    x, grad, _ = map(backend.put, operands("swiglu", (1, 48), BFLOAT16))
    arguments = ("swiglu", x, grad if backward else None)
    want = cq.quantize(host(run(*arguments, interleave=interleave)), quantizer)
    assert_same_parts(run(*arguments, interleave=interleave, quantize=quantizer), want)


EVERY_ACTIVATION = pairwise(
    name=NAMES,
    quantizer=[
        *map(options_of, ("mxfp4", "mxfp8", "nf4", "nvfp4")),
        options_of("int8", block="row"),
        options_of("fp8_e5m2", scale=0.01),
        DELAYED,
    ],
    backward=[False, True],
    dtype=DTYPES,
)
# A quantizer meets only an activation's layout, so one gate stands for all.
LAYOUTS = itertools.cycle([(1088, 0), (151, 0), (576, 1), (150, 0), (320, 64), (46, 2), (48, 3)])
EVERY_QUANTIZER = [
    {**case, "layout": next(LAYOUTS), "extras": extras}
    for case, extras in zip(
        pairwise(
            quantizer=QUANTIZERS + MORE_QUANTIZERS,
            name=["swiglu"],
            backward=[False, True],
            dtype=DTYPES,
        ),
        itertools.cycle(["", "s", "d", "sd"]),
    )
]


@pytest.mark.parametrize("case", EVERY_ACTIVATION + EVERY_QUANTIZER, ids=case_id)
def test_fused_equals_unfused_in_pairs(gpu, case):
    check(gpu, **case)


@pytest.mark.parametrize(("backward", "held"), [(False, 4), (True, 2)])
@pytest.mark.parametrize("threads", [TEAM_THREADS, MAX_THREADS * MAX_CLUSTER])
@pytest.mark.parametrize("more", [0, VECTOR])
def test_rows_around_what_a_block_and_a_cluster_hold(gpu, backward, held, threads, more):
    layout = (threads * held * VECTOR + more, 0)
    check(gpu, "swiglu", backward, options_of("fp8_e4m3", block="row"), layout, extras="s")


def test_a_nan_reaches_its_scale_and_no_other(backend):
    x = np.ones((1, 128), BFLOAT16)
    x[0, 5] = np.nan
    q = cq.swiglu(backend.put(x), quantize="mxfp8")
    assert (host(q.scales) == 255).tolist() == [[True, False]]


def test_padding_rows_become_zeros_whatever_they_held(backend):
    x, grad, row_scale = operands("swiglu", (37, 160))
    real = sum(GROUPS)
    x[real:], grad[real:], row_scale[real:] = np.nan, np.inf, np.nan
    x, grad, row_scale = map(backend.put, (x, grad, row_scale))
    options = {"interleave": 32, "return_dense": True, "return_scale_grad": True}
    quantizer = cq.Quantizer("mxfp8", groups=GROUPS)
    q, _, _ = cq.swiglu_backward(grad, x, row_scale=row_scale, quantize=quantizer, **options)
    values = cq.dequantize(q.get()).astype(FLOAT32)
    assert np.isfinite(values).all() and values[:real].any() and not values[real:].any()


def test_out_takes_a_quantized_array(backend):
    x, _, _ = operands("swiglu", (37, 128))
    out = backend.put(cq.quantize(np.zeros((37, 128), BFLOAT16), "mxfp8"))
    assert cq.swiglu(backend.put(x), quantize="mxfp8", out=out) is out
    assert_same_parts(out, cq.swiglu(backend.put(x), quantize="mxfp8"))


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 64), (4, 0)], ids=case_id)
@pytest.mark.parametrize("format", ["mxfp8", "fp8_e4m3"])
def test_nothing_to_quantize(backend, format, shape):
    x, grad, _ = operands("swiglu", shape)
    for given in (None, grad):
        got = run("swiglu", backend.put(x), backend.put(given), quantize=format)
        assert_same_parts(got, cq.quantize(run("swiglu", x, given), format))


@pytest.mark.parametrize(
    "quantizer",
    [
        *map(options_of, ("mxfp4", "mxfp8", "nf4")),
        options_of("fp8_e4m3", block=128),
        options_of("fp8_e4m3", block="row"),
        options_of("int8", scale=0.5),
        options_of("nvfp4", scale=0.5),
        options_of("nvfp4", row_scaled=True),
        DELAYED,
    ],
    ids=case_id,
)
@pytest.mark.parametrize("interleave", [None, 0, 1, 128])
@pytest.mark.parametrize("backward", [False, True])
def test_a_local_scale_takes_one_kernel_and_no_memory(quantizer, interleave, backward):
    name, shape = "gelu" if interleave is None else "swiglu", (4096, 8192)
    array, chosen = Planner(), make(quantizer)
    x, row_scale = array(shape, BFLOAT16), array(shape[:1], FLOAT32)
    grad = array(result_shape(name, shape), BFLOAT16) if backward else None
    options = {} if interleave is None else {"interleave": interleave}
    cq.quantize(array((8,), BFLOAT16), chosen)  # a DelayedScaling makes its state on first use
    array.launches.clear()
    run(name, x, grad, row_scale=row_scale, quantize=chosen, **options)
    assert (len(array.launches), array.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("width", [9, 10, 11])
def test_a_ragged_row_takes_no_scale_from_the_next(backend, width):
    x = backend.put(np.float32([[1] * 2 * width, [100] * 2 * width]))
    assert host(cq.swiglu(x, interleave=1, quantize="mxfp4").scales).tolist() == [[124], [138]]


@pytest.mark.parametrize("width", [4097, 6665, 8191])
def test_one_scale_over_a_row_too_long_for_one_cta(any_kernels, width):
    """Without clusters, ragged gated values outgrow a CTA sooner than others do."""
    x = any_kernels.put(np.random.default_rng(0).normal(size=(1, 2 * width)).astype(BFLOAT16))
    assert_same_parts(cq.reglu(x, quantize="int8").get(), cq.quantize(cq.reglu(x), "int8").get())
