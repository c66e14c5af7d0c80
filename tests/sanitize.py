"""Small calls that launch every kernel, to run under compute-sanitizer. Results are not checked.

There is no memory pool, so the sanitizer knows where each array ends.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8
from cuquant.interop import call
from cuquant.ops.calibration.sweep import SWEEP
from cuquant.ops.gemm.expert_gradients import DOT_BY_EXPERT, SUM_BY_EXPERT
from tests.support.attention import sketched_cache
from tests.support.backends import BACKENDS
from tests.support.gemm import (
    A8_FORMATS,
    SORT_QUANTIZED_FORMATS,
    WEIGHTS,
    quantizer,
    sketched_weight,
)
from tests.support.k_quants import K_QUANTS

THREADS = 8  # compiling takes most of the time


def quantizers(array):
    def round_trip(shape, dtype, format, **options):
        x = array(shape, dtype)
        cq.dequantize(cq.quantize(x, format, **options))
        cq.fake_quantize(x, format, out=x, **options)

    def delayed():
        scaling = cq.DelayedScaling("fp8_e4m3", history=1500)
        cq.quantize(array((40, 264), BFLOAT16), scaling)
        scaling.update()
        return scaling.scale

    yield partial(round_trip, (33, 160), BFLOAT16, "mxfp4")
    yield partial(round_trip, (33, 67), FLOAT32, "mxfp4", rounding="stochastic", seed=1)
    yield partial(round_trip, (131, 67), FLOAT16, "nvfp4", groups=[5, 0, 99])
    yield partial(round_trip, (131, 72), BFLOAT16, "mxfp8", axis=0)
    yield partial(round_trip, (2, 131, 200), BFLOAT16, "int8", block=(64, 32))
    yield partial(round_trip, (5, 1101), BFLOAT16, "nf4", block="row")
    yield partial(round_trip, (129, 515), BFLOAT16, "mxfp4")
    yield partial(round_trip, (17, 515), FLOAT16, "int8")
    yield partial(round_trip, (3, 20003), BFLOAT16, "int8", block="row")
    yield partial(round_trip, (2, 40000), BFLOAT16, "fp8_e4m3", block="row")
    yield partial(round_trip, (9, 1101), FLOAT16, "int4", block=512, symmetric=False)
    yield partial(round_trip, (2, 4100), BFLOAT16, "int4", block="row", symmetric=False)
    yield lambda: cq.embedding([8, 0, 8], cq.quantize(array((9, 67), BFLOAT16), "nvfp4"))
    yield delayed
    shapes = (16, 131), (16, 131), (16, 16), (16,), (1, 3, 131), (1, 3, 131)
    yield partial(call, SWEEP, "nf4", tuple(array(shape, FLOAT32) for shape in shapes))
    yield partial(cq.swizzle_scales, array((130, 7), UINT8))
    yield partial(cq.prune, array((3, 5, 11), BFLOAT16), array((3, 1, 11), UINT8))


def activations(array):
    for width, interleave, format in [(2880, 0, "mxfp8"), (46, 1, None), (42, 3, "int8")]:
        x, grad = array((9, 2 * width), BFLOAT16), array((9, width), BFLOAT16)
        options = {"interleave": interleave, "row_scale": array((9,), FLOAT32), "quantize": format}
        yield partial(cq.swiglu, x, **options)
        yield partial(cq.swiglu_backward, grad, x, return_scale_grad=True, **options)


def transforms(array):
    def softmax(shape, axis):
        x = array(shape, BFLOAT16)
        cq.softmax_backward(x, cq.softmax(x, axis), axis)

    for shape in [(203, 46), (19, 333), (3, 2880), (2, 50257), (1, 600001)]:
        yield partial(softmax, shape, -1)
    yield partial(softmax, (5001, 5), 0)
    for shape in [(3, 2880), (2, 32768), (1, 2**17 + 1)]:
        yield partial(cq.hadamard, array(shape, BFLOAT16))
    yield partial(cq.hadamard, array((5, 1001), FLOAT32), signs=array((1001,), FLOAT32))
    yield partial(cq.hadamard, array((300, 21), BFLOAT16), axis=0)
    yield partial(cq.hadamard, array((7, 96), BFLOAT16), block=32, quantize="mxfp4")


def norms(array):
    def norm(shape, format=None, **options):
        x, row = array(shape, BFLOAT16), array(shape[-1:], BFLOAT16)
        cq.layer_norm(x, row, row, residual=x, quantize=format and cq.Quantizer(format, **options))

    def gradients(shape):
        x = array(shape, BFLOAT16)
        cq.layer_norm_backward(x, x, array(shape[-1:], FLOAT32))

    yield partial(norm, (37, 46))
    yield partial(norm, (3, 2880), "fp8_e4m3", block="row")
    yield partial(norm, (2, 40000), "int4", block=512, symmetric=False)
    for shape in [(700, 24), (300, 1000), (3, 20001)]:
        yield partial(gradients, shape)
    table = array((5, 8), FLOAT32)
    yield partial(cq.rope, array((2, 9, 3, 40), BFLOAT16), table, table, array((2, 9), INT32))
    yield partial(cq.route, array((9, 100), BFLOAT16), 8)
    yield partial(cq.route, array((5, 1100), FLOAT32), 40, bias=array((1100,), FLOAT32))


def attention(array):
    """One CTA, a cluster and a second launch; then warps that share their tiles of keys."""
    for name, tokens, length, head_dim in [
        ("int8", 1, 50, 128),
        ("int4-zeros", 3, 1500, 96),
        ("plain", 1, 9001, 64),
        ("int8", 1, 70001, 128),  # long enough for eight warps
        ("fp8", 7, 700, 32),
        ("plain", 70, 333, 128),
        ("int4", 70, 70, 64),
    ]:
        q, k = (array((1, tokens, heads, head_dim), BFLOAT16) for heads in (4, 1))
        caches = [sketched_cache(array, name, (1, length, 1, head_dim), BFLOAT16) for _ in "kv"]
        positions, table = array((1, tokens), INT32), array((4, 12), FLOAT32)
        steps = {
            "cos": table,
            "sin": table,
            "q_norm": array((head_dim,), FLOAT32),
            "hadamard": True,
        }
        yield partial(cq.append_kv, q, k, k, *caches, positions, **steps)
        yield partial(cq.attention, q, *caches, sinks=array((4,), BFLOAT16))
        yield partial(cq.attention, q, *caches, positions, window=3)


def products(array):
    """The kinds of weight take turns."""
    names = itertools.cycle(WEIGHTS)

    def weight(*shape):
        return sketched_weight(array, next(names), *shape)

    for tokens, (rows, depth) in itertools.product((1, 7, 16, 70, 300), [(45, 160), (200, 1440)]):
        dtype, w = FLOAT16 if tokens == 70 else BFLOAT16, weight(rows, depth)
        yield partial(cq.linear, array((tokens, depth), dtype), w, array((rows,), dtype))
        yield partial(cq.linear, array((tokens, rows), dtype), weight(rows, depth), transpose=True)

    for tokens, name in itertools.product((1, 16, 70, 300), K_QUANTS):
        w, stack = (sketched_weight(array, name, *rows, 768) for rows in [(90,), (3, 90)])
        indices = array((tokens, 2), INT32)
        yield partial(cq.linear, array((tokens, 90), BFLOAT16), w, transpose=True)
        yield partial(cq.linear, array((tokens, 768), BFLOAT16), w)
        yield partial(cq.moe_linear, array((tokens, 768), BFLOAT16), indices, stack)

    for tokens, rows in [(8, 4001), (13, 6001), (29, 600), (700, 2000)]:
        yield partial(cq.linear, array((tokens, 4128), BFLOAT16), weight(rows, 4128))

    for tokens, (inputs, name) in zip(itertools.cycle((3, 13, 70, 300)), A8_FORMATS):
        x, indices = sketched_weight(array, inputs, tokens, 416), array((tokens, 2), INT32)
        yield partial(cq.linear, x, sketched_weight(array, name, 200, 416))
        yield partial(cq.moe_linear, x, indices, sketched_weight(array, name, 5, 45, 416))
    # Of several waves, so with multicast and buffered stores. The first takes x's scales by TMA.
    for inputs, name, depth in [("fp8-128", "fp8-tiles", 512), ("fp8-row", "mxfp4", 160)]:
        x = sketched_weight(array, inputs, 1020, depth)
        yield partial(cq.linear, x, sketched_weight(array, name, 8400, depth))
    yield partial(cq.linear, array((1020, 160), BFLOAT16), weight(8400, 160), activation="swiglu")
    x, indices = sketched_weight(array, "fp8-128", 600, 672), array((600, 2), INT32)
    yield partial(cq.moe_linear, x, indices, sketched_weight(array, "fp8-tiles", 5, 140, 672))
    yield partial(
        cq.linear,
        array((70, 416), FLOAT16),
        sketched_weight(array, "mxfp4", 45, 416),
        batch_invariant=True,
    )

    for tokens in (1, 5, 20, 70, 600):
        gate_up, down, bias = weight(5, 192, 160), weight(5, 160, 96), array((5, 160), FLOAT32)
        x, indices = array((tokens, 160), BFLOAT16), array((tokens, 2), INT32)
        routing = array((tokens, 2), FLOAT32)
        yield partial(cq.moe, x, indices, routing, gate_up, down, None, bias, interleave=tokens % 2)
        yield partial(cq.moe_linear, x, indices, weight(5, 192, 160))
        yield partial(cq.moe_linear, x, indices, down, transpose=True)
        yield partial(call, SUM_BY_EXPERT, 5, (x, indices, routing))
        yield partial(call, DOT_BY_EXPERT, None, (x, indices, bias))


def quantizing_layers(array):
    """The long rows take the sort several batches. The last layer's epilogue quantizes too."""
    sizes = itertools.cycle([(600, 8224, 5, 32), (70, 416, 5, 32)])
    layers = [
        *zip(sizes, SORT_QUANTIZED_FORMATS, strict=False),
        ((70, 416, 32, 1440), ("fp8-128", "mxfp4")),
    ]
    for (tokens, depth, experts, hidden), (inputs, name) in layers:
        shapes = (experts, 2 * hidden, depth), (experts, depth, hidden)
        weights = [sketched_weight(array, name, *shape) for shape in shapes]
        routing = array((tokens, 3), INT32), array((tokens, 3), FLOAT32)
        x = array((tokens, depth), BFLOAT16)
        yield partial(cq.moe, x, *routing, *weights, quantize_inputs=quantizer(inputs))


def all_calls(array):
    """`array(shape, dtype)` makes an operand."""
    kinds = quantizers, activations, transforms, norms, attention, products, quantizing_layers
    return [each for kind in kinds for each in kind(array)]


def main():
    import cupy

    def array(shape, dtype):
        """Indices run from -1 to one past the last expert, and scale bytes over every value."""
        rng = np.random.default_rng(0)
        ranges = {UINT8: (0, 256), INT8: (-128, 128), INT32: (-1, 6)}
        values = rng.integers(*ranges[dtype], shape) if dtype in ranges else rng.normal(size=shape)
        return cupy.asarray(np.asarray(values).astype(dtype))

    cupy.cuda.set_allocator(None)
    for name in ("gpu", "small-gpu"):
        with BACKENDS[name].active(), ThreadPoolExecutor(THREADS) as pool:
            calls = all_calls(array)
            list(pool.map(lambda each: each(), calls))
        cupy.cuda.Device().synchronize()
        print(f"{name}: ran {len(calls)} cases")


if __name__ == "__main__":
    main()
