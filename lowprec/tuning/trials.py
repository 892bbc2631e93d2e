"""What a worker does for the search: it lists a call's candidates, checks one, or times several."""

import contextvars
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from operator import truediv
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lowprec import dispatch
from lowprec.accuracy.comparisons import Mismatch, row_errors, same_kind
from lowprec.backends import REFERENCE, tuned
from lowprec.backends.tuning_file import Choice
from lowprec.bench.timing import copies_past_cache, host_microseconds, median_microseconds, times_in_turns
from lowprec.envconfig import state
from lowprec.envconfig.settings import AUTO, forced_backends
from lowprec.interfaces import Problem, Quantizer
from lowprec.interfaces.tuning import AnyTile, Tunable
from lowprec.testing.trial import Outcome, fresh_memory_poisoned
from lowprec.tuning.calls import Built, Call

# Times a row's bound, for one value. A row's norm would hide a wrong column among thousands.
_ONE_VALUE = 8
_MOST_COPIES = 128
_LAUNCHES_A_TURN = 50
_LAUNCH_ROUNDS = 25

# It takes functions by name, and their arguments, and gives each one's microseconds.
Timer = Callable[[Mapping[str, Callable[..., Any]], tuple[Any, ...]], dict[str, float]]


class Timers(NamedTuple):
    device: Timer
    host: Timer


class Candidate(NamedTuple):
    backend: str
    tile: AnyTile = None  # None: the backend's own

    def __str__(self) -> str:
        fields = {} if self.tile is None else self.tile._asdict()
        return " ".join([self.backend, *(f"{name}={value}" for name, value in fields.items())])


class Baseline(NamedTuple):
    """A problem's key, and the backend that the rules choose for it."""

    key: str
    backend: str

    def is_replaced_in(self, choice: Choice) -> bool:
        return self == (choice.problem, choice.instead_of)

    def replaced_by(
        self, candidate: Candidate, before: float, after: float, needs_cuda_graphs: bool = False
    ) -> Choice:
        return Choice(
            problem=self.key,
            instead_of=self.backend,
            backend=candidate.backend,
            tile=None if candidate.tile is None else candidate.tile._asdict(),
            microseconds=after,
            microseconds_before=before,
            needs_cuda_graphs=needs_cuda_graphs,
        )


class Survey(NamedTuple):
    baseline: Baseline
    likely: list[Candidate]
    tiles: dict[str, list[AnyTile]]  # all that each backend has


@functools.lru_cache(1)
def _built(call: Call, device: torch.device) -> Built:
    _expected.cache_clear()
    # The other workers need the memory.
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    return call.build(device)


@functools.lru_cache(1)
def _expected(call: Call, device: torch.device) -> torch.Tensor:
    """The input is quantized as the user's flags have it, since a vendor's quantizer has other bytes."""
    operation, args, kwargs, _ = _built(call, device)
    quantizer = forced_backends(state.settings()).get(Quantizer.operation, AUTO)
    with state.override(lowprec_backend=f"{REFERENCE},{Quantizer.operation}={quantizer}"):
        return operation.function(*args, **kwargs)


def _problem(built: Built) -> Problem:
    return built.operation.describe(*built.args, **built.kwargs)


def survey(call: Call, device: torch.device) -> Survey:
    built = _built(call, device)
    with state.override(lowprec_tuning="off"):
        # A backend that fails its known answer in this call is then no longer the rules' choice.
        built.operation.function(*built.args, **built.kwargs)
        problem = _problem(built)
        usual = str(dispatch.choose(problem, state.current()).backend)
        rivals = dispatch.rivals(problem, state.current())
    likely = [Candidate(name) for name in rivals if name != usual]
    tiles = {}
    for name, implementation in dispatch.implementations_of(problem.operation).items():
        if name in rivals and isinstance(implementation, Tunable):
            tiles[name] = list(implementation.tiles(problem))
            likely += [Candidate(name, tile) for tile in implementation.likely_tiles(problem)]
    return Survey(Baseline(tuned.key_of(problem), usual), likely, tiles)


def _pinned(baseline: Baseline, candidate: Candidate, device: torch.device) -> contextvars.Context:
    """Where dispatch finds the candidate in its tuning, so that it runs just as a user's call would."""
    with state.override(lowprec_tuning="off"):
        state.current().tunings[device] = tuned.Tuning.of("a trial", [baseline.replaced_by(candidate, 1, 1)])
        return contextvars.copy_context()


def _compare(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    """On the device, since a result may have a hundred million values."""
    same_kind("the result", actual, expected.dtype, expected.shape)
    actual = actual.float()
    expected = expected.float()
    if not (error := row_errors(actual, expected).max().item()) <= bound:
        raise Mismatch(f"a row has a relative error of {error:.2g}, and {bound:.2g} is allowed")
    sizes = expected.abs().maximum(expected.square().mean(-1, keepdim=True).sqrt())
    if wrong := int(((actual - expected).abs() > min(_ONE_VALUE * bound, 1) * sizes).sum()):
        raise Mismatch(f"{wrong} of {actual.numel()} values are far from the reference's")


def check(call: Call, baseline: Baseline, candidate: Candidate, device: torch.device) -> Outcome:
    built = _built(call, device)
    context = _pinned(baseline, candidate, device)
    run = functools.partial(context.run, built.operation.function, *built.args, **built.kwargs)
    with fresh_memory_poisoned():
        result = run()
        second = run()
    choice = context.run(dispatch.explain_problem, _problem(built))
    if choice.backend != candidate.backend:
        return Outcome("rejected", tuple(choice.rejected[candidate.backend]))
    _compare(result, _expected(call, device), built.bound)
    if candidate != Candidate(baseline.backend) and not torch.equal(result, second):
        raise Mismatch("a second call gave other bits")
    return Outcome("passed")


def race(
    call: Call, baseline: Baseline, candidates: Sequence[Candidate], timer: Timer, device: torch.device
) -> list[float]:
    """The microseconds of the rules' choice, and then of each candidate."""
    operation, args, kwargs, _ = _built(call, device)
    rivals = {
        str(each): functools.partial(_pinned(baseline, each, device).run, operation.function, **kwargs)
        for each in (Candidate(baseline.backend), *candidates)
    }
    times = timer(rivals, args)
    return [times[name] for name in rivals]


def by_graph_replay(rivals: Mapping[str, Callable[..., Any]], args: tuple[Any, ...]) -> dict[str, float]:
    """As `lowprec bench` times: in turns, on copies that have left the cache, as a model's weights have."""
    size = sum(each.nbytes for each in pytree.tree_leaves(args) if isinstance(each, torch.Tensor))
    count = min(copies_past_cache(size), _MOST_COPIES)
    # A clone would lose a weight's padding, and a deep copy of the whole weight its prepared layout.
    copies = [pytree.tree_map_only(torch.Tensor, copy.deepcopy, args) for _ in range(count)]
    return median_microseconds(
        {name: [functools.partial(run, *each) for each in copies] for name, run in rivals.items()}
    )


def by_host_clock(rivals: Mapping[str, Callable[..., Any]], args: tuple[Any, ...]) -> dict[str, float]:
    """A host's speed jumps by more than launches differ, so each turn is divided by its round's first."""
    calls = {name: functools.partial(run, *args) for name, run in rivals.items()}
    clock = functools.partial(host_microseconds, count=_LAUNCHES_A_TURN)
    times = times_in_turns(clock, calls, _LAUNCH_ROUNDS)
    usual = next(iter(times.values()))
    return {name: median(usual) * median(map(truediv, own, usual)) for name, own in times.items()}


TIMERS = {"cuda": Timers(by_graph_replay, by_host_clock)}
