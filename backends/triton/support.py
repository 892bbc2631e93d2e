"""Which of our kernels suit a problem, a chip and the installed Triton."""

import importlib
import os
from importlib.util import find_spec

import torch
from packaging.version import Version

from lowprec.envconfig import state
from lowprec.formats.layouts import PREPARED
from lowprec.interfaces import MMProblem, unmet
from lowprec.platform import Target

_OLDEST_SM = 80
_OLDEST_TRITON = (3, 6)
# Where an earlier dot_scaled does not compile to the chip's block-scaled instructions.
_NATIVE_FP4_SINCE = {"sm_121": (3, 8)}
# The ptxas that an earlier Triton brings does not know the chip.
_PTXAS_SINCE = {"sm_107": (3, 9), "sm_110": (3, 7)}
_OWN_PTXAS = "TRITON_PTXAS_BLACKWELL_PATH"
_NEWEST_TRITON = (3, 9)
_INTERPRETS_DOT_SCALED_SINCE = (3, 8)
_MOST_ROWS_PACKED = 256
# Hopper decodes a prepared weight beside its tensor cores at nearly no cost.
_MOST_ROWS_PREPARED = 2048
# A dequantized weight is rounded. The error of a row stays small only as an average over many channels.
_FEWEST_CHANNELS_DEQUANTIZED = 256


def triton_version() -> tuple[int, ...]:
    if state.is_assumed("triton"):
        return _NEWEST_TRITON
    return Version(importlib.import_module("triton").__version__).release[:2]


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def interprets_dot_scaled() -> bool:
    return find_spec("triton") is not None and triton_version() >= _INTERPRETS_DOT_SCALED_SINCE


def cannot_launch(target: Target) -> list[str]:
    if target.vendor is None and not (target.arch == "cpu" and _is_interpreted()):
        return [f"Triton needs an NVIDIA or AMD GPU, not {target.arch}"]
    try:
        version = triton_version()
    except Exception as error:
        return [f"Triton cannot be imported ({error})"]
    return unmet(
        (target.vendor != "nvidia" or target.sm >= _OLDEST_SM, f"{target.arch} is older than Ampere"),
        (version >= _OLDEST_TRITON, "Triton is older than {}.{}".format(*_OLDEST_TRITON)),
        (
            version >= _PTXAS_SINCE.get(target.arch, ()) or _OWN_PTXAS in os.environ,
            f"this Triton's ptxas does not know {target.arch}; upgrade Triton, or set {_OWN_PTXAS}",
        ),
    )


def multiplies_fp4_natively(target: Target) -> bool:
    return target.has_fp4_mma and triton_version() >= _NATIVE_FP4_SINCE.get(target.arch, ())


def mma_options(target: Target) -> dict[str, int]:
    """For a GEMM's launch. On CDNA, the tuned tables of AITER and vLLM nearly all take the 16 x 16 MFMA."""
    if target.chip.mma != "mfma" or _is_interpreted():
        return {}
    # The tests run CDNA's tiles on NVIDIA, whose compiler refuses the option.
    compiler = importlib.import_module("triton").runtime.driver.active.get_current_target().backend
    return {"matrix_instr_nonkdim": 16} if compiler == "hip" else {}


def _multiplies_mx_natively(problem: MMProblem) -> bool:
    target = problem.target
    if target.vendor == "amd":
        return "mx" in target.chip.block_scales
    # Triton widens MXFP8 by MXFP4 to 16 bits on sm_120.
    has_instruction = problem.a.format is problem.w.format or target.chip.mma == "tcgen05"
    return multiplies_fp4_natively(target) and has_instruction


def uses_block_scaled_mma(problem: MMProblem) -> bool:
    if problem.batched:
        return False
    if problem.a.family == problem.w.family == "mx":
        is_a_recipe = problem.a.spec.element.bits >= problem.w.spec.element.bits
        return is_a_recipe and _multiplies_mx_natively(problem)
    return problem.is_w4a4 and multiplies_fp4_natively(problem.target)


def dequantizes_weight(problem: MMProblem) -> bool:
    """With many rows it pays to widen the weight once, scale and all, for the vendor's 16-bit GEMM.

    Only to bfloat16: a scaled weight can lie outside float16's range.
    """
    decodes_fast = problem.target.sm == 90 and problem.w.layout == PREPARED
    return (
        not problem.batched
        and problem.row_bucket > (_MOST_ROWS_PREPARED if decodes_fast else _MOST_ROWS_PACKED)
        and problem.n >= _FEWEST_CHANNELS_DEQUANTIZED
        and problem.a.dtype == problem.out_dtype == torch.bfloat16
        and problem.bias_dtype in (None, torch.bfloat16)
    )
