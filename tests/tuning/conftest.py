import pytest
import torch

import lowprec
from lowprec.backends import tuning_file
from lowprec.selfcheck import worker
from lowprec.selfcheck.pool import OutOfTimeError
from lowprec.tuning import trials
from tests.tuning import planted

CPU = torch.device("cpu")


class PoolOfThisProcess:
    def __init__(self, device, modules, size, timeout, is_late):
        self.device, self.is_late = device, is_late

    def run(self, jobs):
        for job in jobs:
            if self.is_late():
                raise OutOfTimeError
            yield job, worker._result(job.function, *job.arguments, self.device)

    def close(self):
        pass


@pytest.fixture
def file(tmp_path, environment, monkeypatch):
    """Where the CPU's tuning goes. Triton is left out, since the clock knows only planted backends."""
    environment("LOWPREC_TUNING", str(tmp_path))
    environment("LOWPREC_DISABLED_BACKENDS", "triton")
    monkeypatch.setitem(trials.TIMERS, "cpu", trials.Timers(planted.clock, planted.host_clock))
    monkeypatch.setattr(lowprec.errors, "_warned", set())
    lowprec.reload()
    return tuning_file.path_in(tmp_path, tuning_file.machine_of(CPU))


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr("lowprec.cli.tune.Pool", PoolOfThisProcess)
