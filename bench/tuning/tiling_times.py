"""Times GEMMs under tilings that are forced on the planner."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from unittest import mock

import cupy

import cuquant as cq
from bench.cases.matmul import random_weight
from bench.harness import normal
from bench.weights import OPTIONS, as_inputs
from cuquant.cuda.gemm import choice
from cuquant.cuda.gemm.tilings import GemmTiling, GemvTiling
from cuquant.cuda.runtime import timing
from cuquant.interop import gpu_kind

COMPILING_THREADS = 16
REPLAYS = 3
RESTING_CALLS = 60

_forced = threading.local()


@lru_cache(maxsize=len(OPTIONS))
def _weights(name: str, rows: int, columns: int) -> list[cq.QuantizedArray]:
    weight = random_weight(name, rows, columns)
    return [weight.map(cupy.copy) for _ in range(timing.copies_for_cold_cache(weight.nbytes))]


def _compile(key: Any, tiling: Any) -> None:
    """A small GEMM has the same kernel."""
    inputs, name, _, _, transpose, _ = key
    _forced.tiling = tiling
    x = as_inputs(inputs, normal((4, 1024)))
    cq.linear(x, random_weight(name, 1024, 1024), transpose=bool(transpose))


def _without_split(tiling: GemmTiling | GemvTiling) -> GemmTiling | GemvTiling:
    return replace(tiling, split_k=1) if isinstance(tiling, GemmTiling) else tiling


def times(trials: Mapping[Any, Sequence[Any]]) -> Iterator[tuple[Any, Any, float]]:
    """Keys are those of fit_tilings.py."""
    uncached = gpu_kind.prepare.__wrapped__
    with mock.patch.object(choice, "choose", lambda *_: _forced.tiling):
        kernels = {
            (*key[:2], key[4], _without_split(each)): key
            for key, own in trials.items()
            for each in own
        }
        with (
            mock.patch.object(gpu_kind, "prepare", uncached),
            ThreadPoolExecutor(COMPILING_THREADS) as pool,
        ):
            list(pool.map(_compile, kernels.values(), [tiling for *_, tiling in kernels]))
        for key, tilings in trials.items():
            inputs, name, rows, columns, transpose, tokens = key
            x = as_inputs(inputs, normal((tokens, rows if transpose else columns)))
            gemm = partial(cq.linear, x, transpose=bool(transpose))
            calls = [partial(gemm, weight) for weight in _weights(name, rows, columns)]
            for _forced.tiling in tilings:
                gpu_kind.prepare.cache_clear()
                microseconds = timing.microseconds(calls, REPLAYS)
                yield key, _forced.tiling, microseconds
                # Long GEMMs would otherwise slow the next through the GPU's power limit.
                time.sleep(RESTING_CALLS * microseconds / 1e6)
