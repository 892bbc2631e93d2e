"""Choosing a backend for a problem, and saying why."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lowprec.backends import BACKENDS, REFERENCE, Backend
from lowprec.envconfig import state
from lowprec.envconfig.settings import AUTO, BACKEND_NAME, Settings, forced_backends
from lowprec.errors import ArgumentError, FlagError, LowprecWarning, UnsupportedError, suggest
from lowprec.formats import Format
from lowprec.interfaces import OPERATIONS, Dequantizer, Implementation, Problem

_table: dict[str, Backend] = dict(BACKENDS)
_warned: set[str] = set()


@dataclass(frozen=True)
class Explanation:
    """The backend that a call would run on (None if it would raise), and why each other one lost."""

    backend: str | None
    rejected: dict[str, list[str]]

    def __str__(self) -> str:
        losers = (f"  {name}: {'; '.join(reasons)}" for name, reasons in self.rejected.items())
        return "\n".join([self.backend or "no backend", *losers])


def backend_names() -> list[str]:
    return list(_table)


def register_backend(name: str, *implementations: Implementation[Any, Any]) -> Callable[[], None]:
    """Add a backend, ranked above all others, and return a function that removes it again."""
    global _table
    if not isinstance(name, str) or not BACKEND_NAME.fullmatch(name) or name == AUTO:
        raise ArgumentError(f"{name!r} cannot name a backend: use lower-case letters, digits, - and _.")
    if name in _table:
        raise ArgumentError(f"There is already a backend named {name!r}; choose another name.")
    operations = {item.operation for item in implementations if isinstance(item, Implementation)}
    if not implementations or len(operations) != len(implementations):
        raise ArgumentError(
            f"Backend {name!r} needs one Quantizer, one ScaledMM or both, not {implementations!r}."
        )
    _table = {name: Backend(implementations), **_table}
    state.forget_plans()

    def remove() -> None:
        global _table
        _table = {other: backend for other, backend in _table.items() if other != name}
        state.forget_plans()

    return remove


def _check_scopes(settings: Settings) -> None:
    scopes = [*OPERATIONS.values(), *(format.value for format in Format)]
    for scope in forced_backends(settings):
        if scope and scope not in scopes:
            raise FlagError(
                f"LOWPREC_BACKEND names {scope!r}, which is no operation or format: {suggest(scope, scopes)}"
            )


state.listen(_check_scopes)


def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, LowprecWarning, stacklevel=2)
        _warned.add(message)


def _forced(problem: Problem, settings: Settings) -> str | None:
    # Names are checked here and not at reload, because a user's backend may be registered in between.
    forced = forced_backends(settings)
    for name in forced.values():
        if name != AUTO and name not in _table:
            raise FlagError(f"LOWPREC_BACKEND names {name!r}, which is no backend: {suggest(name, _table)}")
    for name in settings.lowprec_disabled_backends:
        if name not in _table:
            _warn_once(
                f"LOWPREC_DISABLED_BACKENDS names {name!r}, which is no backend: {suggest(name, _table)}"
            )
    operation = OPERATIONS[type(problem)]
    name = forced.get(operation) or forced.get(str(problem.format)) or forced.get("", AUTO)
    if name == AUTO:
        return None
    # Dequantizing has one right answer and vendors offer no kernel for it, so forcing a vendor leaves it be.
    if operation == Dequantizer.operation and operation not in forced and not _table[name].find(operation):
        return None
    return name


def choose(problem: Problem, settings: Settings) -> Explanation:
    operation, table, forced = OPERATIONS[type(problem)], _table, _forced(problem, settings)
    rejected: dict[str, list[str]] = {}
    drawbacks: dict[str, list[str]] = {}
    for name, backend in table.items():
        implementation = backend.find(operation)
        if forced not in (None, name):
            rejected[name] = [f"LOWPREC_BACKEND forces {forced}"]
        elif not forced and name in settings.lowprec_disabled_backends:
            rejected[name] = ["LOWPREC_DISABLED_BACKENDS names it"]
        elif implementation is None:
            rejected[name] = [f"it does not implement {operation}"]
        elif reasons := implementation.why_not(problem, settings):
            rejected[name] = list(reasons)
        else:
            drawbacks[name] = backend.drawbacks(problem)
    # A drawback ranks a backend below those that have none. On a GPU, reference stays last even so.
    on_gpu = problem.target.vendor is not None
    winner = min(
        drawbacks, key=lambda name: (on_gpu and name == REFERENCE, bool(drawbacks[name])), default=None
    )
    rejected |= {name: reasons or [f"it ranks below {winner}"] for name, reasons in drawbacks.items()}
    return Explanation(winner, {name: rejected[name] for name in table if name != winner})


def _make_plan(problem: Problem, settings: Settings) -> Any:
    operation, forced = OPERATIONS[type(problem)], _forced(problem, settings)
    choice = choose(problem, settings)
    call = f"{operation} in {problem.format} on {problem.target.arch}"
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
        _warn_once(f"{call} runs on the slow reference backend ({losers}).")
    implementation = _table[choice.backend].find(operation)
    assert implementation is not None
    return implementation.plan(problem)


def plan_for(problem: Problem) -> Any:
    """The function that runs `problem` under the flags in force."""
    snapshot = state.current()
    plan = snapshot.plans.get(problem)
    if plan is None:
        plan = snapshot.plans[problem] = _make_plan(problem, snapshot.settings)
    return plan
