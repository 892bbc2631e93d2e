"""`prepare`: a weight's bytes in the order that its backend wants."""

from functools import partial

import torch

from lowprec.backends.common.fused_experts import VendorMoE
from lowprec.dispatch import choose, implementations_of
from lowprec.envconfig import state
from lowprec.formats import Format
from lowprec.formats.layouts import LINEAR
from lowprec.interfaces import MoE, Operand, ScaledMM
from lowprec.ops.gemm_problems import mm_problem
from lowprec.platform import Target, target_of
from lowprec.tensor import QuantizedTensor, check_weight, rearranged


def _would_win(name: str, w: QuantizedTensor, target: Target, layout: str) -> bool:
    """For per-token activations beside an FP8 weight, and bfloat16 ones beside another."""
    if torch.compiler.is_compiling():
        # The choice depends on the flags, which traced code never reads.
        return False
    follows_chip = w.format.spec.follows_chip
    problem = mm_problem(target, w, w, None, torch.bfloat16)._replace(
        a=Operand(Format.FP8_TOKEN, w.data.dtype, LINEAR) if follows_chip else Operand(None, torch.bfloat16),
        w=Operand.of(w)._replace(layout=layout),
        weight_is_padded=False,
    )
    return choose(problem, state.current()).backend == name


def _for_fused_experts(w: QuantizedTensor, target: Target) -> QuantizedTensor | None:
    if len(w.shape) != 3 or torch.compiler.is_compiling():
        return None
    layers = (each for each in implementations_of(MoE.operation).values() if isinstance(each, VendorMoE))
    stacks = (each.prepared_stack(w, target, state.settings()) for each in layers)
    return next((stack for stack in stacks if stack is not None), None)


def prepare(w: QuantizedTensor) -> QuantizedTensor:
    """`w` with its bytes in the order that its device multiplies fastest. Lossless."""
    check_weight(w)
    target = target_of(w.device)
    if (stack := _for_fused_experts(w, target)) is not None:
        return stack
    for name, gemm in implementations_of(ScaledMM.operation).items():
        if isinstance(gemm, ScaledMM) and w.format in gemm.formats:
            prepared = gemm.prepared_weight(w, target, partial(_would_win, name, w, target))
            if prepared is not None:
                return prepared
    return rearranged(w, LINEAR)
