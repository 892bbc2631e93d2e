"""The cases of `lowprec check`, on each chip."""

from collections.abc import Iterator
from contextlib import nullcontext
from importlib.util import find_spec

import pytest

from lowprec.backends import REFERENCE
from lowprec.dispatch import backend_names
from lowprec.platform import parse_target
from lowprec.testing import chips, trial
from lowprec.testing.cases import cases_for
from lowprec.testing.cases.base import Case
from lowprec.testing.plugin import chosen_chips, vendor_mark

# These run every case, so a refusal is a failure. The others have limits, which `explain` gives.
_COMPLETE = ("triton", REFERENCE) if find_spec("triton") else (REFERENCE,)
# Triton's interpreter would take minutes.
_MOST_VALUES_INTERPRETED = 10**6
# It would take seconds.
_MOST_VALUES_QUICK = 30_000
_CHIPS_APART = 3
# The interpreter computes with NumPy, which reports the NaN and Inf that the cases feed it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::DeprecationWarning:triton")


def _chips_of(index: int) -> tuple[str, str]:
    """The chips that are not here share the cases, so that each runs on one chip of each vendor."""
    turn, place = divmod(index, len(chips.CHIPS))
    first = chips.CHIPS[place]
    vendor = parse_target(first).vendor
    candidates = chips.CHIPS[place % _CHIPS_APART :: _CHIPS_APART]
    others = [chip for chip in candidates if parse_target(chip).vendor != vendor]
    return first, others[turn % len(others)]


def _marks(chip: str, index: int, case: Case) -> Iterator[pytest.MarkDecorator]:
    yield vendor_mark(chip)
    for kind in case.faults:
        yield pytest.mark.fault(kind=kind)
    if chips.is_here(chip) or case.size >= _MOST_VALUES_INTERPRETED:
        yield pytest.mark.gpu
    # So the quick tests hold each case on the real chip, and each small one on one other.
    is_quick = chip == _chips_of(index)[0] and case.size <= _MOST_VALUES_QUICK
    if not is_quick and not chips.is_here(chip):
        yield pytest.mark.slow


def _gets(chip: str, index: int, case: Case, config: pytest.Config) -> bool:
    if chips.is_here(chip) or config.getoption("chip"):
        return True
    return case.size < _MOST_VALUES_INTERPRETED and chip in _chips_of(index)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    params = [
        pytest.param(chip, case, id=f"{chip}-{case.name}", marks=list(_marks(chip, index, case)))
        for chip in chosen_chips(metafunc.config)
        for index, case in enumerate(cases_for(parse_target(chip)))
        if _gets(chip, index, case, metafunc.config)
    ]
    metafunc.parametrize(("arch", "case"), params)


def test_every_backend_gives_the_right_result(arch: str, case: Case) -> None:
    """On the real chip that is each backend that takes the case. For any other chip it is our own."""
    device = chips.default_device()
    is_here = chips.is_here(arch)
    backends = backend_names() if is_here else _COMPLETE
    kernels = chips.with_kernels_of(arch) if not is_here and chips.can_run_kernels_of(arch) else nullcontext()
    with chips.on_chip(arch), kernels, trial.fresh_memory_poisoned():
        outcomes = {name: trial.run(trial.Trial(name, case), device) for name in backends}

    judged = {name: outcome for name, outcome in outcomes.items() if outcome != trial.ITS_OWN_JUDGE}
    if not judged:
        pytest.skip("without Triton there is nothing here to compare with the reference")
    failures = [
        f"{name} {outcome.status}: {'; '.join(outcome.reasons)}\n{outcome.log}"
        for name, outcome in judged.items()
        if outcome.failed or (name in _COMPLETE and outcome.status != "passed")
    ]
    assert not failures, "\n".join(failures)
