"""FSDP2 trains packed models as one process does: two ranks over gloo, and one over NCCL."""

import os
import subprocess
import sys

import pytest
import torch

import cuquant as cq
from cuquant.nn import quantize_model
from tests.nn import sharded
from tests.nn.models import assert_near, tiny


def run_ranks(device, folder, *checks):
    ranks = 2 if device == "cpu" else 1
    command = [sys.executable, "-m", sharded.__name__, device, str(folder)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks), *checks], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert not any(each.wait(timeout=600) for each in processes)
    finally:
        for each in processes:
            each.kill()


def test_two_ranks_train_and_resume_every_format_on_half_the_bytes(tmp_path):
    run_ranks("cpu", tmp_path, "formats", "whole_state_dicts", "fast_path")


@pytest.fixture(scope="class")
def mesh(tmp_path_factory):
    with sharded.process_group("cuda", tmp_path_factory.mktemp("group")) as mesh:
        yield mesh


@pytest.mark.gpu
class TestOneRankOverNccl:
    @pytest.mark.parametrize("name", sharded.QUANTIZERS)
    def test_trains_and_resumes(self, name, mesh, tmp_path):
        sharded.formats(mesh, tmp_path, [name])

    @pytest.mark.parametrize("check", [sharded.whole_state_dicts, sharded.fast_path])
    def test_loads_and_infers(self, check, mesh, tmp_path):
        check(mesh, tmp_path)


def test_the_example_trains_the_same_adapter_alone_sharded_and_resumed(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example takes the GPU")
    sharded.write_example_inputs(tmp_path, device)
    run_ranks(device, tmp_path, "trainer")
    _, losses = sharded.run_example(tmp_path, "alone")
    assert losses[-1] < 0.98 * losses[0]
    assert_near(torch.load(tmp_path / "losses-0.pt"), losses, 2**-8)  # given in bfloat16
    alone, spread, resumed = (
        sharded.adapter_in(tmp_path / name) for name in ("alone", "sharded", "resumed")
    )
    assert_near(spread, alone)
    assert_near(resumed, spread, 1e-5)


def test_a_call_leaves_a_host_tensors_storage_resizable():
    weight = cq.quantize(torch.randn(8, 32), "nvfp4")
    cq.linear(torch.ones(1, 32).bfloat16(), weight)
    assert all(part.untyped_storage().resizable() for part in weight.parts if part is not None)


def test_a_tied_head_and_embedding_are_seen_as_tied_so_that_they_are_sharded_together():
    for is_tied in (True, False):
        model = tiny("llama", tie_word_embeddings=is_tied)
        quantize_model(model, "nvfp4", include=["embed_tokens", "lm_head"])
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
