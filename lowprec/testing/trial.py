"""Running one case on one backend, in this process."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch.utils import _pytree as pytree

from lowprec import ops
from lowprec.accuracy import values
from lowprec.accuracy.comparisons import Mismatch, same_bytes
from lowprec.backends import REFERENCE
from lowprec.dispatch import backend_names, is_built_in
from lowprec.envconfig import state
from lowprec.errors import UnsupportedError
from lowprec.testing.budgets import budget_of
from lowprec.testing.cases.base import Arguments, Case

Status = Literal["passed", "skipped", "wrong", "raised", "rejected", "crashed", "hung"]


class Trial(NamedTuple):
    backend: str
    case: Case


class Outcome(NamedTuple):
    status: Status
    reasons: tuple[str, ...] = ()
    log: str = ""  # a traceback, or the last output of a process that was lost

    @property
    def failed(self) -> bool:
        return self.status not in ("passed", "skipped")


ITS_OWN_JUDGE = Outcome("skipped", ("on the CPU it defines the right answer",))


@contextmanager
def fresh_memory_poisoned() -> Iterator[None]:
    """Have torch fill what it allocates with NaN or 0xFF, so that what a kernel leaves unwritten shows."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _flags(trial: Trial) -> dict[str, Any]:
    """The quantize before a GEMM is left to auto, which lets a backend fuse it, among exact quantizers."""
    (operation,) = (each.interface.operation for each in ops.OPERATIONS if each.name == trial.case.operation)
    inexact = [name for name in backend_names() if not is_built_in(name) or not budget_of(name).exact]
    disabled = {*inexact, *state.settings().lowprec_disabled_backends} - {REFERENCE}
    forced = f"{operation}={trial.backend}"
    return {"lowprec_backend": forced, "lowprec_disabled_backends": disabled, **trial.case.flags}


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """With the same strides, alignment and bytes in the gaps, which `Tensor.to` would not keep."""
    whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
    return whole.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _result(case: Case, arguments: Arguments, device: torch.device) -> Any:
    def fetched(part: torch.Tensor) -> torch.Tensor:
        if part.device != device:
            raise Mismatch(f"the result is on {part.device}, not {device}")
        return part.cpu()

    return pytree.tree_map_only(torch.Tensor, fetched, case.run(arguments))


def _refusal(trial: Trial, arguments: Arguments) -> Outcome | None:
    choice = ops.explain(trial.case.function, **arguments)
    if choice.backend == trial.backend:
        return None
    reasons = tuple(choice.rejected[trial.backend])
    failed_its_check = any(finding in reasons for finding in state.current().findings.known_answers.values())
    return Outcome("rejected" if failed_its_check else "skipped", reasons)


def _attempt(trial: Trial, device: torch.device) -> Outcome:
    case = trial.case
    budget = budget_of(trial.backend)
    if trial.backend == REFERENCE and device.type == "cpu" and case.is_judged_by_reference:
        return ITS_OWN_JUDGE
    with state.override(lowprec_backend=REFERENCE), values.seeded():
        arguments = case.arguments()
    with state.override(**_flags(trial)):
        placed = case.on_device(pytree.tree_map_only(torch.Tensor, lambda x: _copy(x, device), arguments))
        if refusal := _refusal(trial, placed):
            return refusal
        if case.needs_exact and not budget.exact:
            return Outcome("skipped", ("the case asks for more than a vendor promises",))
        try:
            result = _result(case, placed, device)
        except UnsupportedError:
            # The known-answer check runs in the first call, so `explain` knows of it only now.
            if (refusal := _refusal(trial, placed)) and refusal.failed:
                return refusal
            raise
        second = _result(case, placed, device) if case.repeats and budget.exact else None
    with state.override(lowprec_backend=REFERENCE):
        case.compare(result, arguments, budget)
    if second is not None:
        same_bytes("a second call's result", second, result)
    return Outcome("passed")


def run(trial: Trial, device: torch.device) -> Outcome:
    try:
        return _attempt(trial, device)
    except Mismatch as mismatch:
        return Outcome("wrong", (str(mismatch),))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return Outcome("raised", (f"{type(error).__name__}: {cause}",), traceback.format_exc())
