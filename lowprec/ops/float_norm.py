"""The kernel of `rms_norm_quantize` with no quantize, for the norm before a weight-only GEMM in vLLM.

A compiler's norm lets no kernel start early. Behind this one, the GEMM is already fetching its weights.
"""

from typing import Any

import torch

from lowprec.backends.reference.dense import rms_norm as reference_norm
from lowprec.binding import BindableNorm, Part, are_views
from lowprec.dispatch import plan_for
from lowprec.formats import Format
from lowprec.ops import calls
from lowprec.ops.library import as_results
from lowprec.ops.norm import RMS_NORM_QUANTIZE
from lowprec.ops.operation import Operator
from lowprec.platform import real_target


def _bind(eps: float, x: torch.Tensor, weight: torch.Tensor, residual: Part) -> calls.Bound:
    arguments = RMS_NORM_QUANTIZE.arguments(x, weight, Format.FP8_TOKEN, eps=eps, residual=residual)
    plan = plan_for(RMS_NORM_QUANTIZE.problem(real_target(x.device), *arguments)) if x.numel() else None
    if not isinstance(plan, BindableNorm):
        return lambda x, weight, residual: reference_norm(x, weight, residual, eps)
    tensors = (x, weight, residual, None)
    readable = plan.readable(*tensors)
    normalize = plan.bind_floats(readable[0], readable[2], eps)
    if are_views(readable, tensors):
        return normalize
    return lambda x, weight, residual: normalize(*plan.readable(x, weight, residual, None)[:3])


def _body(x: torch.Tensor, weight: torch.Tensor, residual: Part, eps: float) -> list[torch.Tensor]:
    return as_results(calls.run(_bind, eps, (x, weight, residual)))


_without_dispatcher = calls.shortcut(_bind)


def _shortcut(x: torch.Tensor, weight: torch.Tensor, residual: Part, eps: float) -> Any:
    parts = _without_dispatcher(eps, x, weight, residual)
    return parts and as_results(parts)


def _fake(x: torch.Tensor, weight: torch.Tensor, residual: Part, eps: float) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for each in (x, residual) if each is not None]


_OPERATOR = Operator(
    "rms_norm", "(Tensor x, Tensor weight, Tensor? residual, float eps) -> Tensor[]", _body, _fake, _shortcut
)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, residual: Part, eps: float) -> Any:
    """What `rms_norm_quantize` would quantize, and with `residual` the sum too. It has no gradient."""
    parts = _OPERATOR.run(x, weight.detach(), residual, eps)
    return parts[0] if residual is None else tuple(parts)
