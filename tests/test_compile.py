"""Every kernel compiles for every architecture, with no warning and no local memory."""

import pytest

from tests.variants import all_variants

nvrtc = pytest.importorskip("tests.nvrtc", reason="needs cuda-bindings")

VARIANTS = all_variants()


@pytest.mark.parametrize(
    ("kernel", "architecture"), VARIANTS, ids=[f"sm_{a}-{kernel.name}" for kernel, a in VARIANTS]
)
def test_compiles_cleanly(kernel, architecture):
    compiled = nvrtc.compile_kernel(kernel, architecture)
    assert compiled.local_bytes == 0, compiled.log
    assert "warning" not in compiled.log and "Performance Loss" not in compiled.log


def test_the_cover_stays_small():
    assert len(VARIANTS) <= 400
