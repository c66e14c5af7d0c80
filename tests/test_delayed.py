"""DelayedScaling."""

import numpy as np
import pytest

import cuquant as cq
from cuquant.core.arrays import FLOAT32
from tests.helpers import assert_same_bits, assert_same_parts, case_id, host, normal


def test_the_scale_follows_the_history(backend):
    delayed = cq.DelayedScaling("fp8_e4m3", history=3, margin=1)
    first = cq.quantize(backend.put(np.array([7, -14, np.inf, np.nan], FLOAT32)), delayed)
    assert host(first.data).tolist() == [0x4E, 0xD6, 0x7E, 0x7F]
    assert host(delayed.amax_history).tolist() == [14, 0, 0]

    delayed.update()
    assert host(delayed.amax_history).tolist() == [0, 0, 14]
    assert (host(delayed.scale), host(first.scales)) == (1 / 16, 1)

    second = cq.quantize(backend.put(np.array([3.5, 1, 0, 0], FLOAT32)), delayed)
    assert host(cq.dequantize(second)).tolist() == [3.5, 1, 0, 0]
    scales = []
    for _ in range(5):
        delayed.update()
        scales.append(float(host(delayed.scale)))
    assert scales == [1 / 16, 1 / 16, 1 / 64, 1 / 64, 1 / 64]


@pytest.mark.parametrize(
    "options",
    [{"history": 1}, {"history": 2500, "margin": 32}, {"history": 4, "algorithm": "most_recent"}],
    ids=case_id,
)
def test_kernels_keep_the_state_of_the_reference(kernels, options):
    ours, theirs = (cq.DelayedScaling("fp8_e5m2", **options) for _ in range(2))
    for step, size in enumerate([1, 300, 0, 1e-40, 0.01, 1e37, 5]):
        x = normal((40, 264), FLOAT32, step, size)
        assert_same_parts(cq.quantize(kernels.put(x), ours), cq.quantize(x, theirs))
        assert_same_bits(
            cq.fake_quantize(kernels.put(x / 2), ours), cq.fake_quantize(x / 2, theirs)
        )
        ours.update()
        theirs.update()
        assert_same_bits(ours.amax_history, theirs.amax_history)
        assert_same_bits(ours.scale, theirs.scale)


def test_it_can_be_read_and_updated_before_its_first_input():
    delayed = cq.DelayedScaling("fp8_e4m3", history=2)
    delayed.update()
    assert (delayed.scale, delayed.amax_history.tolist()) == (1, [0, 0])


def test_its_state_stays_where_it_began(kernels):
    delayed, x = cq.DelayedScaling("fp8_e4m3"), normal((4, 8))
    cq.quantize(x, delayed)
    with pytest.raises(ValueError, match="DelayedScaling's state is on the host"):
        cq.quantize(kernels.put(x), delayed)
