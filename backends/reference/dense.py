"""Quantizing, dequantizing and the GEMM, for any format."""

from functools import partial

import torch

from lowprec.activations import Activation
from lowprec.backends.reference import activations, fp8, mx, nvfp4
from lowprec.formats import family
from lowprec.interfaces import NormPlan, NormProblem, QuantizePlan, QuantizeProblem
from lowprec.tensor import QuantizedTensor

# A new family has no codec, and is refused, until it has a line here.
_CODECS = {"nvfp4": nvfp4, "fp8": fp8, "mx": mx}
FORMATS = family(*_CODECS)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    return _CODECS[q.format.spec.family].dequantize(q).to(dtype).contiguous()


def factors(value: torch.Tensor | QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """An operand as float32 values, and the scale of its rows that is applied after the sum."""
    if isinstance(value, torch.Tensor):
        return value.float(), None
    return _CODECS[value.format.spec.family].factors(value)


def scaled_mm(
    a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    a_values, a_scale = factors(a)
    w_values, w_scale = factors(w)
    if a_values.is_cuda:
        # A float32 GEMM would follow the program's TF32 setting.
        a_values, w_values = a_values.double(), w_values.double()
    # With out=, autocast leaves the GEMM alone.
    total = a_values.new_empty(*a_values.shape[:-1], w_values.shape[-2])
    total = torch.matmul(a_values, w_values.mT, out=total).float()
    if a_scale is not None:
        total *= a_scale
    if w_scale is not None:
        total *= w_scale.mT if w_scale.ndim > 1 else w_scale
    if bias is not None:
        total += bias
    return total.to(dtype)


def quantize_plan(problem: QuantizeProblem) -> QuantizePlan:
    # A codec takes only the options that its formats have.
    asked = {"searches": problem.searches, "scale_rule": problem.scale_rule}
    options = {name: value for name, value in asked.items() if value}
    quantize = partial(_CODECS[str(problem.result.family)].quantize, **options)
    return lambda x, scale: quantize(
        activations.activate(x, Activation(problem.activation)) if problem.gated else x, scale, problem.result
    )


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """In float64, the order of the sum does not show in the factor, so all devices get the same."""
    summed = None if residual is None else x + residual
    x = x if summed is None else summed
    mean = x.double().square().sum(-1, keepdim=True) / x.shape[-1]
    factor = (1 / (mean + torch.full((), eps, dtype=torch.float32, device=x.device)).sqrt()).float()
    return ((x.float() * factor).to(x.dtype).float() * weight.float()).to(x.dtype), summed


def norm_plan(problem: NormProblem) -> NormPlan:
    quantize = quantize_plan(problem.quantize)

    def run(
        x: torch.Tensor,
        weight: torch.Tensor,
        residual: torch.Tensor | None,
        scale: torch.Tensor | None,
        eps: float,
    ) -> tuple[QuantizedTensor, torch.Tensor | None]:
        normalized, summed = rms_norm(x, weight, residual, eps)
        return quantize(normalized, scale), summed

    return run
