"""Finding AITER. Importing it runs rocminfo and may start a build, so that comes last."""

import ctypes
import importlib
import importlib.util
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings
from lowprec.errors import UnsupportedError
from lowprec.interfaces import unmet
from lowprec.platform import Target

NAME = "aiter"
LINEAR, FP8BMM, MHA, MOE = (f"vllm_rocm_use_aiter_{part}" for part in ("linear", "fp8bmm", "mha", "moe"))
# Its CK and assembly kernels are for these, and its quantizers and Triton kernels for one more.
MFMA_CHIPS = ("gfx942", "gfx950")
CHIPS = (*MFMA_CHIPS, "gfx1250")
_OLDEST = (0, 1, 7)
# It had the second name until 0.1.8.
_DISTRIBUTIONS = ("amd-aiter", "aiter")
# PyPI's `aiter` is a library of asynchronous iterators, and has neither.
_OWN_FILES = ("jit/core.py", "ops/quant.py")


def switched_off(settings: Settings, flag: str | None = None) -> list[str]:
    flags = ("vllm_rocm_use_aiter", flag) if flag else ("vllm_rocm_use_aiter",)
    return [f"{name.upper()} is off" for name in flags if not getattr(settings, name)]


def wrong_chip(target: Target, chips: tuple[str, ...] = MFMA_CHIPS) -> list[str]:
    names = f"{', '.join(chips[:-1])} and {chips[-1]}"
    return unmet((target.arch in chips, f"AITER's kernels are for {names}, not {target.arch}"))


def _version() -> tuple[int, ...] | None:
    versions = (found.version for name in _DISTRIBUTIONS for found in metadata.distributions(name=name))
    release = re.match(r"(\d+)\.(\d+)\.(\d+)", next(versions, None) or "")
    # A clone without its tags calls itself 0.0.0 or 0.1.devN.
    return tuple(map(int, release.groups())) if release and release[0] != "0.0.0" else None


def not_installed() -> list[str]:
    """From its files alone."""
    if state.is_assumed(NAME):
        return []
    try:
        spec = importlib.util.find_spec(NAME)
    except ValueError:
        spec = None
    if spec is None:
        return ["AITER is not installed; get it from github.com/ROCm/aiter"]
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if not any(all((folder / file).is_file() for file in _OWN_FILES) for folder in folders):
        return [f"the aiter at {spec.origin or folders[0]} is not AMD's AITER, but an unrelated package"]
    version = _version()
    if version is not None and version < _OLDEST:
        return ["AITER {}.{}.{} is too old; install {}.{}.{} or later".format(*version, *_OLDEST)]
    return []


def _share_hip_runtime() -> None:
    """torch loads HIP for itself alone, and some of AITER's extensions need its symbols to be global."""
    mapped = Path("/proc/self/maps").read_bytes()
    for path in set(re.findall(rb" (/.*/libamdhip64\.so[.\d]*)$", mapped, re.M)):
        ctypes.CDLL(os.fsdecode(path), mode=os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def function(name: str, module: str = NAME) -> Any:
    """A first call builds the kernel. If that fails, older releases end the program."""
    kernel = getattr(importlib.import_module(module), name)

    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return kernel(*arguments, **options)
        except SystemExit as error:
            raise UnsupportedError(f"AITER could not build {name} ({error}).") from error

    return call


def unavailable(name: str, module: str = NAME) -> list[str]:
    """Why `function` would fail. A failed import is remembered: a second try would fail for another cause."""
    broken = state.current().findings.broken_packages
    if (reasons := not_installed()) or state.is_assumed(NAME):
        return reasons
    if NAME in broken:
        return [broken[NAME]]
    try:
        if NAME not in sys.modules:
            _share_hip_runtime()
        importlib.import_module(NAME)
    except (Exception, SystemExit) as error:
        broken[NAME] = f"the installed AITER is broken ({type(error).__name__}: {error})"
        return [broken[NAME]]
    try:
        function(name, module)
    except (Exception, SystemExit) as error:
        return [f"the installed AITER has no working {name} ({type(error).__name__}: {error})"]
    return []
