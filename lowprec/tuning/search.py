"""The search. Workers check candidates side by side, and then one times them with the GPU to itself.

Every problem gets a first round, of the other backends and the likely tiles, before any gets a second.
Later rounds try the neighbours of each backend's best tile, until that stays the best.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowprec.backends.tuning_file import Choice
from lowprec.interfaces.tuning import AnyTile
from lowprec.selfcheck.pool import Job, Pool
from lowprec.testing.budgets import VENDORS, budget_of
from lowprec.testing.trial import Outcome
from lowprec.tuning import trials
from lowprec.tuning.calls import Call
from lowprec.tuning.trials import Baseline, Candidate, Survey, Timer, Timers

# Times are shares of the rules' choice's. A smaller gain than this could be noise.
_WINS = 0.98
# At the problem's other calls, such as the lower end of its bucket.
_IS_NO_SLOWER = 1.01
# The same for the host's time, which is noisier.
_LAUNCHES_AS_SOON = 1.05
# In microseconds. A model of shorter kernels is bound by the host, unless CUDA graphs replay it.
_HIDES_ITS_LAUNCH = 100
# A backend whose best tile is further behind the leader gets no more rounds.
_IN_THE_RUNNING = 1.25
_NEIGHBOURS = 12
# Each holds its outputs in a CUDA graph.
_MOST_IN_A_RACE = 8
_MOST_PATIENCE = max(budget.patience for budget in VENDORS.values())


class Dropped(NamedTuple):
    call: Call
    candidate: Candidate | None  # None: the call as the rules run it, so that it was not tuned
    outcome: Outcome


@dataclass
class Problem:
    """The calls that share one key, and what is known of it. The first call is the one that is searched."""

    survey: Survey
    calls: list[Call]
    shares: dict[Candidate, float] = field(default_factory=dict)  # infinite for one that is out
    explored: set[Candidate] = field(default_factory=set)
    winner: Candidate | None = None
    choice: Choice | None = None
    is_searched: bool = False


def nearest(tile: AnyTile, tiles: Sequence[AnyTile]) -> list[AnyTile]:
    """`tiles`, by how many steps of their fields they lie from `tile`."""
    steps = [
        {value: step for step, value in enumerate(sorted(set(each)))} for each in zip(*tiles, strict=True)
    ]

    def distance(other: AnyTile) -> int:
        return sum(abs(step[one] - step[two]) for step, one, two in zip(steps, tile, other, strict=True))

    return sorted(tiles, key=distance)


def _next_round(problem: Problem) -> list[Candidate]:
    shares = problem.shares
    leader = min([1.0, *shares.values()])
    candidates = []
    for backend, tiles in problem.survey.tiles.items():
        tried = [each for each in shares if each.backend == backend and each.tile is not None]
        best = min(tried, key=shares.__getitem__, default=None)
        if best and best not in problem.explored and shares[best] <= _IN_THE_RUNNING * leader:
            problem.explored.add(best)
            near = (Candidate(backend, tile) for tile in nearest(best.tile, tiles))
            candidates += [each for each in near if each not in shares][:_NEIGHBOURS]
    return candidates


class Search:
    """`keep(baseline, choice)` is told each result at once. None means that the rules' choice stands."""

    def __init__(
        self,
        pool: Pool,
        timers: Timers,
        earlier: dict[tuple[str, str], Choice],
        keep: Callable[[Baseline, Choice | None], None],
    ) -> None:
        self._pool = pool
        self._timers = timers
        self._earlier = earlier
        self._keep = keep
        self.problems: list[Problem] = []
        self.dropped: list[Dropped] = []

    def _survey(self, calls: Sequence[Call]) -> None:
        jobs = [Job(trials.survey, (call,), _MOST_PATIENCE) for call in calls]
        found = {job.arguments[0]: result for job, result in self._pool.run(jobs)}
        problems: dict[Baseline, Problem] = {}
        for call in calls:
            if isinstance(result := found[call], Outcome):
                self.dropped.append(Dropped(call, None, result))
            elif result.likely:
                problems.setdefault(result.baseline, Problem(result, [])).calls.append(call)
        self.problems = list(problems.values())

    def _passing(self, problem: Problem, call: Call, candidates: Sequence[Candidate]) -> list[Candidate]:
        baseline = problem.survey.baseline
        jobs = [
            Job(trials.check, (call, baseline, each), budget_of(each.backend).patience, each)
            for each in candidates
        ]
        outcomes = {job.arguments[2]: outcome for job, outcome in self._pool.run(jobs)}
        for each in candidates:
            if outcomes[each].status != "passed":
                is_usual = each == Candidate(baseline.backend)
                self.dropped.append(Dropped(call, None if is_usual else each, outcomes[each]))
        return [each for each in candidates if outcomes[each].status == "passed"]

    def _times(
        self, problem: Problem, call: Call, candidates: Sequence[Candidate], timer: Timer | None = None
    ) -> dict[Candidate, tuple[float, float]]:
        """The microseconds of the rules' choice and of each candidate that lasts, in the same race."""
        arguments = (call, problem.survey.baseline, candidates, timer or self._timers.device)
        ((_, result),) = self._pool.run([Job(trials.race, arguments)])
        if not isinstance(result, Outcome):
            return {each: (result[0], time) for each, time in zip(candidates, result[1:], strict=True)}
        if len(candidates) == 1:
            self.dropped.append(Dropped(call, candidates[0], result))
            return {}
        # One of them failed, and only a race of its own shows which.
        return {
            key: times for each in candidates for key, times in self._times(problem, call, [each]).items()
        }

    def _launches_later(self, problem: Problem, candidate: Candidate, usual_kernel: float) -> bool:
        """A launch that is shorter than the kernel it replaces still makes an eager call faster."""
        times = self._times(problem, problem.calls[0], [candidate], self._timers.host)
        before, after = times.get(candidate, (1, math.inf))
        return after > max(_LAUNCHES_AS_SOON * before, usual_kernel)

    def _confirmed(self, problem: Problem, candidate: Candidate) -> Choice | None:
        """The fastest of many is partly luck, so it is timed again. It must lose at no other call."""
        first, *others = problem.calls
        before, after = self._times(problem, first, [candidate]).get(candidate, (1, math.inf))
        held = problem.choice
        if after / before > (held.microseconds / held.microseconds_before if held else _WINS):
            return None
        for call in others:
            times = self._passing(problem, call, [candidate]) and self._times(problem, call, [candidate])
            if not times or times[candidate][1] > _IS_NO_SLOWER * times[candidate][0]:
                return None
        needs_graphs = after < _HIDES_ITS_LAUNCH and self._launches_later(problem, candidate, before)
        return problem.survey.baseline.replaced_by(candidate, round(before, 3), round(after, 3), needs_graphs)

    def _round(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        shares = problem.shares
        shares |= dict.fromkeys(candidates, math.inf)
        passing = self._passing(problem, problem.calls[0], candidates)
        for start in range(0, len(passing), _MOST_IN_A_RACE):
            times = self._times(problem, problem.calls[0], passing[start : start + _MOST_IN_A_RACE])
            shares |= {each: after / before for each, (before, after) in times.items()}
        while (best := min(shares, key=shares.__getitem__)) != problem.winner and shares[best] <= _WINS:
            if choice := self._confirmed(problem, best):
                problem.winner = best
                problem.choice = choice
            else:
                shares[best] = math.inf
        problem.is_searched = True
        self._keep(problem.survey.baseline, problem.choice)

    def _first_round(self, problem: Problem) -> list[Candidate]:
        """An earlier run's winner must win again."""
        baseline, likely, tiles = problem.survey
        if not self._passing(problem, problem.calls[0], [Candidate(baseline.backend)]):
            return []
        earlier: Any = self._earlier.get(baseline)
        known = tiles.get(earlier.backend, ()) if earlier else ()
        again = [Candidate(earlier.backend, tile) for tile in known if tile._asdict() == earlier.tile]
        return list(dict.fromkeys([*again, *likely]))

    def run(self, calls: Sequence[Call]) -> Iterator[tuple[int, Problem]]:
        """Yields the number of each round and its problem, as it starts."""
        self._survey(calls)
        for problem in self.problems:
            yield 1, problem
            if candidates := self._first_round(problem):
                self._round(problem, candidates)
        number = 1
        while rounds := [(each, found) for each in self.problems if (found := _next_round(each))]:
            number += 1
            for problem, candidates in rounds:
                yield number, problem
                self._round(problem, candidates)
