"""What dispatch asks of an implementation. It may be a user's, so its mistakes are named."""

from collections.abc import Collection, Sequence
from typing import Any

from lowprec.backends import Backend, known_answers
from lowprec.envconfig import state
from lowprec.errors import ArgumentError
from lowprec.formats import parse_format
from lowprec.interfaces import Implementation, Problem


def checked_backend(name: str, implementations: Sequence[Implementation[Any, Any]]) -> Backend:
    operations = {item.operation for item in implementations if isinstance(item, Implementation)}
    if not implementations or len(operations) != len(implementations):
        raise ArgumentError(
            f"Backend {name!r} needs one Quantizer, ScaledMM or PagedAttention, or one of each, not "
            f"{implementations!r}."
        )
    for implementation in implementations:
        if isinstance(implementation.formats, str):
            raise ArgumentError(f"Backend {name!r} must give its formats as a tuple, not as one string.")
        for format in implementation.formats:
            parse_format(format)
    return Backend(tuple(implementations))


def known_answer(implementation: Implementation[Any, Any], problem: Problem) -> Problem:
    return implementation.with_same_kernel(known_answers.small(problem), problem)


def _as_list(name: str, method: str, reasons: Collection[str] | None) -> list[str]:
    if isinstance(reasons, str):
        raise ArgumentError(
            f"Backend {name!r} returned the string {reasons!r} from {method}, which must return a list of "
            "reasons: [] if it has none."
        )
    return list(reasons or ())


def objections(
    name: str, implementation: Implementation[Any, Any], problem: Problem, snapshot: state.Snapshot
) -> list[str]:
    if undeclared := implementation.undeclared(problem):
        return undeclared
    if reasons := _as_list(name, "why_not", implementation.why_not(problem, snapshot.settings)):
        return reasons
    failure = snapshot.findings.known_answers.get((name, known_answer(implementation, problem)))
    return [failure] if failure else []


def drawbacks(
    name: str, implementation: Implementation[Any, Any], problem: Problem, snapshot: state.Snapshot
) -> list[str]:
    return _as_list(name, "drawbacks", implementation.drawbacks(problem, snapshot.settings))
