"""A linear layer for quantization-aware training."""

import math
from typing import Any

import torch

from lowprec import ops, validation
from lowprec.formats import Format, check_width
from lowprec.formats.layouts import SWIZZLED
from lowprec.formats.numerics import finite_magnitudes
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.nn.layer import autocast_dtype


class _StraightThrough(torch.autograd.Function):
    """W4A4 forward. Backward, the gradients of the GEMM as if nothing had been quantized."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, scale: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        a = ops.quantize(x, "nvfp4", layout=SWIZZLED)
        w = ops.quantize(weight, "nvfp4", global_scale=scale, layout=SWIZZLED)
        return ops.scaled_mm(a, w, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            gradient @ weight if needs_x else None,
            gradient.T @ x if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
            None,
        )


class QATLinear(torch.nn.Linear):
    """A `torch.nn.Linear` that quantizes its input and its weight to NVFP4 at every call.

    It computes in 16 bits: in autocast's type, else in the input's. Outside autocast a float32 input is
    computed in bfloat16 and gives a float32 result.
    """

    # The layers, this one among them, whose weights share a global scale. `prepare_qat` sets it.
    joined: tuple["QATLinear", ...] = ()

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_width(Format.NVFP4, in_features)
        super().__init__(in_features, out_features, bias, device, dtype)

    def _shared_global_scale(self, dtype: torch.dtype) -> torch.Tensor | None:
        amax = [
            finite_magnitudes(layer.weight.detach()).amax().to(self.weight.device, dtype)
            for layer in self.joined
        ]
        return global_scale_for(torch.stack(amax)) if amax else None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        validation.check_float_tensor("input", input)
        result_dtype = autocast_dtype(input) or input.dtype
        dtype = torch.bfloat16 if result_dtype == torch.float32 else result_dtype
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1]).to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        out = _StraightThrough.apply(rows, self.weight.to(dtype), bias, self._shared_global_scale(dtype))
        return out.view(*input.shape[:-1], self.out_features).to(result_dtype)
