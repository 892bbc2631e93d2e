"""What all of `hopper`'s implementations have in common."""

import importlib

import torch

from lowprec.backends.triton.support import cannot_launch
from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings
from lowprec.formats import Format
from lowprec.interfaces import Operand, unmet
from lowprec.platform import Target


def _cannot_compile() -> list[str]:
    if state.is_assumed("cuda-bindings"):
        return []
    try:
        importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()
    except Exception as error:
        return [f"NVRTC cannot be loaded through cuda-bindings ({error})"]
    return []


def wrong_chip(target: Target) -> list[str]:
    return unmet((target.sm == 90, f"its kernels are for sm_90, not {target.arch}"))


def missing_tools(target: Target) -> list[str]:
    return cannot_launch(target) + _cannot_compile()


def needs_triton_to(task: str, settings: Settings) -> list[str]:
    is_allowed = "triton" not in settings.lowprec_disabled_backends
    return unmet((is_allowed, f"triton would {task}, and LOWPREC_DISABLED_BACKENDS names that"))


def input_limits(a: Operand, w: Operand) -> list[str]:
    """Beside a weight whose block scales are decoded with its codes."""
    return unmet(
        (a.format is not Format.FP8_GROUP, f"it has no group scales for a beside {w.format} weights"),
        (w.family != "mx" or a.dtype != torch.float16, "a is float16, which cannot hold MX's scales"),
    )


class CompiledHere:
    """A mix-in for a kernel that the user's NVRTC compiles."""

    def needs_known_answer(self, problem: object) -> bool:
        return True
