"""Choosing a backend for a problem, and saying why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lowprec.backends import BACKENDS, REFERENCE, Backend, known_answers
from lowprec.envconfig import state
from lowprec.envconfig.settings import AUTO, BACKEND_NAME, Settings, forced_backend, forced_backends
from lowprec.errors import ArgumentError, FlagError, UnsupportedError, suggest, warn_once
from lowprec.formats import Format
from lowprec.interfaces import OPERATIONS, Dequantizer, Implementation, MMProblem, Problem
from lowprec.platform import is_capturing

UNFUSED = object()
_table: dict[str, Backend] = dict(BACKENDS)
# A program may have given its own backend this name before lowprec had one, so it may still.
_REPLACEABLE = ("hopper",)


@dataclass(frozen=True)
class Explanation:
    """The backend that a call would run on (None if it would raise), and why each other one lost."""

    backend: str | None
    rejected: dict[str, list[str]]

    def __str__(self) -> str:
        losers = (f"  {name}: {'; '.join(reasons)}" for name, reasons in self.rejected.items())
        return "\n".join([self.backend or "no backend", *losers])


def is_built_in(name: str | None) -> bool:
    return name in BACKENDS and _table[name] is BACKENDS[name]


def _rank(users: dict[str, Backend]) -> None:
    """Users' backends go first, and hide a built-in one of the same name."""
    global _table
    _table = users | {name: backend for name, backend in BACKENDS.items() if name not in users}
    state.forget_plans()


def _users(without: str) -> dict[str, Backend]:
    return {name: backend for name, backend in _table.items() if name != without and not is_built_in(name)}


def register_backend(name: str, *implementations: Implementation[Any, Any]) -> Callable[[], None]:
    """Add a backend, ranked above all others, and return a function that removes it again."""
    if not isinstance(name, str) or not BACKEND_NAME.fullmatch(name) or name == AUTO:
        raise ArgumentError(f"{name!r} cannot name a backend: use lower-case letters, digits, - and _.")
    if name in _table and not (name in _REPLACEABLE and is_built_in(name)):
        raise ArgumentError(f"There is already a backend named {name!r}; choose another name.")
    operations = {item.operation for item in implementations if isinstance(item, Implementation)}
    if not implementations or len(operations) != len(implementations):
        raise ArgumentError(
            f"Backend {name!r} needs one Quantizer, ScaledMM or PagedAttention, or one of each, not "
            f"{implementations!r}."
        )
    _rank({name: Backend(implementations)} | _users(without=name))
    return lambda: _rank(_users(without=name))


def _unknown_backend(variable: str, name: str) -> str:
    return f"{variable} names {name!r}, which is no backend: {suggest(name, _table)}"


def _check_names(settings: Settings) -> None:
    scopes, forced = [*OPERATIONS, *(format.value for format in Format)], forced_backends(settings)
    for scope in forced:
        if scope and scope not in scopes:
            raise FlagError(
                f"LOWPREC_BACKEND names {scope!r}, which is no operation or format: {suggest(scope, scopes)}"
            )
    # No error yet, because a user's backend may be registered before the first call.
    named = {
        "LOWPREC_BACKEND": forced.values(),
        "LOWPREC_DISABLED_BACKENDS": settings.lowprec_disabled_backends,
    }
    for variable, names in named.items():
        for name in set(names) - {AUTO, *_table}:
            warn_once(_unknown_backend(variable, name))


state.listen(_check_names)


def _forced(problem: Problem, settings: Settings) -> str | None:
    forced = forced_backends(settings)
    if unknown := set(forced.values()) - {AUTO, *_table}:
        raise FlagError(_unknown_backend("LOWPREC_BACKEND", min(unknown)))
    operation = problem.operation
    chosen = forced_backend(settings, operation, problem.format)
    # Dequantizing has one right answer and vendors offer no kernel for it, so forcing a vendor leaves it be.
    incidental = operation == Dequantizer.operation and operation not in forced
    return None if chosen and incidental and not _table[chosen].find(operation) else chosen


def _as_asked(backend: Backend, problem: Problem, snapshot: state.Snapshot) -> Problem:
    """A product with its quantize if `backend` fuses the two, unless the user chose the quantizer."""
    if not isinstance(problem, MMProblem) or problem.quantize is None:
        return problem
    if not backend.fuses(problem):
        return problem.unfused
    if backend.quantizes_with:
        fuses = choose(problem.quantize, snapshot).backend == backend.quantizes_with
    elif forced := _forced(problem.quantize, snapshot.settings):
        fuses = _table[forced] is backend
    else:
        fuses = is_built_in(choose(problem.quantize, snapshot).backend)
    return problem if fuses else problem.unfused


def is_fused(problem: MMProblem, name: str | None, snapshot: state.Snapshot) -> bool:
    return name is not None and _as_asked(_table[name], problem, snapshot) == problem


def choose(problem: Problem, snapshot: state.Snapshot) -> Explanation:
    operation, table, settings = problem.operation, _table, snapshot.settings
    forced = _forced(problem, settings)
    rejected: dict[str, list[str]] = {}
    drawbacks: dict[str, list[str]] = {}
    for name, backend in table.items():
        implementation, asked = backend.find(operation), _as_asked(backend, problem, snapshot)
        if forced not in (None, name):
            rejected[name] = [f"LOWPREC_BACKEND forces {forced}"]
        elif not forced and name in settings.lowprec_disabled_backends:
            rejected[name] = ["LOWPREC_DISABLED_BACKENDS names it"]
        elif implementation is None:
            rejected[name] = [f"it does not implement {operation}"]
        elif getattr(problem, "searches", False) and not getattr(implementation, "searches", False):
            rejected[name] = ["it does not implement method='search'"]
        elif reasons := implementation.why_not(asked, settings):
            rejected[name] = list(reasons)
        elif failure := snapshot.findings.get((name, known_answers.small(asked))):
            rejected[name] = [failure]
        else:
            drawbacks[name] = backend.drawbacks(asked, settings)
    # A drawback ranks a backend below those that have none. On a GPU, reference stays last even so.
    on_gpu = problem.target.vendor is not None
    winner = min(
        drawbacks, key=lambda name: (on_gpu and name == REFERENCE, bool(drawbacks[name])), default=None
    )
    rejected |= {name: reasons or [f"it ranks below {winner}"] for name, reasons in drawbacks.items()}
    return Explanation(winner, {name: rejected[name] for name in table if name != winner})


def _described(problem: Problem) -> str:
    return problem.operation if problem.format is None else f"{problem.operation} in {problem.format}"


def _winner(problem: Problem, snapshot: state.Snapshot) -> str:
    operation, forced = problem.operation, _forced(problem, snapshot.settings)
    choice = choose(problem, snapshot)
    call = f"{_described(problem)} on {problem.target.arch}"
    losers = "; ".join(f"{name}: {', '.join(reasons)}" for name, reasons in choice.rejected.items())
    if choice.backend is None and forced:
        reasons = "; ".join(choice.rejected[forced])
        raise UnsupportedError(
            f"LOWPREC_BACKEND forces {forced}, which cannot run {call}: {reasons}. "
            f"Unset it, or exempt this operation with {forced},{operation}=auto."
        )
    if choice.backend is None:
        raise UnsupportedError(f"No backend can run {call} ({losers}).")
    if choice.backend == REFERENCE and not forced and problem.device.type != "cpu":
        warn_once(f"{call} runs on the slow reference backend ({losers}).")
    return choice.backend


def _make_plan(problem: Problem, snapshot: state.Snapshot) -> Any:
    name = _winner(problem, snapshot)
    if _as_asked(_table[name], problem, snapshot) != problem:
        return snapshot.plans.setdefault(problem, UNFUSED)
    implementation, kind = _table[name].find(problem.operation), known_answers.small(problem)
    assert implementation is not None
    if _table[name].needs_check(problem) and (name, kind) not in snapshot.findings:
        if is_capturing(problem.device):
            # The check reads a result, so it waits for a later call, which must not find this plan.
            return implementation.plan(problem)
        failure = snapshot.findings[name, kind] = known_answers.failure(implementation, kind)
        if failure and not _forced(problem, snapshot.settings):
            warn_once(f"{name} is not used for {_described(problem)}: {failure}.")
        return _make_plan(problem, snapshot)
    return snapshot.plans.setdefault(problem, implementation.plan(problem))


def plan_for(problem: Problem) -> Any:
    """The function that runs `problem` under the flags in force, or UNFUSED if that takes two plans."""
    snapshot = state.current()
    return snapshot.plans.get(problem) or _make_plan(problem, snapshot)
