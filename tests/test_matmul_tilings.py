"""Every tiling that the planner may choose gives the right product, and it chooses sensibly."""

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT8
from cuquant.cuda.matmul import tilings as matmul_tilings
from cuquant.cuda.matmul.tilings import DecodeTiling, Problem
from tests.helpers import assert_same_bits, case_id, host, normal
from tests.products import check_product, forced, random_weight
from tests.sketch import DEVICES, H100, SMALL_GPU, Planner


def mixed_weight(rows, depth):
    """Ordinary scales, with one in each far corner that sends its stage down a slower path."""
    weight = random_weight(rows, depth)
    weight.scales[-1, 0], weight.scales[0, -1], weight.scales[-1, -1] = 133, 60, 255
    return weight


@pytest.mark.parametrize(
    ("transpose", "index"),
    [
        (transpose, index)
        for transpose in (False, True)
        for index in range(len(matmul_tilings.candidates(H100, transpose)))
    ],
)
def test_every_tiling(any_kernels, transpose, index):
    """On a GPU, blocks take several tiles each and go round their ring many times."""
    device = any_kernels.device
    tilings = list(matmul_tilings.candidates(device, transpose))
    tiling = tilings[index % len(tilings)]
    if any_kernels.is_gpu:
        shape, splits = (2 * tiling.tokens + 3, 8 * tiling.outputs + 32, 1440), (1, 3)
    else:
        shape, splits = (tiling.tokens + 1, 96, 288), (1 + index % 2,)
    tokens, outputs, depth = shape
    weight = mixed_weight(*(outputs, depth)[:: -1 if transpose else 1])
    x, bias = normal((tokens, depth), (BFLOAT16, FLOAT16)[index % 3 == 0]), normal(outputs)
    for split in splits:
        can_split = device.architecture == 90 and tiling.can_split
        with forced(tiling._replace(splits=split if can_split else 1)):
            check_product(any_kernels, x, weight, bias, transpose=transpose)


@pytest.mark.parametrize(
    "tiling",
    sorted(
        {
            tiling
            for tokens in range(1, 17)
            for rows in (1024, 4096, 5760, 8192, 28672)
            for tiling in [matmul_tilings.choose(H100, Problem(tokens, rows, 4096, False))]
            if isinstance(tiling, DecodeTiling)
        }
    ),
    ids=case_id,
)
def test_every_decode_tiling(kernels, tiling):
    if tiling.shared_bytes > kernels.device.shared_bytes:
        pytest.skip("needs more shared memory")
    x = normal((tiling.tokens - 1, 6176), FLOAT16)
    with forced(tiling):
        check_product(kernels, x, mixed_weight(tiling.outputs + 3, 6176), dtype=FLOAT32)


def test_pairs_of_blocks_that_share_x(kernels):
    """An odd number of tiles along y's rows leaves the last block of a pair outside W."""
    tiling = matmul_tilings.choose(H100, Problem(4096, 4096, 4096, False))
    if kernels.device.architecture != H100.architecture:
        pytest.skip("needs sm_90")
    assert tiling.sharers == 2
    tokens, rows, depth = (1100, 3900, 544) if kernels.is_gpu else (70, 20, 448)
    with forced(tiling):
        check_product(kernels, normal((tokens, depth)), mixed_weight(rows, depth), normal(rows))


def test_blocks_that_take_many_tiles(any_kernels):
    """More tiles than blocks, and more tiles of tokens than make a band."""
    tiling = next(iter(matmul_tilings.candidates(any_kernels.device, False)))
    rows = (50 if any_kernels.device.architecture == 90 and any_kernels.is_gpu else 5) * 64
    with forced(tiling):
        check_product(any_kernels, normal((10 * tiling.tokens, 32)), random_weight(rows, 32))


def test_a_token_s_result_does_not_depend_on_its_place(any_kernels):
    """Sorting leaves that to chance, and so whether a narrow tile or a wide one takes it."""
    x, weight = normal((75, 160)), any_kernels.put(random_weight(1, 64, 160))
    indices = any_kernels.put(np.zeros((75, 1), INT32))
    tiling = next(t for t in matmul_tilings.candidates(any_kernels.device, False) if t.tokens == 64)
    with forced(tiling):
        forward, backward = (
            host(cq.mxfp4_moe_matmul(any_kernels.put(rows), indices, weight, dtype=FLOAT32))
            for rows in (x, x[::-1].copy())
        )
    assert_same_bits(forward, backward[::-1])


def planned(device, tokens, rows=5760, depth=2880, transpose=False):
    array = Planner(device)
    weight = array((rows, depth // 2), UINT8), array((rows, depth // 32), UINT8)
    x = array((tokens, rows if transpose else depth), BFLOAT16)
    cq.mxfp4_matmul(x, *weight, transpose=transpose)
    return array


def test_sweeping_the_batch_compiles_few_kernels():
    kernels = {planned(H100, tokens).launches[0].kernel for tokens in range(1, 501)}
    assert len(kernels) <= 10


@pytest.mark.parametrize("device", [*DEVICES.values(), SMALL_GPU], ids=case_id)
@pytest.mark.parametrize("transpose", [False, True])
def test_a_product_is_one_launch_with_no_scratch_memory(device, transpose):
    """The planner checks each launch against the device's limits."""
    for tokens in (1, 8, 9, 33, 100, 700, 16384, 2**24):
        for shape in [(32, 32), (4096, 4096), (201088, 2880), (64, 2**17)]:
            array = planned(device, tokens, *shape, transpose)
            assert (len(array.launches), array.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("tokens", [1, 16, 4096])
def test_the_layer_holds_only_sorted_rows_hidden_values_and_products(tokens):
    array, pairs = Planner(), 4 * tokens
    weights = (
        cq.QuantizedArray(array((32, rows, 1440), UINT8), array((32, rows, 90), UINT8), "mxfp4")
        for rows in (5760, 2880)
    )
    routed = array((tokens, 2880), BFLOAT16), array((tokens, 4), INT32), array((tokens, 4), FLOAT32)
    cq.mxfp4_moe(*routed, *weights)
    assert array.scratch_bytes <= pairs * 2880 * (2 + 2 + 4) + 2**17
