"""Fitting a layer to the original model's outputs, from the inputs that the quantized layers give it."""

from collections.abc import Mapping

import torch

from lowprec.ptq import gptq
from lowprec.ptq.calibration import row_norms

# A miss counts as if its norm were at most this many times the median.
_MAX_RELATIVE_MISS = 8
# The share of a block's update that its layers may leave unexplained. bfloat16's rounding takes some.
_MAX_UNEXPLAINED = 0.1
_LEAST_SHARE = 0.05
_TINY = 1e-30


class Regression:
    """The sums for one weight. The two halves of the data are kept apart, so that each tests the other."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.hessian = weight.new_zeros(weight.shape[1], weight.shape[1], dtype=torch.float32)
        self._halves: list[torch.Tensor] = []

    def add(
        self, rows: torch.Tensor, factors: torch.Tensor, misses: torch.Tensor | None, first_half: int
    ) -> None:
        """`misses` are what the outputs for these `rows` lack. `factors` scale both."""
        rows = rows.float() * factors[:, None]
        self.hessian.addmm_(rows.t(), rows)
        if misses is None:
            return
        norms = row_norms(misses)
        limits = _MAX_RELATIVE_MISS * norms.median() / norms.clamp(min=_TINY)
        misses = misses * (factors * limits.clamp(max=1).float())[:, None]
        self._halves = self._halves or [rows.new_zeros(misses.shape[1], rows.shape[1]) for _ in range(2)]
        for total, part in zip(self._halves, (slice(first_half), slice(first_half, None)), strict=True):
            total.addmm_(misses[part].t(), rows[part])

    def corrected(self, weight: torch.Tensor) -> torch.Tensor:
        """The weight plus a ridge regression of the misses, shrunk to what the two halves agree on."""
        if not self._halves:
            return weight
        unit = self.hessian.diagonal().mean()
        factor = torch.linalg.cholesky(gptq.damped(self.hessian))
        first, second = (torch.cholesky_solve(half.t() / unit, factor).t() for half in self._halves)
        change = first + second
        agreed = 4 * (first * (self._halves[1] / unit)).sum()
        claimed = (change @ (self.hessian / unit) * change).sum()
        share = float(agreed / claimed)
        return weight + min(share, 1) * change if share > 0 else weight


def residual_gains(update: torch.Tensor, outputs: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """If a block's `update`, its output less its input, is a sum of layers' outputs: the factor of each."""
    norms = row_norms(update).clamp(min=_TINY)[:, None]
    terms = {name: (rows / norms).flatten() for name, rows in outputs.items() if rows.shape == update.shape}
    if not terms:
        return {}
    target = (update / norms).flatten()
    basis = torch.stack(list(terms.values()))
    gains = torch.linalg.pinv((basis @ basis.t()).cpu().nan_to_num(0, 0, 0)).to(basis.device) @ (
        basis @ target
    )
    if not (gains @ basis - target).norm() < _MAX_UNEXPLAINED * target.norm():
        return {}
    shares = gains.abs() * basis.norm(dim=1) / target.norm()
    return {
        name: float(gain)
        for name, gain, share in zip(terms, gains, shares, strict=True)
        if share > _LEAST_SHARE
    }
