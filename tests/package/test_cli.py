"""The demo and info commands."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import cuquant as cq
from cuquant.cli import demo, main
from cuquant.core.arrays import BFLOAT16
from tests.support.checkpoint_files import gpt_oss_experts, write


def fields(output):
    return {line[:14].strip(): line[14:] for line in output.splitlines()}


def run_module(*arguments, before="pass"):
    """`python -m cuquant` in a process that sees no GPU."""
    program = (
        f"import os, runpy, sys; os.environ['CUDA_VISIBLE_DEVICES'] = ''; {before}; "
        "runpy.run_module('cuquant', run_name='__main__')"
    )
    root = Path(cq.__file__).parents[1]
    command = [sys.executable, "-c", program, *arguments]
    return fields(subprocess.check_output(command, cwd=root, text=True))


def test_demo_with_no_gpu_says_that_it_ran_on_the_host():
    printed = run_module("demo")
    assert printed["Ran on"].startswith("the host")
    assert printed["Memory"].endswith("73% saved")
    assert 9 < float(printed["Error"].partition("%")[0]) < 14
    assert "x @ w.T" not in printed


@pytest.mark.parametrize(
    ("format", "saved", "error"),
    [("nvfp4", 72, 10), ("int4", 74, 11), ("nf4", 72, 9), ("fp8_e4m3", 50, 2.6), ("int8", 50, 1)],
)
def test_demo_takes_any_format(capsys, format, saved, error):
    assert main(["demo", "--format", format]) == 0
    printed = fields(capsys.readouterr().out)
    assert printed["Memory"].endswith(f"in {format}: {saved}% saved")
    assert 0.7 < float(printed["Error"].partition("%")[0]) / error < 1.3


def test_info_says_what_to_install():
    printed = run_module("info", before="sys.modules['cupy'] = None")
    assert printed["cuquant"] == cq.__version__
    assert printed["numpy"] == np.__version__
    assert "cuda13 extra" in printed["GPU"]


@pytest.mark.parametrize(
    "command", ["evaluate {0} --text=t", "convert {0} {0}.out --format=nvfp4 --calibration=t"]
)
def test_commands_that_run_a_model_say_all_that_is_missing(tmp_path, monkeypatch, capsys, command):
    source = write(tmp_path / "w.safetensors", {"w": np.ones((4, 32), BFLOAT16)})
    for name in ("torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    assert main([word.format(source) for word in command.split()]) == 1
    advice = "needs torch and transformers: pip install 'cuquant[transformers]'\n"
    assert capsys.readouterr().err.endswith(advice)


def test_demo_takes_the_largest_matrix_that_fits(tmp_path, capsys):
    random = np.random.default_rng(0)
    shapes = {"small": (8, 32), "large": (40, 64), "ragged": (100, 65), "bias": (4096,)}
    tensors = {name: random.normal(size=shape).astype(BFLOAT16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "w.safetensors")
    assert main(["demo", "--weights", str(tmp_path / "w.safetensors")]) == 0
    assert fields(capsys.readouterr().out)["Layer"].startswith("large, 40 x 64")


def test_demo_takes_a_packed_expert_and_says_so(tmp_path, capsys):
    source = write(tmp_path / "w.safetensors", gpt_oss_experts()[0])
    assert main(["demo", "--weights", str(source)]) == 0
    layer = fields(capsys.readouterr().out)["Layer"]
    assert re.search(r"gate_up_proj\[0\] \(quantized already.*128 x 64", layer)


def test_demo_refuses_a_file_with_no_matrix(tmp_path, capsys):
    save_file({"bias": np.ones(32, np.float32)}, tmp_path / "w.safetensors")
    assert main(["demo", "--weights", str(tmp_path / "w.safetensors")]) == 1
    assert re.fullmatch(r"cuquant demo: .* has no .*matrix.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("fault", ["bytes", "result"])
def test_the_host_check_can_fail(fault):
    x, weight = np.ones((1, 32), BFLOAT16), np.ones((4, 32), BFLOAT16)
    q = cq.quantize(weight, "mxfp4")
    y = cq.mxfp4_matmul(x, q)
    (q.data if fault == "bytes" else y)[0, 3] += 1
    with pytest.raises(ValueError, match=f"GPU's .*{fault} differ"):
        demo._check_against_host(x, weight, q, y)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4", "int8"])
def test_demo_on_a_gpu_checks_and_times(capsys, format):
    assert main(["demo", "--format", format]) == 0
    printed = fields(capsys.readouterr().out)
    assert printed["Host check"].startswith("passed on 5,760 rows")
    assert re.fullmatch(r"[\d.]+ us", printed["x @ w.T"])
    assert re.fullmatch(r"[\d.]+ us, [\d.]+ times as long", printed["bf16 cuBLAS"])


@pytest.mark.gpu
def test_info_names_the_gpu_and_its_path(capsys):
    assert main(["info"]) == 0
    printed = fields(capsys.readouterr().out)
    assert re.search(r"sm_\d+", printed["GPU"])
    assert "path" in printed["Kernels"]
