"""Rounding a weight column by column, with each error made up for by the columns to come (GPTQ)."""

import torch

from lowprec.backends.reference import fp8, nvfp4
from lowprec.formats import FN, FP8_MAX, NVFP4_BLOCK, Format
from lowprec.formats.layouts import LINEAR, pack_nibbles
from lowprec.tensor import QuantizedTensor, nvfp4_tensor

# A few thousand tokens give a noisy Hessian, so its diagonal grows by a share of itself and of its median.
# The mean would let a few huge inputs drown the rest.
_OWN_DAMPING, _COMMON_DAMPING = 0.2, 0.6
_LEAST_DAMPING = 1e-6
# Errors reach the later columns this many columns at a time.
_PANEL = 128


def _column_order(hessian: torch.Tensor) -> torch.Tensor:
    """The largest inputs first, while the most columns are left to make up for them. Blocks stay whole."""
    power = hessian.diagonal()
    if len(power) % NVFP4_BLOCK:
        return power.argsort(descending=True, stable=True)
    power = power.view(-1, NVFP4_BLOCK)
    blocks = power.sum(1).argsort(descending=True, stable=True)
    return (
        blocks[:, None] * NVFP4_BLOCK + power[blocks].argsort(dim=1, descending=True, stable=True)
    ).flatten()


def _feedback(hessian: torch.Tensor) -> torch.Tensor:
    """The upper U with U.T @ U the inverse Hessian. An error e in column i costs (e / U[i, i])^2."""
    hessian = (hessian / hessian.diagonal().mean()).flip(0, 1)
    power = hessian.diagonal()
    power += _OWN_DAMPING * power + _COMMON_DAMPING * power.median() + _LEAST_DAMPING
    # Factoring the reversed matrix gives U's inverse, with no second factorization.
    inverse = torch.linalg.cholesky(hessian).flip(0, 1)
    identity = torch.eye(len(inverse), dtype=inverse.dtype, device=inverse.device)
    return torch.linalg.solve_triangular(inverse, identity, upper=True)


def _round_columns(
    columns: torch.Tensor, scales: torch.Tensor, feedback: torch.Tensor, dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes' values and the weighted errors of [columns, ...]. A `dtype` of None is E2M1."""
    columns, codes = columns.expand_as(scales).clone(), torch.empty_like(scales)
    for index, (column, scale) in enumerate(zip(columns, scales, strict=True)):
        ratio = column / scale
        codes[index] = (
            nvfp4.round_to_e2m1(ratio)
            if dtype is None
            else ratio.clamp(-FP8_MAX[dtype], FP8_MAX[dtype]).to(dtype)
        )
        column.sub_(codes[index] * scale).div_(feedback[index, index])
        columns[index + 1 :].flatten(1).addr_(feedback[index, index + 1 :], column.flatten(), alpha=-1)
    return codes, columns


def _round_block(
    columns: torch.Tensor, global_scale: torch.Tensor, feedback: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Tries every nearby scale to the end of the block, and keeps for each row the one that costs least."""
    nearest = nvfp4.block_scale(columns.abs().amax(0), global_scale)
    candidates = nvfp4.nearby_scales(nearest).view(torch.uint8).clamp(min=1)
    scales = (fp8.decode_e4m3(candidates.view(FN)) / global_scale).expand(len(columns), -1, -1)
    codes, errors = _round_columns(columns[:, None], scales, feedback, None)
    best = errors.square().sum(0).argmin(0)
    rows = torch.arange(len(best), device=best.device)
    return codes[:, best, rows], errors[:, best, rows], candidates[best, rows]


def refine(weight: torch.Tensor, start: QuantizedTensor, hessian: torch.Tensor) -> QuantizedTensor:
    """`weight` in the format of `start`, whose FP8 scales or global scale it keeps. `hessian` is x.T @ x."""
    order, is_nvfp4 = _column_order(hessian), start.format is Format.NVFP4
    feedback, columns = _feedback(hessian[order[:, None], order]), weight.detach().t()[order].float()
    block_scales = torch.empty_like(start.scale, dtype=torch.uint8)
    spread = None if is_nvfp4 else fp8.spread_scales(start).expand(weight.shape).t()
    for first in range(0, len(columns), _PANEL):
        end = min(first + _PANEL, len(columns))
        errors = torch.empty_like(columns[first:end])
        for at in range(first, end, NVFP4_BLOCK):
            block = slice(at, min(at + NVFP4_BLOCK, end))
            if spread is None:
                assert start.global_scale is not None
                codes, error, scale = _round_block(columns[block], start.global_scale, feedback[block, block])
                block_scales[:, order[at : at + 1] // NVFP4_BLOCK] = scale[:, None]
            else:
                scales = spread[order[block]]
                codes, error = _round_columns(
                    columns[block], scales, feedback[block, block], start.data.dtype
                )
            columns[block], errors[at - first : block.stop - first] = codes, error
            columns[block.stop : end].addmm_(feedback[block, block.stop : end].t(), error, alpha=-1)
        columns[end:].addmm_(feedback[first:end, end:].t(), errors, alpha=-1)
    codes = columns[order.argsort()].t().contiguous()
    if is_nvfp4:
        data = pack_nibbles(nvfp4.encode_e2m1(codes))
        return nvfp4_tensor(data, block_scales, start.global_scale, LINEAR, weight.shape, weight.dtype)
    return QuantizedTensor(
        codes.to(start.data.dtype), start.scale, None, start.format, LINEAR, start.group_size, weight.dtype
    )
