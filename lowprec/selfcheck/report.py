"""What a check found, as plain data."""

import os
import platform
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from lowprec.backends import REFERENCE
from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings, tuning_path
from lowprec.platform import real_target
from lowprec.selfcheck.privacy import anonymous, scrubbed
from lowprec.testing.trial import ITS_OWN_JUDGE, Outcome, Trial

# Other libraries' variables that change which chip or which code runs.
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION", "TRITON_INTERPRET")
_PATH_FLAG = "LOWPREC_TUNING"


def _variables() -> dict[str, str]:
    names = (*(name.upper() for name in Settings.model_fields), *_VARIABLES)
    return {name: os.environ[name] for name in names if name in os.environ and name != _PATH_FLAG}


def public_flags() -> dict[str, Any]:
    """A path may name a project or a model."""
    flags = {name.upper(): value for name, value in state.settings()}
    is_a_path = tuning_path(state.settings()) not in (None, tuning_path(Settings.model_construct()))
    return flags | {_PATH_FLAG: "<path>"} if is_a_path else flags


def machine(device: torch.device, packages: dict[str, str]) -> dict[str, Any]:
    target, runtimes = real_target(device), {"cuda": torch.version.cuda, "hip": torch.version.hip}
    return {
        "versions": packages
        | {name: version for name, version in runtimes.items() if version}
        | {"python": platform.python_version()},
        "system": platform.platform(),
        "device": {
            "device": str(device),
            "name": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            "target": target.arch,
            "processors": target.num_sms,
            "fp8_dtype": str(target.fp8_dtype).removeprefix("torch."),
        },
        "flags": public_flags(),
        "environment": _variables(),
    }


def _failure(trial: Trial, outcome: Outcome, options: Sequence[str]) -> dict[str, Any]:
    variables = [f"{name}={shlex.quote(value)}" for name, value in _variables().items()]
    narrowing = ["--backend", trial.backend, "--case", trial.case.name]
    command = shlex.join(["lowprec", "check", *map(anonymous, options), *narrowing])
    return {
        "backend": trial.backend,
        "operation": trial.case.operation,
        "case": trial.case.name,
        "size": trial.case.size,
        "status": outcome.status,
        "reason": scrubbed("; ".join(outcome.reasons)),
        "log": scrubbed(outcome.log),
        "rerun": " ".join([*variables, command]),
    }


def _obstacles(refusals: list[tuple[str, ...]]) -> list[str]:
    """The reasons of most cases, and of those that came nearest to running. The commonest is first."""
    counts = Counter(reason for each in refusals for reason in each)
    fewest = min(map(len, refusals), default=0)
    nearest = {reason for each in refusals if len(each) == fewest for reason in each}
    return [
        reason for reason, count in counts.most_common() if reason in nearest or 2 * count > len(refusals)
    ]


def _tally(outcomes: list[Outcome]) -> dict[str, Any]:
    refusals = [outcome.reasons for outcome in outcomes if outcome.status == "skipped"]
    return {
        "passed": sum(outcome.status == "passed" for outcome in outcomes),
        "failed": sum(outcome.failed for outcome in outcomes),
        "skipped": len(refusals),
        "why_skipped": [scrubbed(reason) for reason in _obstacles(refusals)],
    }


def _could_run(row: dict[str, Any]) -> bool:
    return row["passed"] or row["failed"] or ITS_OWN_JUDGE.reasons[0] in row["why_skipped"]


def _verdict(rows: list[dict[str, Any]], required: Sequence[str], device: torch.device) -> tuple[bool, str]:
    passed, failed = (sum(row[count] for row in rows) for count in ("passed", "failed"))
    ran = list(dict.fromkeys(row["backend"] for row in rows if _could_run(row)))
    if failed:
        culprits = ", ".join(dict.fromkeys(row["backend"] for row in rows if row["failed"]))
        return False, f"FAILED: {failed} of {passed + failed} cases on {device}, in {culprits}."
    if (missing := [name for name in required if name not in ran]) or not ran:
        return (
            False,
            f"NOT CHECKED: {', '.join(missing) or 'each backend'} ran none of these cases on {device}.",
        )
    if ran == [REFERENCE]:
        return True, (
            f"Nothing but {REFERENCE} ran on {device}, so no kernel was checked. It passed {passed} cases."
        )
    return True, f"Passed: all {passed} cases on {device}, in {', '.join(ran)}."


def findings(
    outcomes: dict[Trial, Outcome], device: torch.device, required: Sequence[str], options: Sequence[str]
) -> dict[str, Any]:
    """Each of the backends `required` must have run. `options` go into the command that reruns a case."""
    groups: dict[tuple[str, str], list[Outcome]] = defaultdict(list)
    for trial, outcome in outcomes.items():
        groups[trial.backend, trial.case.operation].append(outcome)
    rows = [
        {"backend": backend, "operation": operation} | _tally(group)
        for (backend, operation), group in groups.items()
    ]
    failures = [_failure(trial, outcome, options) for trial, outcome in outcomes.items() if outcome.failed]
    failures.sort(key=lambda failure: failure["size"])
    ok, summary = _verdict(rows, required, device)
    return {
        "ok": ok,
        "summary": summary,
        "smallest_failure": failures[0] if failures else None,
        "results": rows,
        "failures": failures,
    }
