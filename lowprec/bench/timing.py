"""Timing by CUDA-graph replay, with inputs rotated past the L2 cache, and by the host's clock."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from lowprec.formats import ceil_div

T = TypeVar("T")
Call = Callable[[], object]
REPLAYS = 9
_CALLS_PER_GRAPH = 12
_CACHES_OF_DATA = 3
_COPIED = 8192 * 8192


def copies_past_cache(nbytes: int) -> int:
    """How many copies of an input it takes for each to leave the cache before its next use."""
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return max(ceil_div(_CACHES_OF_DATA * cache, nbytes), 2)


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    calls[0]()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def _replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The untimed replay keeps the GPU busy while the host queues the timed one.
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def median_microseconds(rivals: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    """The time of one call of each rival. They take turns, so that a drifting clock touches all alike."""
    rounds = {name: list(calls) * ceil_div(_CALLS_PER_GRAPH, len(calls)) for name, calls in rivals.items()}
    graphs = {name: _capture(calls) for name, calls in rounds.items()}
    times = times_in_turns(_replay_microseconds, graphs, REPLAYS)
    return {name: statistics.median(each) / len(rounds[name]) for name, each in times.items()}


def times_in_turns(
    clock: Callable[[T], float], rivals: Mapping[str, T], rounds: int
) -> dict[str, Sequence[float]]:
    """Each `clock(rival)`, round by round. A host's speed drifts, so short turns are fairest."""
    times = [[clock(rival) for rival in rivals.values()] for _ in range(rounds)]
    return dict(zip(rivals, zip(*times, strict=True), strict=True))


def medians_in_turns(
    clock: Callable[[T], float], rivals: Mapping[str, T], rounds: int = REPLAYS
) -> dict[str, float]:
    """Of `clock(rival)`, after a round that warms up."""
    times = times_in_turns(clock, rivals, rounds + 1)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def host_microseconds(call: Call, count: int) -> float:
    """For one of `count` calls, few enough that their launches fit in the GPU's queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1e6 * (time.perf_counter() - start) / count


@functools.cache
def copy_bytes_per_microsecond() -> float:
    """Read and written. Larger copies are slower, which would flatter whatever is compared with this."""
    sources = [
        torch.randn(_COPIED, device="cuda", dtype=torch.bfloat16)
        for _ in range(copies_past_cache(2 * _COPIED))
    ]
    destination = torch.empty_like(sources[0])
    calls = [functools.partial(destination.copy_, source) for source in sources]
    return 2 * destination.nbytes / median_microseconds({"copy": calls})["copy"]
