"""Runs cases in parallel processes. A case that ruins its process costs only itself."""

import multiprocessing
import time
from contextlib import suppress
from multiprocessing.connection import wait

# A case that takes this long has failed. The simulator needs over a minute for the largest.
STUCK_SECONDS = {"gpu": 60, "reference": 60, "simulator": 600}


def _has_lost_the_gpu():
    """After a fault in a kernel, every call in the process fails."""
    import cupy

    try:
        cupy.cuda.runtime.deviceSynchronize()
    except cupy.cuda.runtime.CUDARuntimeError:
        return True
    return False


def _serve(run, connection):
    while True:
        failure = run.failure(connection.recv())
        is_spent = failure is not None and run.backend == "gpu" and _has_lost_the_gpu()
        connection.send((failure, is_spent))


class _Worker:
    """A process, and the family that it is working through."""

    def __init__(self, run):
        self._run, self.numbers = run, []
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._run, theirs))
        self._process.start()
        theirs.close()

    def fileno(self):
        return self._connection.fileno()

    def begin(self):
        self._began = time.monotonic()
        self._connection.send(self.numbers[0])

    @property
    def seconds(self):
        return time.monotonic() - self._began

    def finish(self):
        number, seconds = self.numbers.pop(0), self.seconds
        failure, is_spent = self._run.report(number, "it hung, or its process died"), True
        with suppress(EOFError, ConnectionError):
            if self._connection.poll():
                failure, is_spent = self._connection.recv()
        if is_spent:
            self.stop()
            self._start()
        return number, failure, seconds

    def stop(self):
        self._process.kill()
        self._process.join()


def outcomes(run, families, jobs, deadline):
    """Yields each case's number, its failure or None, and the seconds that it took."""
    workers = [_Worker(run) for _ in range(jobs)]
    ready = busy = workers
    try:
        while busy and time.monotonic() < deadline:
            for worker in ready:
                worker.numbers = worker.numbers or list(next(families, ()))
                if worker.numbers:
                    worker.begin()
            busy = [worker for worker in workers if worker.numbers]
            stuck = [worker for worker in busy if worker.seconds > STUCK_SECONDS[run.backend]]
            ready = stuck or wait(busy, timeout=0.2)
            for worker in ready:
                yield worker.finish()
        for worker in set(busy) - set(ready):
            print(f"time ran out {worker.seconds:.0f} s into case {worker.numbers[0]}")
    finally:
        for worker in workers:
            worker.stop()
