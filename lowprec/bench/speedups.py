"""A peer's time over ours, across several cases."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lowprec.bench.results import BF16, DEEPGEMM, HUMMING, NON_MX, OURS, TORCH, W4A16, Comparison, GemmResult

GEMM_PEERS = (BF16, TORCH, HUMMING, DEEPGEMM, W4A16, NON_MX)


@dataclass(frozen=True)
class Speedup:
    recipe: str
    m: int
    peer: str
    geometric_mean: float
    worst: float


@dataclass(frozen=True)
class GroupSpeedup:
    group: str
    peer: str
    geometric_mean: float
    worst: float


def _summaries(cases: Iterable[tuple[tuple[Any, ...], dict[str, float]]]) -> Iterator[tuple[Any, ...]]:
    """Each key, which ends in a peer, with the mean and the worst of the times that came under it."""
    ratios = defaultdict(list)
    for key, times in cases:
        ratios[key].append(times[key[-1]] / times[OURS])
    return ((*key, statistics.geometric_mean(each), min(each)) for key, each in ratios.items())


def speedups(gemms: Sequence[GemmResult]) -> list[Speedup]:
    cases = (
        ((result.recipe, result.m, peer), result.microseconds)
        for result, peer in itertools.product(gemms, GEMM_PEERS)
        if peer in result.microseconds
    )
    return [Speedup(*summary) for summary in _summaries(cases)]


def group_speedups(comparisons: Sequence[Comparison]) -> list[GroupSpeedup]:
    cases = (
        (key, result.microseconds)
        for result in comparisons
        for key in itertools.product(result.groups, sorted(result.microseconds.keys() - {OURS}))
    )
    return [GroupSpeedup(*summary) for summary in _summaries(cases)]
