"""The planner mirrors sizes and constants of the C++ by hand. The compiler checks them here."""

import itertools
from types import SimpleNamespace

import pytest

import cuquant as cq
from cuquant.core.arrays import BFLOAT16
from cuquant.cuda.gemm import choice, gather, launches, operands, router, tilings
from cuquant.ops.gemm.moe import MAX_EXPERTS
from tests.support.gemm import A8_FORMATS, WEIGHTS, forced, sketched_weight, tilings_for
from tests.support.k_quants import K_QUANTS
from tests.support.sketch import DEVICES, H100, Planner

nvrtc = pytest.importorskip("tests.support.nvrtc", reason="needs cuda-bindings")

FORMATS = [*((None, weight) for weight in WEIGHTS), *A8_FORMATS]
FORMATS += [(None, weight) for weight in K_QUANTS]


def assert_in_cpp(headers, conditions, architecture=90):
    """The only kernel is empty, so that only the compiler's front end has work to do."""
    code = "".join(f"#include <matmul/{header}>\n" for header in headers)
    code += "".join(f'static_assert({each}, "{each}");\n' for each in conditions)
    source = SimpleNamespace(code=code + "__global__ void nothing() {}", name="nothing", options=())
    nvrtc.compile_kernel(source, architecture)


def launch_of(device, inputs, name, tiling, transpose=False):
    """The kernel's first template argument, and the launch's dynamic shared memory."""
    array = Planner(device)
    x = sketched_weight(array, inputs, 4, 512) if inputs else array((4, 512), BFLOAT16)
    with forced(tiling):
        cq.linear(x, sketched_weight(array, name, 512, 512), transpose=transpose)
    (launch,) = array.launches
    arguments = launch.kernel.name.partition("<")[2]
    depths = itertools.accumulate((letter == "<") - (letter == ">") for letter in arguments)
    end = next(at for at, depth in enumerate(depths) if not depth and arguments[at] == ">")
    return arguments[: end + 1], launch.shared_bytes


@pytest.mark.parametrize("architecture", [90, 89])
def test_a_gemm_s_shared_memory(architecture):
    """With one scale for a stage, the planner counts rows' scales that the kernel does without."""
    device, conditions = DEVICES[architecture], []
    for turn, (inputs, name) in enumerate(FORMATS):
        for transpose in (False,) if inputs else (False, True):
            for tiling in tilings_for(device, name, transpose, inputs)[turn % 2 :: 2]:
                config, size = launch_of(device, inputs, name, tiling, transpose)
                slack = 8192 if inputs and name == "fp8-tiles" else 0
                conditions.append(f"{size} - sizeof({config}::Shared) <= {slack}")
    assert_in_cpp(["gemm/gemm.cu"], conditions, architecture)


def test_a_gemv_s_shared_memory():
    conditions = []
    for turn, (inputs, name) in enumerate(FORMATS):
        shape = {"block_m": (8, 16)[turn % 2], "warps": (4, 8, 12)[turn % 3], "mma_tiles": 2}
        tiling = tilings.GemvTiling(**shape, ctas_per_sm=1, staged=True)
        warp, size = launch_of(H100, inputs, name, tiling)
        conditions.append(f"sizeof(StagedShared<{warp}>) == {size}")
        conditions.append(f"sizeof(CtaAccumulators<{warp}>) == {tiling.accumulator_bytes}")
    assert_in_cpp(["gemv/dense.cu"], conditions)


def test_constants():
    equal = {
        "kChunkBytes": tilings.CHUNK_BYTES,
        "kMmaRows": tilings.MMA_ROWS,
        "kStepK": tilings.STEP_K,
        "kInputGroupSize": operands.GROUP_SIZE,
        "kScaleKBlocks": launches.SCALE_K_BLOCKS,
        "kMaxExperts": MAX_EXPERTS,
        "kSortThreads": gather.SORT_THREADS,
        "QuantizeRows<f16, int, true>::kHeldWords": gather.HELD_WORDS,
        "UnsortedAssignments::kMax": choice.MAX_UNSORTED_ASSIGNMENTS,
        "WeightPrefetch::kPieceBytes": router.PREFETCH_PIECE_BYTES,
        "sizeof(TokenTile)": 4 * router.TOKEN_TILE_WORDS,
        "sizeof(Decoder<NF4InShared, f16>::Table)": tilings.NF4_TABLE_BYTES,
    }
    at_most = {
        "sizeof(Buckets<8>)": tilings.BUCKETS_BYTES,
        "kTables * sizeof(ToE4M3<E2M1>::Table)": tilings.E4M3_TABLES_BYTES,
        "kTables * sizeof(ToE4M3<Int4>::Table)": tilings.E4M3_TABLES_BYTES,
    }
    assert_in_cpp(
        ["gemm/gemm.cu", "experts/sort.cu", "experts/quantize_rows.cuh", "experts/buckets.cuh"],
        [
            *(f"{name} == {value}" for name, value in equal.items()),
            *(f"{name} <= {value}" for name, value in at_most.items()),
        ],
    )


def test_a_wrong_size_is_caught():
    with pytest.raises(AssertionError, match="static assertion failed"):
        assert_in_cpp(["experts/indices.cuh"], ["sizeof(TokenTile) == 12"])
