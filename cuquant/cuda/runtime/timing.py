"""Times GPU work by graph replay, with a cold L2."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from cuquant.core.arrays import ceil_div
from cuquant.cuda.runtime.launcher import cupy

FEWEST_CALLS = 4  # in one graph
REPLAYS = 15
MOST_COPIES = 600


def copies_for_cold_cache(nbytes: int) -> int:
    """How many sets of operands of `nbytes` it takes to pass three times the L2.

    Operands too small for that, such as one token's activations, are in the L2 in a model too.
    """
    copies = 3 * cupy.cuda.Device().attributes["L2CacheSize"] // max(nbytes, 1) + 1
    return min(copies, MOST_COPIES)


def in_rotation(calls: Sequence[Callable[[], Any]]) -> list[Callable[[], Any]]:
    return list(calls) * ceil_div(FEWEST_CALLS, len(calls))


def replay_microseconds(replay: Callable[[], Any], stream: Any, replays: int = REPLAYS) -> float:
    """The median time of a replay on `stream`. All are queued first, so the GPU never idles."""
    events = [cupy.cuda.Event() for _ in range(replays + 1)]
    replay()
    for event in events:
        replay()
        event.record(stream)
    events[-1].synchronize()
    return 1000 * statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:]))


def microseconds(calls: Sequence[Callable[[], Any]], replays: int = REPLAYS) -> float:
    """The time of one of `calls`, which do the same work on different CuPy operands."""
    calls = in_rotation(calls)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        calls[0]()
        stream.begin_capture()
        try:
            results = [call() for call in calls]  # the graph writes to these, so they must live
        finally:
            graph = stream.end_capture()
        elapsed = replay_microseconds(graph.launch, stream, replays)
    return elapsed / len(results)
