"""The search. Workers check candidates side by side, and then one times them with the GPU to itself.

Every problem gets a first round, of the other backends and the likely tiles, before any gets a second.
Later rounds try the neighbours of each backend's best tile, until that stays the best.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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


class Winner(NamedTuple):
    candidate: Candidate
    choice: Choice

    @property
    def share(self) -> float:
        return self.choice.microseconds / self.choice.microseconds_before


@dataclass
class Problem:
    """The calls that share one key, and what is known of it. The first call is the one that is searched."""

    survey: Survey
    calls: list[Call]
    shares: dict[Candidate, float] = field(default_factory=dict)  # infinite for one that is out
    explored: set[Candidate] = field(default_factory=set)
    # Of each candidate that may win: whether it takes the host longer to launch.
    needs_graphs: dict[Candidate, bool] = field(default_factory=dict)
    # By the same. One that needs CUDA graphs is kept only while it is the faster.
    winners: dict[bool, Winner] = field(default_factory=dict)
    is_searched: bool = False


def nearest(tile: AnyTile, tiles: Sequence[AnyTile]) -> list[AnyTile]:
    """`tiles`, by how many steps of their fields they lie from `tile`."""
    steps = [
        {value: step for step, value in enumerate(sorted(set(each)))} for each in zip(*tiles, strict=True)
    ]

    def distance(other: AnyTile) -> int:
        fields = zip(tile._fields, steps, tile, other, strict=True)
        moves = {name: step[two] - step[one] for name, step, one, two in fields}
        # A larger tile with K split further keeps as many SMs busy, though either step alone may lose.
        is_trade = moves.get("split_k", 0) * (moves.get("block_m", 0) + moves.get("block_n", 0)) > 0
        return sum(map(abs, moves.values())) - is_trade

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
    """`keep(baseline, choices)` is told each result at once. With none, the rules' choice stands."""

    def __init__(
        self,
        pool: Pool,
        timers: Timers,
        earlier: list[Choice],
        keep: Callable[[Baseline, list[Choice]], None],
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

    def _race(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        first = problem.calls[0]
        times = self._times(problem, first, candidates)
        problem.shares |= {each: after / before for each, (before, after) in times.items()}
        faster = [each for each in times if problem.shares[each] <= _WINS]
        problem.needs_graphs |= dict.fromkeys(faster, False)
        if short := [each for each in faster if times[each][1] < _HIDES_ITS_LAUNCH]:
            launches = self._times(problem, first, short, self._timers.host)
            for each in short:
                before, after = launches.get(each, (1, math.inf))
                problem.needs_graphs[each] = after > _LAUNCHES_AS_SOON * before

    def _confirmed(self, problem: Problem, candidate: Candidate, to_beat: float) -> Choice | None:
        """The fastest of many is partly luck, so it is timed again. It must lose at no other call."""
        first, *others = problem.calls
        before, after = self._times(problem, first, [candidate]).get(candidate, (1, math.inf))
        if after / before > to_beat:
            return None
        for call in others:
            times = self._passing(problem, call, [candidate]) and self._times(problem, call, [candidate])
            if not times or times[candidate][1] > _IS_NO_SLOWER * times[candidate][0]:
                return None
        needs_graphs = problem.needs_graphs[candidate]
        return problem.survey.baseline.replaced_by(candidate, round(before, 3), round(after, 3), needs_graphs)

    def _find_winner(self, problem: Problem, needs_graphs: bool) -> None:
        """Among the candidates of one kind. It must beat each winner that could run in its place."""
        shares, winners = problem.shares, problem.winners
        held = [winners[kind] for kind in {False, needs_graphs} if kind in winners]
        ahead = min((shares[each.candidate] for each in held), default=math.inf)
        to_beat = min((each.share for each in held), default=_WINS)
        rivals = [each for each, kind in problem.needs_graphs.items() if kind == needs_graphs]
        for best in sorted((each for each in rivals if shares[each] < ahead), key=shares.__getitem__):
            if choice := self._confirmed(problem, best, to_beat):
                winners[needs_graphs] = Winner(best, choice)
                return
            shares[best] = math.inf

    def _round(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        problem.shares |= dict.fromkeys(candidates, math.inf)
        passing = self._passing(problem, problem.calls[0], candidates)
        for start in range(0, len(passing), _MOST_IN_A_RACE):
            self._race(problem, passing[start : start + _MOST_IN_A_RACE])
        winners = problem.winners
        self._find_winner(problem, needs_graphs=False)
        if len(winners) == 2 and winners[False].share <= winners[True].share:
            del winners[True]
        self._find_winner(problem, needs_graphs=True)
        problem.is_searched = True
        self._keep(problem.survey.baseline, [each.choice for each in winners.values()])

    def _first_round(self, problem: Problem) -> list[Candidate]:
        """An earlier run's winners must win again."""
        baseline, likely, tiles = problem.survey
        if not self._passing(problem, problem.calls[0], [Candidate(baseline.backend)]):
            return []
        again = [
            Candidate(earlier.backend, tile)
            for earlier in filter(baseline.is_replaced_in, self._earlier)
            for tile in tiles.get(earlier.backend, ())
            if tile._asdict() == earlier.tile
        ]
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
