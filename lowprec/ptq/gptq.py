"""Rounding a weight column by column, with each error made up for by the columns to come (GPTQ)."""

from collections.abc import Callable

import torch

from lowprec.backends.reference import fp8, mx, nvfp4
from lowprec.formats import FN, FP8_MAX, NVFP4_BLOCK
from lowprec.formats.layouts import LINEAR, pack_nibbles
from lowprec.formats.mx import MX_BLOCK
from lowprec.ptq.calibration import row_norms
from lowprec.tensor import QuantizedTensor, assemble, nvfp4_tensor

# A few thousand tokens give a noisy Hessian, so its diagonal grows by a share of itself and of its median.
# The mean would let a few huge inputs drown the rest.
_OWN_DAMPING = 0.2
_COMMON_DAMPING = 0.6
_LEAST_DAMPING = 1e-6
# Errors reach the later columns this many columns at a time.
_PANEL = 128
# A row counts as if its norm were at most this many times the typical one. Otherwise a few huge rows would be
# fitted at the cost of all the others.
_MAX_RELATIVE_NORM = 8
# Its square, summed over the rows, fits float32.
_MAX_NORM = 1e14


def row_factors(rows: torch.Tensor, typical_norm: float) -> torch.Tensor:
    """What scales the huge rows down."""
    limit = min(_MAX_RELATIVE_NORM * typical_norm, _MAX_NORM)
    return (limit / row_norms(rows)).clamp(max=1).float()


def hessian_of(rows: torch.Tensor, typical_norm: float) -> torch.Tensor:
    """rows.T @ rows, with the huge rows scaled down."""
    rows = rows.float() * row_factors(rows, typical_norm)[:, None]
    with torch.autocast(rows.device.type, enabled=False):
        return rows.t() @ rows


def column_order(hessian: torch.Tensor, block: int) -> torch.Tensor:
    """The largest inputs first, while the most columns are left to make up for them. Blocks stay whole."""
    power = hessian.diagonal()
    if len(power) % block:
        return power.argsort(descending=True, stable=True)
    power = power.view(-1, block)
    blocks = power.sum(1).argsort(descending=True, stable=True)
    return (blocks[:, None] * block + power[blocks].argsort(dim=1, descending=True, stable=True)).flatten()


def damped(hessian: torch.Tensor) -> torch.Tensor:
    """A copy, in units of the mean of its diagonal."""
    hessian = hessian / hessian.diagonal().mean()
    power = hessian.diagonal()
    power += _OWN_DAMPING * power + _COMMON_DAMPING * power.median() + _LEAST_DAMPING
    return hessian


def _feedback(hessian: torch.Tensor) -> torch.Tensor:
    """The upper U with U.T @ U the inverse Hessian. An error e in column i costs (e / U[i, i])^2."""
    hessian = damped(hessian).flip(0, 1)
    # Factoring the reversed matrix gives U's inverse, with no second factorization.
    inverse = torch.linalg.cholesky(hessian).flip(0, 1)
    identity = torch.eye(len(inverse), dtype=inverse.dtype, device=inverse.device)
    return torch.linalg.solve_triangular(inverse, identity, upper=True)


def _round_columns(
    columns: torch.Tensor,
    scales: torch.Tensor,
    feedback: torch.Tensor,
    to_element: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes' values and the weighted errors of [columns, ...]."""
    columns = columns.expand_as(scales).clone()
    codes = torch.empty_like(scales)
    for index, (column, scale) in enumerate(zip(columns, scales, strict=True)):
        codes[index] = to_element(column / scale)
        column.sub_(codes[index] * scale).div_(feedback[index, index])
        columns[index + 1 :].flatten(1).addr_(feedback[index, index + 1 :], column.flatten(), alpha=-1)
    return codes, columns


def _round_under_best(
    columns: torch.Tensor,
    scales: torch.Tensor,
    feedback: torch.Tensor,
    to_element: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor, torch.Tensor]:
    """The index of the [candidates, rows] scales that cost least, with their codes and errors."""
    codes, errors = _round_columns(
        columns[:, None], scales.expand(len(columns), -1, -1), feedback, to_element
    )
    best = errors.square().sum(0).argmin(0)
    rows = torch.arange(len(best), device=best.device)
    return (best, rows), codes[:, best, rows], errors[:, best, rows]


class _Fp8Rounding:
    """Keeps the scales of the weight that it starts from."""

    block = NVFP4_BLOCK  # any would do

    def __init__(self, start: QuantizedTensor) -> None:
        self.start = start
        self.scales = fp8.spread_scales(start).expand(start.shape).t()

    def round(
        self, columns: torch.Tensor, indices: torch.Tensor, feedback: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = self.start.data.dtype
        top = FP8_MAX[dtype]
        return _round_columns(columns, self.scales[indices], feedback, lambda x: x.clamp(-top, top).to(dtype))

    def result(self, codes: torch.Tensor) -> QuantizedTensor:
        start = self.start
        data = codes.to(start.data.dtype)
        return QuantizedTensor(data, start.scale, None, start.format, LINEAR, start.group_size, start.dtype)


class _Nvfp4Rounding:
    """Keeps the global scale. Of a block's nearby scales, each row takes the one that costs least."""

    block = NVFP4_BLOCK

    def __init__(self, start: QuantizedTensor) -> None:
        assert start.global_scale is not None
        self.start = start
        self.global_scale = start.global_scale
        self.block_scales = torch.empty_like(start.scale, dtype=torch.uint8)

    def round(
        self, columns: torch.Tensor, indices: torch.Tensor, feedback: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        nearest = nvfp4.block_scale(columns.abs().amax(0), self.global_scale)
        candidates = nvfp4.nearby_scales(nearest).view(torch.uint8).clamp(min=1)
        scales = fp8.decode_e4m3(candidates.view(FN)) / self.global_scale
        best, codes, errors = _round_under_best(columns, scales, feedback, nvfp4.round_to_e2m1)
        self.block_scales[:, indices[:1] // self.block] = candidates[best][:, None]
        return codes, errors

    def result(self, codes: torch.Tensor) -> QuantizedTensor:
        data = pack_nibbles(nvfp4.encode_e2m1(codes))
        return nvfp4_tensor(
            data, self.block_scales, self.global_scale, LINEAR, self.start.shape, self.start.dtype
        )


class _MxRounding:
    """Of a block's scale and its two neighbours, each row takes the one that costs least."""

    block = MX_BLOCK

    def __init__(self, start: QuantizedTensor) -> None:
        self.start = start
        self.codec = mx.CODECS[start.format.spec.element.name]
        self.block_scales = torch.empty_like(start.scale, dtype=torch.uint8)

    def round(
        self, columns: torch.Tensor, indices: torch.Tensor, feedback: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        candidates = mx.nearby_scales(mx.block_scale(columns.abs().amax(0), self.start.format))
        best, codes, errors = _round_under_best(
            columns, mx.decode_e8m0(candidates), feedback, self.codec.round
        )
        self.block_scales[:, indices[:1] // self.block] = candidates[best][:, None].to(torch.uint8)
        return codes, errors

    def result(self, codes: torch.Tensor) -> QuantizedTensor:
        start = self.start
        data = self.codec.encode(codes)
        return assemble(
            data, self.block_scales, None, start.format, LINEAR, self.block, start.dtype, start.shape
        )


_ROUNDING_BY_FAMILY: dict[str, type[_Fp8Rounding | _Nvfp4Rounding | _MxRounding]] = {
    "mx": _MxRounding,
    "fp8": _Fp8Rounding,
    "nvfp4": _Nvfp4Rounding,
}


def rounding_for(start: QuantizedTensor) -> _Fp8Rounding | _Nvfp4Rounding | _MxRounding:
    return _ROUNDING_BY_FAMILY[start.format.spec.family](start)


def refine(weight: torch.Tensor, start: QuantizedTensor, hessian: torch.Tensor) -> QuantizedTensor:
    """`weight` in the format of `start`, which is its nearest rounding. `hessian` is from `hessian_of`."""
    rounding = rounding_for(start)
    order = column_order(hessian, rounding.block)
    feedback = _feedback(hessian[order[:, None], order])
    columns = weight.detach().t()[order].float()
    for first in range(0, len(columns), _PANEL):
        end = min(first + _PANEL, len(columns))
        errors = torch.empty_like(columns[first:end])
        for at in range(first, end, rounding.block):
            block = slice(at, min(at + rounding.block, end))
            columns[block], error = rounding.round(columns[block], order[block], feedback[block, block])
            errors[at - first : block.stop - first] = error
            columns[block.stop : end].addmm_(feedback[block, block.stop : end].t(), error, alpha=-1)
        columns[end:].addmm_(feedback[first:end, end:].t(), errors, alpha=-1)
    return rounding.result(columns[order.argsort()].t().contiguous())
