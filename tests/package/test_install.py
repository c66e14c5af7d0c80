"""The package as users get it: from a wheel, and with pieces of CUDA missing."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cuquant.cuda.runtime.sources import digest
from tests.support.backends import has_gpu

ROOT = Path(__file__).parents[2]
HOST_CALL = "import cuquant as cq; print(cq.fake_quantize([6, 5], 'mxfp4').tolist())\n"
OPEN_GPU = """
try:
    from cuquant.cuda.runtime.launcher import open_gpu
    open_gpu(0)
except (ImportError, RuntimeError) as error:
    print(error)
"""
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


def python(*arguments, cwd=ROOT, **variables):
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True)


def test_importing_loads_no_framework():
    code = "import sys; print(*{'cupy', 'cuda', 'torch', 'jax'} & set(sys.modules))"
    assert python("-c", HOST_CALL + code) == "[6.0, 4.0]\n\n"


def test_without_cupy():
    output = python("-c", "import sys; sys.modules['cupy'] = None\n" + HOST_CALL + OPEN_GPU)
    assert output.startswith("[6.0, 4.0]\n") and "pip install '.[cuda13]'" in output


@needs_cupy
def test_without_a_gpu_or_its_driver():
    output = python("-c", HOST_CALL + OPEN_GPU, CUDA_VISIBLE_DEVICES="")
    assert output.startswith("[6.0, 4.0]\n") and "needs an NVIDIA GPU, and a driver" in output


@needs_cupy
def test_without_nvrtc_or_with_an_old_gpu(monkeypatch):
    from cuquant.cuda.runtime import launcher as runtime

    def missing():
        raise RuntimeError("CuPy failed to load libnvrtc.so.13")

    old = {"major": 7, "minor": 0}
    monkeypatch.setattr(runtime.cupy.cuda.runtime, "getDeviceProperties", lambda number: old)
    with pytest.raises(ValueError, match="needs sm_75 or later; GPU 99 is sm_70"):
        runtime.open_gpu(99)
    monkeypatch.setattr(runtime.cupy.cuda.nvrtc, "getVersion", missing)
    with pytest.raises(RuntimeError, match=r"cannot load NVRTC: .*cuda13"):
        runtime.open_gpu(99)


@needs_cupy
@pytest.mark.parametrize(("nvrtc", "architecture"), [((12, 4), 80), ((12, 9), 90)])
def test_an_old_compiler_gets_the_portable_kernels_and_a_warning(
    monkeypatch, recwarn, nvrtc, architecture
):
    from cuquant.cuda.runtime import launcher as runtime

    h100 = {"major": 9, "minor": 0, "multiProcessorCount": 132, "sharedMemPerBlockOptin": 232448}
    monkeypatch.setattr(runtime.cupy.cuda.runtime, "getDeviceProperties", lambda number: h100)
    monkeypatch.setattr(runtime.cupy.cuda.nvrtc, "getVersion", lambda: nvrtc)
    monkeypatch.setattr(runtime, "_largest_cluster", lambda *_: 16)
    monkeypatch.delenv("CUQUANT_PORTABLE", raising=False)
    assert runtime.open_gpu.__wrapped__(0).device.architecture == architecture
    said = [str(each.message) for each in recwarn]
    assert any("NVRTC 12.4 is older than 12.9" in each for each in said) == (architecture == 80)


def test_a_wheel_works_elsewhere(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("cuquant", "kernels_cu"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    shutil.rmtree(source)

    def modules(root):
        return {path.relative_to(root) for path in (root / "cuquant").rglob("*.py")}

    assert modules(site) == modules(ROOT)
    code = (
        HOST_CALL + "from cuquant.cuda.runtime import sources; "
        "print(sources.KERNELS, sources.digest())\n"
    )
    want = f"[6.0, 4.0]\n{site / 'cuquant' / 'kernels_cu'} {digest()}\n"
    if has_gpu():
        code += "import cupy; print(cq.fake_quantize(cupy.asarray([6, 5], 'f'), 'mxfp4'))"
        want += "[6. 4.]\n"
    assert python("-c", code, cwd=tmp_path, PYTHONPATH=str(site)) == want
    assert "cuquant" in python(site / "bin" / "cuquant", "info", cwd=tmp_path, PYTHONPATH=str(site))
