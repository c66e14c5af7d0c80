"""Which op and which kind of GPU each case has, and how one case is run."""

import traceback
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from cuquant.cuda.runtime.plan import NO_BFLOAT16
from tests.differential import (
    activations,
    attention,
    calibration,
    gemm,
    memory,
    norms,
    quantizers,
    transforms,
)
from tests.differential.case import FAMILY, MARGIN, Case
from tests.support.backends import BACKENDS
from tests.support.sketch import DEVICES, SMALL_GPU

# The families of each op in a round. GEMMs have few, since their kernels compile slowly.
SHARES = {
    quantizers.quantize: 5,
    quantizers.fake_quantize: 3,
    quantizers.dequantize: 3,
    quantizers.embedding: 2,
    quantizers.prune: 1,
    quantizers.swizzle_scales: 1,
    activations.activation: 6,
    activations.activation_backward: 5,
    transforms.softmax: 3,
    transforms.softmax_backward: 1,
    transforms.softmax_columns: 2,
    transforms.hadamard: 4,
    norms.norm: 4,
    norms.norm_backward: 2,
    norms.rope: 2,
    norms.route: 2,
    gemm.linear: 3,
    gemm.plain_linear: 1,
    gemm.gated_linear: 2,
    gemm.moe_linear: 2,
    gemm.moe: 2,
    gemm.expert_gradients: 1,
    gemm.quantizing_moe: 1,
    attention.attention: 5,
    attention.append_kv: 2,
    calibration.calibration_sweep: 1,
}
ROUND = [check for turn in range(max(SHARES.values())) for check in SHARES if turn < SHARES[check]]
OPS = [check.__name__ for check in SHARES]


# sm_80's kernels also run on sm_86, which has less shared memory.
_LIMITS = {80: {"shared_bytes": SMALL_GPU.shared_bytes}}


def op_of(number):
    return ROUND[number // FAMILY % len(ROUND)].__name__


@dataclass(frozen=True)
class Run:
    backend: str  # "gpu", "simulator", or "reference", which checks the checks
    seed: int = 0
    larger: int = 1
    has_pool: bool = True
    architecture: int | None = None  # an older one to plan and build every case for

    def failure(self, number):
        """None if the case passes, or else a report with the command that repeats it."""
        rounds, place = divmod(number // FAMILY, len(ROUND))
        check = ROUND[place]
        turn = rounds * SHARES[check] + ROUND[:place].count(check)
        case = Case(self.seed, number, turn, self.larger, MARGIN if self.has_pool else 0)
        case.backend = backend = self._backend_of(case)
        try:
            with (
                backend.active(),
                self._memory(backend, case.stale_byte),
                np.errstate(all="ignore"),
            ):
                check(case)
        except Exception as error:
            if case.is_turing and isinstance(error, TypeError) and NO_BFLOAT16 in str(error):
                return None  # for 8-bit inputs, which it must refuse
            lines = [f"on {getattr(backend, 'device', 'the host')}", *case.calls]
            return self.report(number, "\n".join([*lines, traceback.format_exc(limit=-3)]))
        return None

    def report(self, number, details):
        command = f"python -m tests.differential --on {self.backend} --seed {self.seed}"
        command += f" --larger {self.larger}" * (self.larger != 1) + " --no-pool" * (
            not self.has_pool
        )
        command += f" --architecture {self.architecture}" * bool(self.architecture)
        return f"{op_of(number)} failed: {command} --case {number}\n{details}"

    def _backend_of(self, case):
        backend = BACKENDS[self.backend]
        shares = {"whole": 50, "slice": 10, 75: 8, 80: 20, 89: 8, 120: 4}
        size = self.architecture or case.family.weighted(shares)
        if self.backend == "reference" or size == "whole":
            return backend
        if size != "slice":
            return type(backend)(DEVICES[size]._replace(sms=SMALL_GPU.sms, **_LIMITS.get(size, {})))
        cluster = min(backend.device.largest_cluster, case.family.among(1, 2, 3, 4))
        return type(backend)(backend.device._replace(sms=16, largest_cluster=cluster))

    def _memory(self, backend, stale_byte):
        if backend.is_gpu:
            return (memory.among_canaries if self.has_pool else memory.without_a_pool)(stale_byte)
        backend.dirty(stale_byte)
        return nullcontext()
