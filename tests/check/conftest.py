import pytest

from lowprec.platform import real_target
from lowprec.selfcheck import selection
from lowprec.testing import trial
from tests.amd.conftest import aiter, install
from tests.nvidia.conftest import become

__all__ = ["aiter", "become", "install"]


@pytest.fixture
def outcomes():
    """Runs cases here as a worker would, and gives {name: outcome} of those that were not skipped."""

    def run(backend, operations=(), patterns=(), keep=lambda case: True):
        device = selection.chosen_device(None)
        cases = filter(keep, selection.chosen_cases(real_target(device), operations, patterns))
        with trial.fresh_memory_poisoned():
            found = {case.name: trial.run(trial.Trial(backend, case), device) for case in cases}
        return {name: outcome for name, outcome in found.items() if outcome.status != "skipped"}

    return run
