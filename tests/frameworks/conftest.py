import pytest

from tests.frameworks.places import Jax, Torch


def _place_fixture(*frameworks, devices=("cpu", "gpu")):
    choices = [
        pytest.param(
            (framework, device == "gpu"),
            id=f"{framework.__name__.lower()}-{device}",
            marks=pytest.mark.gpu if device == "gpu" else (),
        )
        for framework in frameworks
        for device in devices
    ]

    @pytest.fixture(params=choices)
    def fixture(request):
        framework, is_gpu = request.param
        return framework(is_gpu)

    return fixture


place = _place_fixture(Torch, Jax)
host_place = _place_fixture(Torch, Jax, devices=["cpu"])
gpu_place = _place_fixture(Torch, Jax, devices=["gpu"])
on_torch = _place_fixture(Torch)
on_torch_cpu = _place_fixture(Torch, devices=["cpu"])
on_torch_gpu = _place_fixture(Torch, devices=["gpu"])
on_jax = _place_fixture(Jax)
on_jax_cpu = _place_fixture(Jax, devices=["cpu"])
