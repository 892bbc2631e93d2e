"""Choosing a backend for a problem, and saying why."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from lowprec.activations import Activation
from lowprec.backends import BACKENDS, REFERENCE, Backend, known_answers, questions, tuned
from lowprec.backends.reference.activations import activate
from lowprec.binding import TwoSteps
from lowprec.envconfig import state
from lowprec.envconfig.settings import AUTO, BACKEND_NAME, Settings, forced_backend, forced_backends
from lowprec.errors import ArgumentError, FlagError, UnsupportedError, suggest, warn_once
from lowprec.formats import Format
from lowprec.interfaces import OPERATIONS, Dequantizer, Implementation, MMProblem, Problem, ScaledMM
from lowprec.interfaces.tuning import AnyTile, Tunable
from lowprec.platform import is_capturing
from lowprec.printing import printable

_UNCHECKED = (
    "its known-answer check waits for the GPU, which a capture cannot; make the call once before you "
    "capture it, or use lowprec.warmup"
)
_table: dict[str, Backend] = dict(BACKENDS)


@dataclass(frozen=True)
class Explanation:
    """The backend that a call would run on (None if it would raise), and why each other one lost."""

    backend: str | None
    rejected: dict[str, list[str]]
    tuning: str | None = None  # the tuning file that chose the backend or its tile

    def __str__(self) -> str:
        losers = (f"  {name}: {'; '.join(reasons)}" for name, reasons in self.rejected.items())
        source = f", as tuned in {self.tuning}" if self.tuning else ""
        return "\n".join([f"{self.backend or 'no backend'}{source}", *losers])


def backend_names() -> list[str]:
    """Best first."""
    return list(_table)


def implementations_of(operation: str) -> dict[str, Implementation[Any, Any]]:
    """By backend, best first."""
    found = {name: backend.find(operation) for name, backend in _table.items()}
    return {name: implementation for name, implementation in found.items() if implementation is not None}


def is_built_in(name: str | None) -> bool:
    return name in BACKENDS


def _set_table(table: dict[str, Backend]) -> None:
    global _table
    _table = table
    state.forget_plans()


def register_backend(name: str, *implementations: Implementation[Any, Any]) -> Callable[[], None]:
    """Add a backend, ranked above all others, and return a function that removes it again."""
    if not isinstance(name, str) or not BACKEND_NAME.fullmatch(name) or name == AUTO:
        raise ArgumentError(f"{name!r} cannot name a backend: use lower-case letters, digits, - and _.")
    if name in _table:
        raise ArgumentError(f"There is already a backend named {name!r}; choose another name.")
    _set_table({name: questions.checked_backend(name, implementations)} | _table)
    return lambda: _set_table({other: backend for other, backend in _table.items() if other != name})


def _unknown_backend(variable: str, name: str) -> str:
    return f"{variable} names {name!r}, which is no backend: {suggest(name, _table)}"


def _check_names(settings: Settings) -> None:
    scopes = [*OPERATIONS, *(format.value for format in Format)]
    forced = forced_backends(settings)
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
    """A GEMM with its gate or its quantize if `backend` fuses it, unless the user chose the quantizer."""
    if not isinstance(problem, MMProblem):
        return problem
    gemm = backend.find(problem.operation)
    if problem.quantize is None:
        return problem if isinstance(gemm, ScaledMM) and gemm.applies_gate else problem.unfused
    if not isinstance(gemm, ScaledMM) or gemm.undeclared(problem) or not gemm.fuses_quantize(problem):
        return problem.unfused
    if gemm.quantizes_with:
        fuses = choose(problem.quantize, snapshot).backend == gemm.quantizes_with
    elif forced := _forced(problem.quantize, snapshot.settings):
        fuses = _table[forced] is backend
    else:
        fuses = is_built_in(choose(problem.quantize, snapshot).backend)
    return problem if fuses else problem.unfused


def _ranked(
    problem: Problem, snapshot: state.Snapshot, unchecked: Collection[str]
) -> tuple[Explanation, dict[str, list[str]]]:
    """The choice by rule, and the drawbacks of each backend that can run the problem."""
    table = _table
    settings = snapshot.settings
    forced = _forced(problem, settings)
    rejected: dict[str, list[str]] = {}
    drawbacks: dict[str, list[str]] = {}
    for name, backend in table.items():
        implementation = backend.find(problem.operation)
        if forced not in (None, name):
            rejected[name] = [f"LOWPREC_BACKEND forces {forced}"]
        elif not forced and name in settings.lowprec_disabled_backends:
            rejected[name] = ["LOWPREC_DISABLED_BACKENDS names it"]
        elif implementation is None:
            rejected[name] = [f"it does not implement {problem.operation}"]
        elif name in unchecked:
            rejected[name] = [_UNCHECKED]
        else:
            asked = _as_asked(backend, problem, snapshot)
            if reasons := questions.objections(name, implementation, asked, snapshot):
                rejected[name] = reasons
            else:
                drawbacks[name] = questions.drawbacks(name, implementation, asked, snapshot)
    # A drawback ranks a backend below those that have none. On a GPU, reference stays last even so.
    on_gpu = problem.target.vendor is not None
    winner = min(
        drawbacks, key=lambda name: (on_gpu and name == REFERENCE, bool(drawbacks[name])), default=None
    )
    rejected |= {name: reasons or [f"it ranks below {winner}"] for name, reasons in drawbacks.items()}
    return Explanation(winner, {name: rejected[name] for name in table if name != winner}), drawbacks


def choose(problem: Problem, snapshot: state.Snapshot, unchecked: Collection[str] = ()) -> Explanation:
    """By rule alone. `unchecked` names backends whose known-answer check is due, and cannot run now."""
    return _ranked(problem, snapshot, unchecked)[0]


def rivals(problem: Problem, snapshot: state.Snapshot, unchecked: Collection[str] = ()) -> list[str]:
    """The backends that speed may choose among. A quantizer has none, since another's bytes may differ."""
    if problem.operation.endswith("quantize"):
        return []
    found = implementations_of(problem.operation)
    return [
        name
        for name, drawbacks in _ranked(problem, snapshot, unchecked)[1].items()
        if name != REFERENCE and (not drawbacks or getattr(found[name], "drawbacks_are_about_speed", True))
    ]


def _tuned(
    problem: Problem, snapshot: state.Snapshot, unchecked: Collection[str] = ()
) -> tuple[Explanation, AnyTile]:
    """The tuning file's choice and tile, if it beat the backend that the rules choose now. Else theirs."""
    usual = choose(problem, snapshot, unchecked)
    tuning = tuned.tuning_for(problem, snapshot)
    choice = tuning.find(problem, str(usual.backend), snapshot.settings.lowprec_cuda_graphs)
    if not choice or choice.backend not in rivals(problem, snapshot, unchecked):
        return usual, None
    implementation = implementations_of(problem.operation)[choice.backend]
    tile = None if choice.tile is None else tuned.allowed_tile(implementation, problem, choice.tile)
    if tile is None and choice.tile is not None:
        warn_once(f"{printable(tuning.path)} names a tile that {choice.backend} lacks, for {choice.problem}.")
        return usual, None
    losers = usual.rejected | {choice.instead_of: [f"lowprec tune found {choice.backend} faster"]}
    rejected = {name: losers[name] for name in _table if name != choice.backend}
    return Explanation(choice.backend, rejected, tuning.path), tile


def is_fused(problem: MMProblem, name: str | None, snapshot: state.Snapshot) -> bool:
    return name is not None and _as_asked(_table[name], problem, snapshot) == problem


def explain_problem(problem: Problem) -> Explanation:
    """For a GEMM that quantizes its input first, the GEMM's choice, unless the quantize cannot run."""
    snapshot = state.current()
    choice, _ = _tuned(problem, snapshot)
    if (
        isinstance(problem, MMProblem)
        and problem.quantize
        and not is_fused(problem, choice.backend, snapshot)
    ):
        first = choose(problem.quantize, snapshot)
        return choice if first.backend else first
    return choice


def _described(problem: Problem) -> str:
    return problem.operation if problem.format is None else f"{problem.operation} in {problem.format}"


def _winner(problem: Problem, snapshot: state.Snapshot, unchecked: Collection[str]) -> tuple[str, AnyTile]:
    forced = _forced(problem, snapshot.settings)
    choice, tile = _tuned(problem, snapshot, unchecked)
    call = f"{_described(problem)} on {problem.target.arch}"
    losers = "; ".join(f"{name}: {', '.join(reasons)}" for name, reasons in choice.rejected.items())
    if choice.backend is None and forced:
        reasons = "; ".join(choice.rejected[forced])
        raise UnsupportedError(
            f"LOWPREC_BACKEND forces {forced}, which cannot run {call}: {reasons}. "
            f"Unset it, or exempt this operation with {forced},{problem.operation}=auto."
        )
    if choice.backend is None:
        raise UnsupportedError(f"No backend can run {call} ({losers}).")
    if choice.backend == REFERENCE and not forced and problem.device.type != "cpu":
        warn_once(f"{call} runs on the slow reference backend ({losers}).")
    return choice.backend, tile


def _make_plan(problem: Problem, snapshot: state.Snapshot, unchecked: tuple[str, ...] = ()) -> Any:
    name, tile = _winner(problem, snapshot, unchecked)
    backend = _table[name]
    if isinstance(problem, MMProblem) and _as_asked(backend, problem, snapshot) != problem:
        gemm = plan_for(problem.unfused)
        if problem.quantize:
            return TwoSteps(plan_for(problem.quantize), gemm)
        return lambda *operands: activate(gemm(*operands), Activation(str(problem.gate)))
    implementation = backend.find(problem.operation)
    assert implementation is not None
    small = questions.known_answer(implementation, problem)
    is_due = (
        implementation.needs_known_answer(problem) and (name, small) not in snapshot.findings.known_answers
    )
    if is_due and is_capturing(problem.device):
        plan = _make_plan(problem, snapshot, (*unchecked, name))
        warn_once(f"{name} is not used for {_described(problem)} in this CUDA graph: {_UNCHECKED}.")
        return plan
    if is_due:
        failure = snapshot.findings.known_answers[name, small] = known_answers.failure(implementation, small)
        if failure and not _forced(problem, snapshot.settings):
            warn_once(f"{name} is not used for {_described(problem)}: {failure}.")
        return _make_plan(problem, snapshot)
    if tile is not None and isinstance(implementation, Tunable):
        return implementation.plan_with(problem, tile)
    return implementation.plan(problem)


def plan_for(problem: Problem) -> Any:
    """The function that runs `problem` under the flags in force. A GEMM's may be TwoSteps."""
    snapshot = state.current()
    if (plan := snapshot.plans.get(problem)) is not None:
        return plan
    plan = _make_plan(problem, snapshot)
    # A capture passes over a kernel whose known-answer check is due. A later call must choose again.
    return plan if is_capturing(problem.device) else snapshot.plans.setdefault(problem, plan)
