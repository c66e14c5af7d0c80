"""Every kernel compiles for every architecture, with no warning and no local memory."""

import re

import pytest

from cuquant.cuda.runtime.sources import KERNELS
from tests import sanitize
from tests.support.sketch import SMALL_GPU, Planner
from tests.variants import all_variants

nvrtc = pytest.importorskip("tests.support.nvrtc", reason="needs cuda-bindings")

VARIANTS = all_variants()


@pytest.mark.parametrize(
    ("kernel", "architecture"), VARIANTS, ids=[f"sm_{a}-{kernel.name}" for kernel, a in VARIANTS]
)
def test_compiles_cleanly(kernel, architecture):
    compiled = nvrtc.compile_kernel(kernel, architecture)
    assert compiled.local_bytes == 0, compiled.log
    assert "warning" not in compiled.log and "Performance Loss" not in compiled.log


def test_every_kernel_is_compiled_and_sanitized():
    code = "".join(path.read_text() for path in KERNELS.rglob("*.cu"))
    defined = set(re.findall(r"__global__[^{]*?\s(?!__)(\w+)\(\s*(?:const |\w+\*? \w|\w+<)", code))
    planners = [Planner(), Planner(SMALL_GPU)]  # as the sanitizer's script runs them
    for planner in planners:
        for call in sanitize.all_calls(planner):
            call()
    sanitized = [launch.kernel for planner in planners for launch in planner.launches]
    for kernels in (sanitized, dict(VARIANTS)):
        assert {kernel.name.partition("<")[0] for kernel in kernels} == defined


def test_the_cover_stays_small():
    assert len(VARIANTS) <= 680
