"""Run our kernels under compute-sanitizer, on the cases of `lowprec check`: `python -m tests.check.sanitize`.

It fails on any finding or wrong result, if a tool misses the faults that are planted for it, and if a kernel
that the chip can run was never launched.
"""

import argparse
import ast
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
import triton
import triton.language as tl

from lowprec import backends
from lowprec.backends.triton.support import multiplies_fp4_natively
from lowprec.errors import LowprecError
from lowprec.platform import real_target
from lowprec.selfcheck import pool, selection
from lowprec.testing import trial
from lowprec.testing.budgets import VENDORS

ROOT, SOURCES = Path(__file__).parents[2], Path(backends.__file__).parent
OWN_BACKENDS = [name for name in backends.BACKENDS if name not in (*VENDORS, backends.REFERENCE)]
# torch's kernels have C++ names and cuBLAS's have these. Ours have neither.
_ONLY_OURS = ("--kernel-name-exclude", "regex=^_Z|nvjet|xmma|cutlass")
TOOLS = {
    # The driver answers some of torch's questions with an error, by design.
    "memcheck": (*_ONLY_OURS, "--padding", "512", "--report-api-errors", "no"),
    # It must see every kernel, to know what has been written. The check itself finds unwritten results.
    "initcheck": ("--check-api-memory-access", "no"),
    "racecheck": (*_ONLY_OURS, "--racecheck-num-workers", "2"),
}
_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) ", re.M)
_CASE = "lowprec case: "
_LINES_SHOWN = 12
_RACE = tl.constexpr(
    "{ .shared .b32 cell; st.volatile.shared.b32 [cell], $1; ld.volatile.shared.b32 $0, [cell]; }"
)


@triton.jit
def planted_faults(x, out, SIZE: tl.constexpr):
    """Reads an x that nothing has written, one past its end, and has all threads share one cell."""
    index = tl.arange(0, SIZE)
    values = tl.load(x + index + 1) + index
    tl.store(out + index, tl.inline_asm_elementwise(_RACE, "=r,r", [values], tl.int32, False, 1))


def run_planted_faults(device):
    x, out = (torch.empty(128, dtype=torch.int32, device=device) for _ in range(2))
    planted_faults[(1,)](x, out, len(x))
    out.cpu()


def kernels():
    """{name: file} of each CUDA source, and of each Triton function that no other one uses."""
    jitted = [
        (node, path)
        for path in SOURCES.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and any(".jit" in ast.unparse(d) for d in node.decorator_list)
    ]
    used = {
        getattr(part, "id", None) or getattr(part, "attr", None)
        for node, _ in jitted
        for part in ast.walk(node)
    }
    launchable = {node.name: path for node, path in jitted if node.name not in used}
    return launchable | {path.name: path for path in SOURCES.rglob("*.cu") if path.stem != "probe"}


def cannot_run(target):
    """{name: why} of the kernels that are for other chips."""
    has_mma = multiplies_fp4_natively(target) or target.arch == "gfx950"
    reasons = {} if has_mma else {"_mm_block_scaled_kernel": "it needs block-scaled tensor cores"}
    hoppers = [
        name for name, path in kernels().items() if path.suffix == ".cu" or path.stem in ("redo", "wide_rows")
    ]
    return reasons | dict.fromkeys([] if target.sm == 90 else hoppers, "it needs Hopper")


@contextmanager
def launches(target):
    """The names of the kernels that start inside the block. A CUDA source is compiled only to be started."""
    names = set()

    def noted(owner, attribute, name_of):
        original = getattr(owner, attribute)

        def call(first, *rest):
            names.add(name_of(first))
            return original(first, *rest)

        return mock.patch.object(owner, attribute, call)

    with noted(triton.runtime.jit.KernelInterface, "__getitem__", lambda kernel: kernel.fn.__name__):
        if target.sm == 90 and importlib.util.find_spec("cuda.bindings"):
            with noted(
                importlib.import_module("lowprec.backends.nvidia.hopper.kernels"), "machine_code", str
            ):
                yield names
        else:
            yield names


@contextmanager
def without_cublas():
    """racecheck itself crashes in cuBLAS's kernels, so the product after a widened weight runs on the CPU."""

    def on_cpu(product):
        return lambda *operands, out: out.copy_(product(*(each.cpu().float() for each in operands)))

    with mock.patch.multiple(torch, mm=on_cpu(torch.mm), addmm=on_cpu(torch.addmm)):
        yield


def run_shard(path, device):
    """Fresh memory is not poisoned here: that would write it, and blind initcheck."""
    target, failures = real_target(device), []
    cases = {case.name: case for case in selection.chosen_cases(target, [], [])}
    with launches(target) as launched, without_cublas() if "racecheck" in path.name else nullcontext():
        for backend, name in json.loads(path.read_text()):
            print(f"{_CASE}{backend} {name}", flush=True)
            outcome = trial.run(trial.Trial(backend, cases[name]), device)
            if outcome.status != "passed":
                failures.append(f"{backend} {name} {outcome.status}: {'; '.join(outcome.reasons)}")
    path.with_suffix(".done").write_text(json.dumps({"failures": failures, "launched": sorted(launched)}))


class Run:
    """This program under one tool, with the tool's output and its own in one log."""

    def __init__(self, options, tool, name, *arguments):
        self.tool, self.path = tool, options.logs / f"{tool}-{name}.log"
        # The default allows ten at once, and gives torch little time to load.
        common = ("--max-connections", "1000", "--launch-timeout", "0", "--show-backtrace", "device")
        program = (sys.executable, "-m", "tests.check.sanitize", *arguments)
        with self.path.open("w") as log:
            self.process = subprocess.Popen(
                [options.sanitizer, "--tool", tool, *common, *TOOLS[tool], *program],
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def output(self, deadline):
        try:
            self.process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            self.stop()
        return self.path.read_text(errors="replace")


def complaints(log):
    """What the tool found, under the case that had last started, or where it stopped before its summary."""
    summary = _SUMMARY.search(log)
    if summary is None:
        return [f"it did not finish; after {log.count(_CASE)} cases its log ends:", *log.splitlines()[-3:]]
    if int(summary[1]) == 0:
        return []
    before = log[: re.search(r"^=+ (?!COMPUTE-SANITIZER)", log, re.M).start()]
    lines = log[max(before.rfind(_CASE), 0) :].splitlines()
    return [log[summary.start() :].partition("\n")[0], *lines[:_LINES_SHOWN]]


def fill_cache(trials, device, options):
    """Compiling under a tool is slow, and each would do it. Returns the trials that ran, and any failures."""
    outcomes = dict(pool.run(trials, device, [], options.jobs, options.timeout))
    failures = [
        f"with no tool: {each.backend} {each.case.name} {outcome.status}: {'; '.join(outcome.reasons)}"
        for each, outcome in outcomes.items()
        if outcome.failed
    ]
    return [each for each in trials if outcomes[each].status == "passed"], failures


def start_shards(trials, options):
    count = min(max(options.jobs // len(options.tool), 1), len(trials))
    for tool in options.tool:
        for index in range(count):
            path = options.logs / f"{tool}-{index}.json"
            path.write_text(json.dumps([(each.backend, each.case.name) for each in trials[index::count]]))
            path.with_suffix(".done").unlink(missing_ok=True)
            yield Run(options, tool, index, "--shard", str(path))


def judge_planted(run, deadline):
    log = run.output(deadline)
    if re.search(rf"^=+ .*{planted_faults.fn.__name__}", log, re.M):
        return []
    return [f"{run.path}: {run.tool} missed the planted fault; its log ends:", *log.splitlines()[-3:]]


def judge_shard(run, deadline):
    """Its problems, and the kernels that it launched."""
    problems, done = complaints(run.output(deadline)), run.path.with_suffix(".done")
    lost = {"failures": ["it did not run all its cases"], "launched": []}
    result = json.loads(done.read_text()) if done.exists() else lost
    problems += result["failures"][:_LINES_SHOWN]
    return [f"{run.path}:", *(f"  {line}" for line in problems)] if problems else [], result["launched"]


def sanitize(options, device):
    start, target = time.monotonic(), real_target(device)
    cases, names = selection.chosen_cases(target, [], options.case), options.backend or OWN_BACKENDS
    trials = [trial.Trial(name, case) for name in selection.chosen_backends(names) for case in cases]
    planted, shards = [Run(options, tool, "planted", "--planted") for tool in options.tool], []
    try:
        trials, problems = fill_cache(trials, device, options)
        print(f"{len(trials)} cases passed with no tool, in {time.monotonic() - start:.0f} s.", flush=True)
        shards.extend(start_shards(trials, options))
        deadline, launched = time.monotonic() + options.timeout, defaultdict(set)
        for run in planted:
            problems += judge_planted(run, deadline)
        for run in shards:
            found, names = judge_shard(run, deadline)
            problems += found
            launched[run.tool].update(names)
            verdict = "FAILED" if found else "clean"
            print(f"{run.path.stem}: {verdict} by {time.monotonic() - start:.0f} s", flush=True)
    finally:
        for run in (*planted, *shards):
            run.stop()
    for name, reason in (excused := cannot_run(target)).items():
        print(f"{name} does not run on {target.arch}: {reason}.")
    for tool in options.tool:
        missing = sorted(kernels().keys() - excused.keys() - launched[tool])
        print(f"{tool} ran {', '.join(sorted(launched[tool])) or 'nothing'}.")
        if not launched[tool] or (missing and not options.case and not options.backend):
            problems.append(f"{tool} never launched {', '.join(missing)}")
    return problems


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", action="append", choices=list(TOOLS), help="default: all")
    parser.add_argument(
        "--backend", action="append", default=[], help="so narrowed, it may leave kernels out"
    )
    parser.add_argument("--case", action="append", default=[], help="a name or a pattern; likewise")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="processes at a time")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for the tools")
    parser.add_argument("--logs", type=Path, help="a folder; default: a temporary one, which is kept")
    parser.add_argument("--sanitizer", default="compute-sanitizer")
    parser.add_argument("--shard", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--planted", action="store_true", help=argparse.SUPPRESS)
    options, device = parser.parse_args(arguments), selection.chosen_device(None)
    if options.planted or options.shard:
        return run_planted_faults(device) if options.planted else run_shard(options.shard, device)
    if not shutil.which(options.sanitizer):
        parser.error(f"{options.sanitizer} is not on the PATH; it comes with the CUDA toolkit.")
    options.tool = list(dict.fromkeys(options.tool or TOOLS))
    options.logs = (options.logs or Path(tempfile.mkdtemp(prefix="lowprec-sanitize-"))).resolve()
    options.logs.mkdir(parents=True, exist_ok=True)
    try:
        problems = sanitize(options, device)
    except LowprecError as error:
        parser.error(str(error))
    print(*problems, f"{'FAILED' if problems else 'Passed'}. The logs are in {options.logs}.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
