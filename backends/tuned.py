"""Looking a problem up among the choices of `lowprec tune`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lowprec.backends import tuning_file
from lowprec.backends.tuning_file import Choice
from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings, tuning_path
from lowprec.errors import ArgumentError, warn_once
from lowprec.interfaces import Implementation, MMProblem, Operand, Problem
from lowprec.interfaces.tuning import AnyTile, Tunable
from lowprec.platform import Target, real_target
from lowprec.printing import printable


class Tuning(NamedTuple):
    path: str | None
    # By their problem, the backend that they replace, and whether they need CUDA graphs.
    choices: dict[tuple[str, str, bool], Choice]
    obstacle: str | None = None  # why the file is not used

    @classmethod
    def of(cls, path: object, choices: Iterable[Choice]) -> "Tuning":
        return cls(
            str(path), {(each.problem, each.instead_of, each.needs_cuda_graphs): each for each in choices}
        )

    def find(self, problem: Problem, instead_of: str, under_cuda_graphs: bool) -> Choice | None:
        if not self.choices:
            return None
        key = (key_of(problem), instead_of)
        return self.choices.get((*key, under_cuda_graphs)) or self.choices.get((*key, False))


_NONE = Tuning(None, {})


def _words(record: Any) -> Iterator[str]:
    """Fields that are unset are left out, so that a new one leaves the other keys as they are."""
    for name, value in record._asdict().items():
        if value is None or value is False or isinstance(value, torch.device | Target):
            continue
        if isinstance(value, Operand):
            yield f"{name}=" + "/".join(str(part) for part in value if part is not None)
        elif hasattr(value, "_asdict"):
            yield f"{name}=({' '.join(_words(value))})"
        elif name not in record._field_defaults or value != record._field_defaults[name]:
            yield f"{name}={value}"


def key_of(problem: Problem) -> str:
    """A GEMM has one key, whether it quantizes its input or is given it quantized."""
    described = problem.unfused if isinstance(problem, MMProblem) else problem
    return " ".join([problem.operation, *_words(described)]).replace("torch.", "")


def load(settings: Settings, device: torch.device) -> Tuning:
    place = tuning_path(settings)
    if place is None or not (tuning_file.names_a_file(place) or os.path.isdir(place)):
        is_a_mistake = place is not None and place != tuning_path(Settings.model_construct())
        return Tuning(str(place), {}, "it does not exist") if is_a_mistake else _NONE
    machine = tuning_file.machine_of(device)
    if (path := tuning_file.path_to_read(place, machine)) is None:
        return _NONE
    try:
        return Tuning.of(path, tuning_file.read(path, machine))
    except ArgumentError as error:
        return Tuning(str(path), {}, str(error))


def tuning_for(problem: Problem, snapshot: state.Snapshot) -> Tuning:
    device = problem.device
    # A pretended chip was never timed.
    if device.type == "meta" or problem.target != real_target(device):
        return _NONE
    if device not in snapshot.tunings:
        tuning = snapshot.tunings[device] = load(snapshot.settings, device)
        if tuning.obstacle:
            advice = "Run lowprec tune, or set LOWPREC_TUNING=off."
            warn_once(printable(f"The tuning file {tuning.path} is not used: {tuning.obstacle}. {advice}"))
    return snapshot.tunings[device]


def allowed_tile(
    implementation: Implementation[Any, Any], problem: Problem, named: dict[str, Any]
) -> AnyTile:
    """The backend's own tile with these fields, or None. So no number from a file reaches a kernel."""
    tiles = implementation.tiles(problem) if isinstance(implementation, Tunable) else ()
    return next((tile for tile in tiles if tile._asdict() == named), None)
