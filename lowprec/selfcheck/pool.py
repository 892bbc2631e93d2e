"""Running jobs in worker processes, and replacing each one that crashes, hangs or loses its device."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any, NamedTuple

import torch

from lowprec.errors import UnsupportedError
from lowprec.selfcheck import worker
from lowprec.testing import trial
from lowprec.testing.budgets import budget_of
from lowprec.testing.trial import Outcome, Trial

_START_SECONDS = 300
# A worker ends itself at its time limit. One that is stuck in the driver may not end even when it is killed.
_EXIT_SECONDS = 5
_LOG_BYTES = 4000
# Each one costs the whole time limit.
_MOST_HANGS = 3
_POLL_SECONDS = 1


class Job(NamedTuple):
    """A worker calls `function(*arguments, device)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    patience: int = 1  # times the usual time limit
    kind: Hashable = None  # after a few hangs of one kind, the rest are skipped


class OutOfTimeError(Exception):
    """The pool's caller has no time left."""


class _Worker:
    """One process. It is starting, or running `job`, or free."""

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
        self.job: Job | None = None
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

    def give(self, job: Job, timeout: float) -> None:
        self.job = job
        self.is_free = False
        self._allow(timeout * job.patience)
        self.log.truncate(0)
        self._send((job.function, job.arguments, self.limit))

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

    def collect(self) -> tuple[Job, Any] | None:
        """What has become of its job, if anything has. A worker that cannot go on is stopped."""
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
        if self.job is None:
            last_words = outcome.log.rpartition("\n")[2]
            raise UnsupportedError(f"lowprec could not start a worker: {outcome.reasons[0]}. {last_words}")
        return self.job, outcome


class Pool:
    """Its workers outlive a `run`, with what they have compiled. Once `is_late()`, a run raises."""

    def __init__(
        self,
        device: torch.device,
        modules: Sequence[str],
        size: int,
        timeout: float,
        is_late: Callable[[], bool] = lambda: False,
    ) -> None:
        self.device = device
        self._modules = modules
        self._size = size
        self._timeout = timeout
        self._is_late = is_late
        self._hangs = Counter[Hashable]()
        self._workers: list[_Worker] = []

    def close(self) -> None:
        for each in self._workers:
            if not each.is_stopped:
                each.stop()

    def _collected(self) -> Iterator[tuple[Job, Any]]:
        busy = [each for each in self._workers if not each.is_free]
        seconds = min(each.deadline for each in busy) - time.monotonic()
        wait([each.connection for each in busy], min(seconds, _POLL_SECONDS))
        answers = list(filter(None, (each.collect() for each in busy)))
        self._workers = [each for each in self._workers if not each.is_stopped]
        for job, result in answers:
            if job.kind is not None and isinstance(result, Outcome):
                self._hangs[job.kind] += result.status == "hung"
            yield job, result

    def run(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Any]]:
        """Each job with its result, as they finish. The result of one that failed is an Outcome."""
        waiting = deque(jobs)
        while waiting or any(each.job and not each.is_free for each in self._workers):
            starting = sum(each.job is None for each in self._workers)
            if self._is_late():
                raise OutOfTimeError
            if waiting and self._hangs[waiting[0].kind] >= _MOST_HANGS:
                yield waiting.popleft(), Outcome("skipped", (f"{_MOST_HANGS} cases before it hung",))
            elif waiting and (free := next((each for each in self._workers if each.is_free), None)):
                free.give(waiting.popleft(), self._timeout)
            elif len(self._workers) < self._size and len(waiting) > starting:
                self._workers.append(_Worker(self.device, self._modules))
            else:
                yield from self._collected()


def _poisoned_trial(task: Trial, device: torch.device) -> Outcome:
    with trial.fresh_memory_poisoned():
        return trial.run(task, device)


def run(
    trials: Sequence[Trial], device: torch.device, modules: Sequence[str], jobs: int, timeout: float
) -> Iterator[tuple[Trial, Outcome]]:
    """Each trial with its outcome, as they finish."""
    work = (
        Job(_poisoned_trial, (each,), budget_of(each.backend).patience, (each.backend, each.case.operation))
        for each in trials
    )
    with closing(Pool(device, modules, jobs, timeout)) as pool:
        for job, outcome in pool.run(work):
            yield job.arguments[0], outcome
