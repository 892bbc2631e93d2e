"""A second pass over a weight that GPTQ has rounded: block coordinate descent.

GPTQ chose each block before it knew the errors of the later ones. Here a block is rounded again, towards the
values that would be best with all the others as they are, and a row keeps the result if it costs less.
"""

from dataclasses import replace

import torch

from lowprec.formats import as_bits
from lowprec.ptq import gptq
from lowprec.tensor import QuantizedTensor


def _merged(old: torch.Tensor, new: torch.Tensor, is_better: torch.Tensor) -> torch.Tensor:
    """Codes or scales, from `new` where the [rows, blocks] mask says so."""
    old_blocks, new_blocks = (as_bits(part).reshape(*is_better.shape, -1) for part in (old, new))
    return torch.where(is_better[..., None], new_blocks, old_blocks).view(old.shape).view(old.dtype)


def descend(weight: torch.Tensor, start: QuantizedTensor, hessian: torch.Tensor) -> QuantizedTensor:
    """`start`, which is `gptq.refine` of the same weight and Hessian, with no row's cost higher."""
    if not start.format.spec.needs_whole_blocks:  # plain FP8 has no block scales, and little to gain
        return start
    rounding = gptq.rounding_for(start)
    size = rounding.block
    order = gptq.column_order(hessian, size)
    hessian = gptq.damped(hessian[order[:, None], order])
    blocks = [slice(first, first + size) for first in range(0, len(order), size)]
    own_hessians = torch.stack([hessian[block, block] for block in blocks])
    inverses = torch.linalg.inv(own_hessians.double())
    feedbacks = torch.linalg.cholesky(inverses, upper=True).float()
    weight = weight.detach().t()[order].float()
    errors = weight - start.dequantize().t()[order]
    codes = torch.empty_like(weight)
    is_better = []
    for block, own, inverse, feedback in zip(blocks, own_hessians, inverses.float(), feedbacks, strict=True):
        step = inverse @ (hessian[block] @ errors)
        best = weight[block] - errors[block] + step
        codes[block], costs = rounding.round(best, order[block], feedback)
        is_better.append(costs.square().sum(0) < (step * (own @ step)).sum(0))
        errors[block] += torch.where(is_better[-1], feedback.t() @ costs - step, 0)
    again = rounding.result(codes[order.argsort()].t().contiguous())
    mask = torch.stack(is_better, 1)[:, order[::size].argsort()]
    return replace(
        start, data=_merged(start.data, again.data, mask), scale=_merged(start.scale, again.scale, mask)
    )
