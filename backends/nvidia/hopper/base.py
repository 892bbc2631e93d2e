"""What all of `hopper`'s implementations have in common."""

import importlib

from lowprec.backends.triton.support import cannot_launch
from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings
from lowprec.interfaces import unmet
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


class CompiledHere:
    """A mix-in for a kernel that the user's NVRTC compiles."""

    def needs_known_answer(self, problem: object) -> bool:
        return True
