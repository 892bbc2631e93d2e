"""Install the last commit in each way that a user might, and use it away from any checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from borrow import borrow

ROOT = Path(__file__).resolve().parent.parent
# Each folder of the checkout, and where it lies in the installed package.
FOLDERS = {"lowprec": ".", "backends": "backends", "envconfig": "envconfig"}
MAIN_JOB = ["tests/project/test_main_job.py"]
# What leans on pydantic, typer and rich.
LIBRARY_TESTS = [
    "tests/cli/test_cli.py",
    "tests/core/test_flags.py",
    "tests/project/test_public_api.py",
    "tests/checkpoints/test_bad_checkpoints.py",
]
LOAD_VLLM_PLUGIN = """
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["lowprec"].load()
"""
# What docs/check.md tells users to run.
SUITE = ["-p", "lowprec.testing.plugin", "--pyargs", "lowprec.testing.suite", "-m", "amd", "--chip", "gfx942"]


def run(*command: str | Path, cwd: Path) -> str:
    """Quiet, unless it fails."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}Failed: {' '.join(map(str, command))}")
    return result.stdout


def files_in(folder: Path) -> set[Path]:
    return {
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder)
        for name in names
        if not name.endswith(".pyc")
    }


def lower_bounds(wheel: Path) -> list[str]:
    """Torch's is left to `make test-oldest`, for its size."""
    (distribution,) = metadata.distributions(path=[str(wheel)])
    required = [each for each in distribution.requires or () if "extra ==" not in each]
    return [each.replace(">=", "==") for each in required if not each.startswith("torch")]


def check_suite(python: Path, folder: Path) -> str:
    """From an empty folder, so that no file or setting of the checkout helps."""
    folder.mkdir()
    if "--chip" in run(python, "-m", "pytest", "--help", cwd=folder):
        sys.exit("Installing lowprec turned its pytest plug-in on.")
    output = run(python, "-m", "pytest", "--quiet", "--strict-markers", *SUITE, "-k", "ties", cwd=folder)
    summary = output.splitlines()[-1]
    if "passed" not in summary or "skipped" in summary:
        sys.exit(f"The installed suite did not run its cases: {summary}")
    return summary


def check(folder: Path, clone: Path, requirements: list[str], tests: list[str], runs_suite: bool) -> str:
    python = borrow(folder, "lowprec")
    run(python, "-m", "pip", "install", *requirements, cwd=folder)

    package = Path(run(python, "-c", "import lowprec; print(lowprec.__path__[0])", cwd=folder).strip())
    if not package.is_relative_to(folder / "venv"):
        sys.exit(f"lowprec was imported from {package}, and not from the new environment.")
    expected = {Path(place, file) for source, place in FOLDERS.items() for file in files_in(clone / source)}
    if different := expected ^ files_in(package):
        sys.exit(f"Only in the checkout or only in {requirements[0]}: {sorted(map(str, different))}")

    run(python.with_name("lowprec"), "info", cwd=folder)
    run(python, "-c", LOAD_VLLM_PLUGIN, cwd=folder)
    if runs_suite:
        print(f"The installed suite: {check_suite(python, folder / 'anywhere')}", flush=True)
    shutil.copytree(clone / "tests", folder / "tests")
    shutil.copy(clone / "pyproject.toml", folder)
    summary = run(python, "-m", "pytest", "--quiet", *tests, cwd=folder).splitlines()[-1]
    return f"{len(expected)} files, {summary}"


def main(scratch: Path) -> None:
    clone, dist = scratch / "clone", scratch / "dist"
    run("git", "clone", ROOT, clone, cwd=scratch)
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", dist, clone, cwd=scratch)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    bounds = lower_bounds(wheel)
    ways = {
        "wheel": ([f"{wheel}[models,test]"], MAIN_JOB),
        "sdist": ([f"{sdist}[models]"], MAIN_JOB),
        "git": ([f"git+{clone.as_uri()}"], MAIN_JOB),
        f"wheel with {', '.join(bounds)}": ([str(wheel), *bounds], MAIN_JOB + LIBRARY_TESTS),
    }
    for index, (name, (requirements, tests)) in enumerate(ways.items()):
        summary = check(scratch / str(index), clone, requirements, tests, runs_suite=name == "wheel")
        print(f"{name}: {summary}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name).resolve())
