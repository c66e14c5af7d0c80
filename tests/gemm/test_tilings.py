"""Every tiling that the planner may choose gives the right result, and it chooses sensibly."""

import itertools
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT8
from cuquant.core.formats import E2M1
from cuquant.cuda.gemm import choice
from cuquant.cuda.gemm.problem import Problem, WeightKind
from cuquant.cuda.gemm.tilings import GemvTiling
from cuquant.cuda.runtime.plan import TURING
from tests.support.gemm import (
    COMMON_WEIGHTS,
    WEIGHTS,
    check_product,
    forced,
    packed_weight,
    quantizer,
    random_weight,
    sketched_weight,
    tilings_for,
    with_outliers,
)
from tests.support.helpers import assert_same_bits, case_id, host, normal
from tests.support.sketch import DEVICES, H100, SMALL_GPU, Planner, RecordingGpu

MXFP4 = WeightKind(E2M1, 32)
TILINGS = [
    (transpose, index)
    for transpose in (False, True)
    for index in range(len(tilings_for(H100, "mxfp4", transpose)))
]
GEMV_TILINGS = sorted(
    {
        tiling
        for tokens in range(1, 17)
        for rows in (1024, 4096, 5760, 8192, 28672)
        for tiling in [choice.choose(H100, Problem(MXFP4, tokens, rows, 4096))]
        if isinstance(tiling, GemvTiling)
    }
)
LAYERS = [
    *((4096, 4096), (5760, 2880), (14336, 4096), (4096, 14336), (28672, 8192), (1024, 4096)),
    *((3584, 18944), (2880, 2880), (576, 1536), (201088, 2880)),
]


def weights_in_turn(backend, turn):
    """The simulator takes one, and a GPU two common ones besides."""
    names, common = list(WEIGHTS), 2 * list(COMMON_WEIGHTS)
    own, first = names[turn % len(names)], 3 * turn % len(COMMON_WEIGHTS)
    return dict.fromkeys([own, *common[first : first + 2]]) if backend.is_gpu else [own]


@pytest.mark.parametrize(("transpose", "index"), TILINGS)
def test_every_tiling(any_kernels, transpose, index):
    """On a GPU, CTAs take several tiles each and go round their ring many times."""
    turn = TILINGS.index((transpose, index))
    for count, name in enumerate(weights_in_turn(any_kernels, turn), turn):
        ragged = 1440 if any_kernels.is_gpu else 288
        # int4 has other kernels where K cuts its last group.
        for k in (ragged, ragged - 32) if name == "int4-zeros" else (ragged,):
            tilings = tilings_for(any_kernels.device, name, transpose, k=k)
            tiling = tilings[index % len(tilings)]
            if any_kernels.is_gpu:
                tokens, outputs, splits = 2 * tiling.block_m + 3, 4 * tiling.block_n + 32, (1, 3)
            else:
                tokens, outputs, splits = tiling.block_m + 1, 96, (1 + index % 2,)
            weight = with_outliers(packed_weight(name, *(outputs, k)[:: -1 if transpose else 1]))
            x, bias = normal((tokens, k), (BFLOAT16, FLOAT16)[count % 3 == 0]), normal(outputs)
            for split in splits:
                with forced(replace(tiling, split_k=split)):
                    check_product(any_kernels, x, weight, bias, FLOAT32, transpose)


@pytest.mark.parametrize("tiling", GEMV_TILINGS, ids=case_id)
def test_every_gemv_tiling(kernels, tiling):
    if tiling.shared_bytes(Problem(MXFP4, 1, 1, 1)) > kernels.device.shared_bytes:
        pytest.skip("needs more shared memory")
    turn = GEMV_TILINGS.index(tiling)
    for count, name in enumerate(weights_in_turn(kernels, turn), turn):
        x = normal((tiling.block_m - 1, 6176), (BFLOAT16, FLOAT16)[count % 3 == 0])
        weight = with_outliers(packed_weight(name, tiling.block_n + 3, 6176))
        with forced(tiling):
            check_product(kernels, x, weight, dtype=FLOAT32)


@pytest.mark.parametrize("tokens", [16, 48, 64])
def test_every_split_k(kernels, tokens):
    """CTAs own unequal shares of the reduction, and some of them none."""
    if kernels.device.architecture != H100.architecture:
        pytest.skip("needs sm_90")
    tiling = max(t for t in tilings_for(kernels.device, "mxfp4") if t.block_m == tokens)
    x, weight = normal((tokens - 1, 1504)), random_weight(40, 1504)
    for splits in range(2, min(kernels.device.largest_cluster, 6) + 1):
        with forced(replace(tiling, split_k=splits)):
            check_product(kernels, x, weight, normal(40), FLOAT32)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_nf4_gives_the_same_bits_from_either_table(kernels, transpose, dtype):
    if kernels.device.architecture != H100.architecture:
        pytest.skip("needs sm_90")
    weight = packed_weight("nf4", 96, 160)
    operands = kernels.put(normal((9, weight.shape[not transpose]), dtype)), kernels.put(weight)
    tiling = min(t for t in tilings_for(kernels.device, "nf4", transpose) if t.shared_table)
    results = []
    for shared_table in (False, True):
        with forced(replace(tiling, shared_table=shared_table)):
            results.append(cq.linear(*operands, transpose=transpose, dtype=FLOAT32))
    assert host(results[0]).all()
    assert_same_bits(*results)


def test_multicast(kernels):
    """An odd number of tiles along N leaves the last cluster's second CTA outside W."""
    if kernels.device.architecture != H100.architecture:
        pytest.skip("needs sm_90")
    tokens, rows, k = (1100, 3900, 544) if kernels.is_gpu else (70, 20, 448)
    for name in weights_in_turn(kernels, 0):
        tiling = max(tilings_for(kernels.device, name, k=k))
        weight = with_outliers(packed_weight(name, rows, k))
        with forced(replace(tiling, multicast=2)):
            check_product(kernels, normal((tokens, k)), weight, normal(rows), FLOAT32)


def test_ctas_that_take_many_tiles(any_kernels):
    """More tiles than CTAs, and more tiles along M than make a rasterization group."""
    tiling = min(tilings_for(any_kernels.device, "mxfp4"))
    rows = (50 if any_kernels.device.architecture == 90 and any_kernels.is_gpu else 5) * 64
    with forced(tiling):
        check_product(any_kernels, normal((10 * tiling.block_m, 32)), random_weight(rows, 32))


def test_a_token_s_result_does_not_depend_on_its_place(any_kernels):
    """Sorting leaves that to chance, and so whether a small tile or a large one takes it."""
    x, weight = normal((75, 160)), any_kernels.put(random_weight(1, 64, 160))
    indices = any_kernels.put(np.zeros((75, 1), INT32))
    tiling = next(t for t in tilings_for(any_kernels.device, "mxfp4") if t.block_m == 64)
    with forced(tiling):
        forward, backward = (
            host(cq.moe_linear(any_kernels.put(rows), indices, weight, dtype=FLOAT32))
            for rows in (x, x[::-1].copy())
        )
    assert_same_bits(forward, backward[::-1])


def planned(device, tokens, rows, k, transpose=False, name="mxfp4"):
    array = Planner(device)
    dtype = FLOAT16 if device.architecture == TURING else BFLOAT16
    x = array((tokens, rows if transpose else k), dtype)
    cq.linear(x, sketched_weight(array, name, rows, k), transpose=transpose)
    return array


@pytest.mark.parametrize(
    ("layer", "name"), list(zip(LAYERS, 2 * list(COMMON_WEIGHTS), strict=False)), ids=str
)
def test_sweeping_the_batch_compiles_few_kernels(layer, name):
    batches = [*range(1, 18), *range(24, 520, 8), *range(640, 8193, 512)]
    kernels = {planned(H100, tokens, *layer, name=name).launches[0].kernel for tokens in batches}
    assert len(kernels) <= 10


def test_varying_batches_wait_once_for_the_rest_of_the_gemm_kernels():
    compiled, waits = set(), []

    def compile(_, kernels):
        waits.extend([len(kernels - compiled)] if kernels - compiled else [])
        compiled.update(kernels)

    with mock.patch.object(RecordingGpu, "compile", compile):
        for tokens in (4096, 4095, *range(24, 520, 8)):
            planned(H100, tokens, 14304, 4064)  # a layer that no other test has met
    assert waits[0] == 1 and len(waits) == 2 and len(compiled) <= choice.MAX_KERNELS


@pytest.mark.parametrize("largest", [1, 2, 4])
def test_clusters_stay_within_the_device_s_limit(largest):
    device = H100._replace(largest_cluster=largest)
    clusters = {planned(device, tokens, 1024, 16384).launches[0].cluster for tokens in (32, 8192)}
    assert max(clusters) == largest


@pytest.mark.parametrize("device", [*DEVICES.values(), SMALL_GPU], ids=case_id)
@pytest.mark.parametrize("transpose", [False, True])
def test_a_gemm_is_one_launch_with_no_scratch_memory(device, transpose):
    """But for split-K without clusters. The planner checks launches against the device's limits."""
    for tokens in (1, 8, 9, 33, 100, 700, 16384, 2**24):
        shapes = [(32, 32), (4096, 4096), (201088, 2880), (64, 2**17)]
        for name, shape in zip(WEIGHTS, 5 * shapes, strict=False):
            array = planned(device, tokens, *shape, transpose, name)
            gemm = array.launches[0]
            if not device.has_clusters and gemm.kernel.name.startswith("gemm") and gemm.grid[0] > 1:
                assert len(array.launches) == 2 and array.scratch_bytes <= 2**17 * device.sms
            else:
                assert (len(array.launches), array.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("tokens", [1, 16, 4096])
def test_the_layer_holds_only_sorted_rows_hidden_values_and_results(tokens):
    array, assignments = Planner(), 4 * tokens
    weights = (
        cq.QuantizedArray(array((32, rows, 1440), UINT8), array((32, rows, 90), UINT8), "mxfp4")
        for rows in (5760, 2880)
    )
    routed = array((tokens, 2880), BFLOAT16), array((tokens, 4), INT32), array((tokens, 4), FLOAT32)
    cq.moe(*routed, *weights)
    assert array.scratch_bytes <= assignments * 2880 * (2 + 2 + 4) + 2**17


@pytest.mark.parametrize("device", [H100, DEVICES[89], SMALL_GPU], ids=case_id)
@pytest.mark.parametrize("inputs", [None, "fp8-row", "fp8-128", "int8-row"])
def test_a_layer_s_second_gemm_takes_the_tiles_that_its_first_sorted(device, inputs):
    """The two weights may be of any formats, which do not all have the same tilings."""
    names = ("mxfp4", "nvfp4", "int4-zeros", "fp8-tiles", "fp8-128", "int8-row")
    for turn, (first, second) in enumerate(itertools.product(names, names)):
        for tokens in ((40, 70, 130)[turn % 3], 2000):
            array = Planner(device)
            routed = array((tokens, 256), BFLOAT16), array((tokens, 2), INT32)
            cq.moe(
                *routed,
                array((tokens, 2), FLOAT32),
                sketched_weight(array, first, 4, 256, 256),
                sketched_weight(array, second, 4, 256, 128),
                quantize_inputs=inputs and quantizer(inputs),
            )
            names_of_kernels = " ".join(launch.kernel.name for launch in array.launches)
            sorted_into, taken = re.findall(r", (\d+), \d, \d, \d, \d, \d, k", names_of_kernels)
            assert int(sorted_into) <= int(taken)
