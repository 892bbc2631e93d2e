"""prepare."""

from dataclasses import replace

import torch

from lowprec.backends.amd import padding
from lowprec.backends.amd.aiter import gemm, package
from lowprec.dispatch import choose
from lowprec.envconfig import state
from lowprec.formats import Format
from lowprec.formats.layouts import AITER_TILES, FRAGMENT_COLUMNS, FRAGMENT_ROWS, LINEAR, PREPARED, SWIZZLED
from lowprec.interfaces import Operand
from lowprec.ops.gemm import mm_problem
from lowprec.platform import Target, target_of
from lowprec.tensor import QuantizedTensor, check_weight, rearranged


def _nvfp4_layout(shape: torch.Size, target: Target) -> str:
    if len(shape) != 2:
        return LINEAR
    if target.has_fp4_unit:
        return SWIZZLED
    in_whole_tiles = shape[0] % FRAGMENT_ROWS == 0 and shape[1] % FRAGMENT_COLUMNS == 0
    return PREPARED if in_whole_tiles and target.vendor == "nvidia" else LINEAR


def _aiter_would_read(w: QuantizedTensor, layout: str, target: Target) -> bool:
    """Whether AITER would get a product of per-token activations by the unpadded `w` in that layout."""
    if len(w.shape) != 2 or w.group_size is not None:
        return False
    problem = mm_problem(target, w, w, None, torch.bfloat16)._replace(
        a=Operand(Format.FP8_TOKEN, w.data.dtype, LINEAR),
        w=Operand.of(w)._replace(layout=layout),
        weight_is_padded=False,
    )
    return choose(problem, state.current()).backend == package.NAME


def _for_rocm(w: QuantizedTensor, target: Target) -> QuantizedTensor:
    may_tile = w.format is Format.FP8_TOKEN and len(w.shape) == 2 and gemm.takes_tiles(*w.shape)
    if may_tile and _aiter_would_read(w, AITER_TILES, target):
        return rearranged(w, AITER_TILES)
    w = rearranged(w, LINEAR)
    is_dense = _aiter_would_read(w, LINEAR, target)
    data = w.data.contiguous() if is_dense else padding.padded(w.data, target, state.settings())
    return w if data is w.data else replace(w, data=data)


def prepare(w: QuantizedTensor) -> QuantizedTensor:
    """`w` with its bytes in the order that its device multiplies fastest. Lossless."""
    check_weight(w)
    target = target_of(w.device)
    if w.format is Format.NVFP4:
        return rearranged(w, _nvfp4_layout(w.shape, target))
    # What ROCm wants depends on the flags, which traced code never reads.
    return (
        _for_rocm(w, target)
        if target.vendor == "amd" and not torch.compiler.is_compiling()
        else rearranged(w, LINEAR)
    )
