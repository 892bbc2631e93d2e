"""Running trials in worker processes, and replacing each one that crashes, hangs or loses its device."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

import torch

from lowprec.errors import UnsupportedError
from lowprec.selfcheck import worker
from lowprec.testing.budgets import budget_of
from lowprec.testing.trial import Outcome, Trial

_START_SECONDS = 300
# A worker ends itself at its time limit. One that is stuck in the driver may not end even when it is killed.
_EXIT_SECONDS = 5
_LOG_BYTES = 4000
# Each one costs the whole time limit.
_MOST_HANGS = 3


class _Worker:
    """One process. It is starting, or running `trial`, or free."""

    def __init__(self, device: torch.device, modules: Sequence[str]) -> None:
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        # It must find the same lowprec and the same modules as this process.
        paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", worker.__name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env=os.environ | paths,
                start_new_session=True,
            )
        self._send((device, list(modules)))
        self.trial: Trial | None = None
        self.is_free = False
        self.is_stopped = False
        self._allow(_START_SECONDS)

    def _send(self, message: object) -> None:
        # A process that has died shows as the end of its answers.
        with suppress(ConnectionError):
            self.connection.send(message)

    def _allow(self, seconds: float) -> None:
        self.limit = seconds
        self.due = time.monotonic() + seconds
        self.deadline = self.due + _EXIT_SECONDS

    def give(self, trial: Trial, timeout: float) -> None:
        self.trial = trial
        self.is_free = False
        self._allow(timeout * budget_of(trial.backend).patience)
        self.log.truncate(0)
        self._send((trial, self.limit))

    def stop(self) -> None:
        """With any compilers that it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        self.connection.close()
        self.log.close()
        self.is_stopped = True

    def _output(self) -> str:
        self.log.seek(0)
        output = self.log.read()
        # Python's report of a crash starts with where it was, and ends with a long list of modules.
        return output.partition(b"\nExtension modules:")[0][-_LOG_BYTES:].decode(errors="replace").strip()

    def _crash(self) -> Outcome:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        code = self.process.returncode or 0
        how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with status {code}"
        return Outcome("crashed", (f"its process ended {how}",), self._output())

    def _hang(self) -> Outcome:
        reason = f"it gave no answer in {self.limit:g} s; if it was only slow, raise --timeout"
        return Outcome("hung", (reason,), self._output())

    def collect(self) -> tuple[Trial, Outcome] | None:
        """What has become of its trial, if anything has. A worker that cannot go on is stopped."""
        if self.is_free or not (self.connection.poll() or time.monotonic() > self.deadline):
            return None
        try:
            answer = self.connection.recv() if self.connection.poll() else (self._hang(), False)
        except (EOFError, ConnectionError):
            answer = self._hang() if time.monotonic() >= self.due else self._crash(), False
        if answer is None:
            self.is_free = True
            return None
        outcome, self.is_free = answer
        if not self.is_free:
            self.stop()
        if self.trial is None:
            last_words = outcome.log.rpartition("\n")[2]
            raise UnsupportedError(f"The check could not start a worker: {outcome.reasons[0]}. {last_words}")
        return self.trial, outcome


def run(
    trials: Sequence[Trial], device: torch.device, modules: Sequence[str], jobs: int, timeout: float
) -> Iterator[tuple[Trial, Outcome]]:
    """Each trial with its outcome, as they finish."""
    waiting = deque(trials)
    hangs = Counter[tuple[str, str]]()
    workers: list[_Worker] = []
    try:
        while waiting or any(each.trial and not each.is_free for each in workers):
            if waiting and hangs[waiting[0].backend, waiting[0].case.operation] >= _MOST_HANGS:
                yield waiting.popleft(), Outcome("skipped", (f"{_MOST_HANGS} cases before it hung",))
            elif waiting and (free := next((each for each in workers if each.is_free), None)):
                free.give(waiting.popleft(), timeout)
            elif len(workers) < jobs and len(waiting) > sum(each.trial is None for each in workers):
                workers.append(_Worker(device, modules))
            else:
                busy = [each for each in workers if not each.is_free]
                wait(
                    [each.connection for each in busy], min(each.deadline for each in busy) - time.monotonic()
                )
                for trial, outcome in filter(None, (each.collect() for each in busy)):
                    hangs[trial.backend, trial.case.operation] += outcome.status == "hung"
                    yield trial, outcome
                workers = [each for each in workers if not each.is_stopped]
    finally:
        for each in workers:
            if not each.is_stopped:
                each.stop()
