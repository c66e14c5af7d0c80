"""Runs random cases of every op, and goes on past failures."""

import argparse
import itertools
import math
import os
import sys
import time
from collections import Counter

from tests.differential import workers
from tests.differential.case import FAMILY
from tests.differential.catalog import OPS, Run, op_of
from tests.support.backends import has_gpu


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    add = parser.add_argument
    add("--on", choices=("gpu", "simulator", "reference"), help="default: a GPU if there is one")
    add("--seed", type=int, default=0)
    add("--cases", type=int, help="how many to run (default: 2000, or no limit with --seconds)")
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    add("--case", type=int, help="run just this one, in this process")
    add("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP", help=", ".join(OPS))
    add(
        "--each",
        type=int,
        default=50,
        help=f"cases of each family, at most {FAMILY}; fewer meet more kernels",
    )
    add("--larger", type=int, default=1, help="make most arrays this many times as large")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    add("--no-pool", action="store_true", help="allocate each array exactly, for memcheck")
    add("--architecture", type=int, choices=(75, 80, 89, 120), help="run only that GPU's kernels")
    add("--show", type=int, default=5, help="failures to print in full")
    return parser.parse_args()


def families_of(arguments):
    left = arguments.cases or (2000 if arguments.seconds == math.inf else math.inf)
    for first in itertools.count(0, FAMILY):
        if left == 0:
            return
        if op_of(first) in arguments.ops:
            count = min(arguments.each, FAMILY, left)
            left -= count
            yield range(first, first + count)


def main():
    arguments, start = parse_arguments(), time.monotonic()
    backend = arguments.on or ("gpu" if has_gpu() else "simulator")
    run = Run(
        backend, arguments.seed, arguments.larger, not arguments.no_pool, arguments.architecture
    )
    if arguments.case is not None:
        failure = run.failure(arguments.case)
        print(failure or f"{op_of(arguments.case)} passed")
        return failure is not None

    for library in ("OMP", "OPENBLAS"):  # the processes already take every core
        os.environ[f"{library}_NUM_THREADS"] = "1"
    cases, spent, failed = Counter(), Counter(), {op: [] for op in OPS}
    found = workers.outcomes(run, families_of(arguments), arguments.jobs, start + arguments.seconds)
    for number, failure, seconds in found:
        op = op_of(number)
        cases[op] += 1
        spent[op] += seconds
        if failure:
            is_new = all(other // FAMILY != number // FAMILY for other in failed[op])
            failed[op].append(number)
            if is_new and arguments.show:
                arguments.show -= 1
                print(failure, flush=True)

    print(f"{'op':20} {'cases':>7} {'seconds':>8} {'failed':>7}")
    for op in arguments.ops:
        print(
            f"{op:20} {cases[op]:7} {spent[op]:8.1f} {len(failed[op]):7}", *sorted(failed[op])[:8]
        )
    failures, elapsed = sum(map(len, failed.values())), time.monotonic() - start
    print(
        f"{failures} of {cases.total()} failed on the {backend}, seed {run.seed}, {elapsed:.0f} s"
    )
    return failures > 0 or not cases


if __name__ == "__main__":
    sys.exit(main())
