"""Fit the planner's rates to timings of every tiling, and report what its choices lose.

With --measure, on an H100, it first times the tilings and rewrites their CSV file. The fit needs
no GPU, but SciPy. Every third layer is left out of it, and the loss is reported for those apart.
"""

import argparse
import csv
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from bench.weights import INPUT_KINDS, KINDS
from cuquant.cuda.gemm import choice, cost
from cuquant.cuda.gemm.candidates import candidates, with_split_k
from cuquant.cuda.gemm.problem import Problem
from cuquant.cuda.gemm.tilings import GemmTiling
from cuquant.cuda.gemm.weights import MAX_SPAN
from cuquant.cuda.runtime.plan import Device


class Target(NamedTuple):
    device: Device
    data: Path
    rates: str  # their name in cost.py


HOPPER = Target(Device(90, 132, 227 * 1024, 16), Path(__file__).with_name("tilings.csv"), "FITTED")
PORTABLE = Target(Device(80, 132, 227 * 1024), HOPPER.data.with_name("portable.csv"), "PORTABLE")
LAYERS = [
    *((4096, 4096), (5760, 2880), (6144, 4096)),
    *((14336, 4096), (28672, 8192), (3584, 18944)),
    *((1024, 4096), (4096, 14336), (2880, 2880)),
    *((2048, 2048), (8192, 2048), (18944, 3584)),
]
LEFT_OUT = LAYERS[2::3]
TOKENS = (16, 32, 64, 96, 128, 256, 512, 1024, 4096)
WEIGHTS = ("mxfp4", "nvfp4", "int4", "nf4", "fp8 rows", "fp8 tiles")
A8_FORMATS = (("fp8 rows", "fp8 rows"), ("fp8 rows", "mxfp4"), ("fp8 by 128", "fp8 tiles"))
LONG_MICROSECONDS, LONG_WEIGHT = 150, 3  # such GEMMs are few, and cost users the most
PROBLEM_COLUMNS = ("inputs", "weight", "rows", "columns", "transpose", "m")
TILING_COLUMNS = ("block_m", "consumers", "mma_tiles", "swapped", "split_k")

Key = tuple[str, str, int, int, int, int]  # as PROBLEM_COLUMNS
Timings = dict[Key, dict[GemmTiling, float]]


def problem_of(key: Key) -> Problem:
    inputs, weight, rows, columns, transpose, tokens = key
    sides = (columns, rows) if transpose else (rows, columns)
    kind = KINDS[weight]
    if transpose and not kind.span:  # the scales of rows then go on the weights
        kind = kind._replace(span=MAX_SPAN)
    return Problem(kind, tokens, *sides, bool(transpose), inputs=INPUT_KINDS.get(inputs))


def keys() -> Iterator[Key]:
    """mxfp4 meets every shape, and the other weights and the 8-bit inputs take turns."""
    for layer_number, layer in enumerate(LAYERS):
        for token_number, tokens in enumerate(TOKENS):
            turn = layer_number + token_number
            yield ("", WEIGHTS[0], *layer, 0, tokens)
            yield ("", WEIGHTS[1 + turn % 5], *layer, 0, tokens)
            yield ("", WEIGHTS[turn % 6], *layer, 1, tokens)
            yield (*A8_FORMATS[turn % 3], *layer, 0, tokens)


def _is_sampled(key: Key) -> bool:
    """The mma.sync path is timed on fewer: it has no FP8, and splits K in more ways."""
    return not key[0] and key[-1] not in (96, 512) and (not key[4] or key[2:4] in LAYERS[::3])


def plausible(target: Target, problem: Problem) -> list[GemmTiling]:
    """Without tiles that are far too wide or too narrow, or splits that leave most SMs idle."""
    found = [
        split
        for tiling in candidates(target.device, problem)
        if min(problem.m // 8, 128 if target is HOPPER else 64)
        <= tiling.block_m
        <= max(2 * problem.m, 64)
        for split in with_split_k(target.device, problem, tiling)
    ]
    busiest = min(max(each.tile_count(problem) * each.split_k for each in found), 132)
    return [each for each in found if 3 * each.tile_count(problem) * each.split_k >= busiest]


def columns_of(tiling: GemmTiling) -> tuple[int, ...]:
    return tiling.block_m, tiling.consumers, tiling.mma_tiles, int(tiling.swapped), tiling.split_k


def measure(target: Target) -> None:
    os.environ["CUQUANT_PORTABLE"] = str(int(target is PORTABLE))
    from bench.tuning.tiling_times import times

    trials = {
        key: plausible(target, problem_of(key))
        for key in keys()
        if target is HOPPER or _is_sampled(key)
    }
    with target.data.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*PROBLEM_COLUMNS, *TILING_COLUMNS, "microseconds"])
        for key, tiling, time in times(trials):
            writer.writerow([*key, *columns_of(tiling), f"{time:.2f}"])


def read(target: Target) -> Timings:
    timings: Timings = defaultdict(dict)
    with target.data.open(newline="") as file:
        _, *rows = csv.reader(file)
    for inputs, weight, *numbers, time in rows:
        rows_of_w, columns, transpose, tokens, *shape, splits = map(int, numbers)
        key = inputs, weight, rows_of_w, columns, transpose, tokens
        for tiling in candidates(target.device, problem_of(key)):
            if list(columns_of(tiling)[:-1]) == shape:
                timings[key][replace(tiling, split_k=splits)] = float(time)
    return timings


def fit(target: Target, timings: Timings) -> cost.Rates:
    """Least squares on logarithms. What matters is the order of the tilings near the best."""
    from scipy.optimize import least_squares

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        rates, found = cost.Rates(*np.exp(logarithms).tolist()), []
        for key, times in timings.items():
            problem, measured = problem_of(key), np.array(list(times.values()))
            estimates = [cost.estimate(target.device, problem, tiling, rates) for tiling in times]
            errors, weights = np.log(estimates / measured / 1000), (measured.min() / measured) ** 3
            weights *= LONG_WEIGHT if measured.min() > LONG_MICROSECONDS else 1
            shared = np.average(errors, weights=weights)
            found += [*(weights * (errors - shared)), 0.3 * shared]
        return np.array(found)

    solved = least_squares(
        residuals, np.log(cost.rates_of(target.device)), loss="soft_l1", f_scale=0.03, ftol=1e-4
    )
    return cost.Rates(*(float(f"{rate:.3g}") for rate in np.exp(solved.x)))


def losses(target: Target, timings: Timings, rates: cost.Rates) -> dict[Key, float]:
    """The time of the planner's tiling over that of the best, less 1."""
    found = {}
    choice.shortlist.cache_clear()
    with mock.patch.object(cost, target.rates, rates):
        for key, times in timings.items():
            chosen = choice.choose(target.device, problem_of(key))
            if isinstance(chosen, GemmTiling):
                # An untimed tiling counts as the worst one.
                by_columns = {columns_of(tiling): time for tiling, time in times.items()}
                time = by_columns.get(columns_of(chosen), max(times.values()))
                found[key] = time / min(times.values()) - 1
    choice.shortlist.cache_clear()
    return found


def report(title: str, found: dict[Key, float]) -> None:
    for part, is_left_out in (("fitted", False), ("left out", True)):
        own = {key: loss for key, loss in found.items() if (key[2:4] in LEFT_OUT) == is_left_out}
        worst = max(own, key=own.__getitem__)
        print(
            f"{title}, {len(own)} GEMMs on layers {part}: "
            f"mean loss {statistics.mean(own.values()):.1%}, worst {own[worst]:.1%} at {worst}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tuning.fit_tilings", description=__doc__)
    parser.add_argument("--measure", action="store_true", help="time the tilings first")
    parser.add_argument("--portable", action="store_true", help="for the mma.sync path")
    args = parser.parse_args()
    target = PORTABLE if args.portable else HOPPER
    if args.measure:
        measure(target)
    timings = read(target)
    report("The rates in cost.py", losses(target, timings, cost.rates_of(target.device)))
    fitted = {key: times for key, times in timings.items() if key[2:4] not in LEFT_OUT}
    rates = fit(target, fitted)
    report("A new fit", losses(target, timings, rates))
    print(rates)


if __name__ == "__main__":
    main()
