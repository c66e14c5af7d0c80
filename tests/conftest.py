import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from cuquant.cuda.runtime.sources import digest
from tests import simulator
from tests.support.backends import BACKENDS, has_gpu

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the GPU
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.helpers")

NO_GPU = "no GPU"
LARGE_BYTES = 48 * 10**9
PASSED_DIGEST = Path(__file__).with_name("kernels.digest")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not has_gpu():
        raise pytest.UsageError("--require-gpu was given, and CuPy finds no GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip(NO_GPU)


@pytest.fixture(autouse=True)
def room_for_large_tests(request):
    if not request.node.get_closest_marker("large"):
        yield
        return
    import cupy

    if cupy.cuda.Device().mem_info[1] < LARGE_BYTES:
        pytest.skip(f"needs {LARGE_BYTES // 10**9} GB of GPU memory")
    with FileLock(request.config.cache.mkdir("locks") / "large"):
        yield
        cupy.get_default_memory_pool().free_all_blocks()


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NO_GPU in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(f"No GPU: skipped {count} GPU tests (--require-gpu fails)")
    if PASSED_DIGEST.read_text().strip() != digest():
        terminalreporter.write_line(
            "kernels_cu/ has changed since it last passed on a GPU. Once it passes there, "
            f"write {digest()} to tests/{PASSED_DIGEST.name}",
            yellow=True,
        )


def _backend_fixture(*names):
    needs_simulator = pytest.mark.skipif(
        not simulator.AVAILABLE, reason="needs g++ on x86-64 Linux"
    )
    marks = {"reference": (), "simulator": needs_simulator, "gpu": pytest.mark.gpu}

    @pytest.fixture(params=[pytest.param(name, marks=marks[name.split("-")[-1]]) for name in names])
    def fixture(request):
        with BACKENDS[request.param].active() as chosen:
            yield chosen

    return fixture


# Every back end; those that run kernels, to compare with the reference; those again with the paths
# of smaller GPUs; real GPUs alone; and those that are quick enough for thousands of tokens.
backend = _backend_fixture("reference", "simulator", "gpu")
kernels = _backend_fixture("simulator", "gpu")
any_kernels = _backend_fixture("simulator", "gpu", "small-simulator", "small-gpu")
gpu = _backend_fixture("gpu")
any_gpu = _backend_fixture("gpu", "small-gpu")
quick_backend = _backend_fixture("reference", "gpu")
turing = _backend_fixture("turing-simulator", "turing-gpu")
