"""The FP8 quantizers and the batched GEMM, with vLLM's signatures. SGLang's spellings are read too."""

import math
from typing import Any

import torch

from lowprec import ops, validation
from lowprec.compat.buffers import Pair, check_buffer, delivered
from lowprec.compat.open_shapes import column_major, padded_rows
from lowprec.errors import ArgumentError
from lowprec.formats import FN, FP8_AMAX_FLOOR, FP8_MAX, Format, resolve_group_size
from lowprec.formats.fp8 import to_fnuz
from lowprec.formats.numerics import divide, finite_magnitudes
from lowprec.ops import gemm, gemm_problems
from lowprec.ops.quantize_requests import checked_request
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor

_TMA_FLOATS = 4


def _groups(size: int, span: int) -> tuple[int, int]:
    """How many groups a dimension has, and their size. A span of -1 covers it all."""
    return (1, size) if span == -1 else (size // span, span)


def _with_static_scale(x: torch.Tensor, scale: Any, group_shape: tuple[int, int] | None) -> torch.Tensor:
    if not isinstance(scale, torch.Tensor) or scale.numel() == 1:
        return ops.quantize(x, "fp8_tensor", scale=scale).data
    if group_shape is None and scale.ndim != 2:
        raise ArgumentError(f"scale has shape {tuple(scale.shape)}; say what it spans with group_shape.")
    if group_shape is not None and (len(group_shape) != 2 or any(n < 1 and n != -1 for n in group_shape)):
        raise ArgumentError(f"group_shape must be two sizes, each positive or -1, not {group_shape!r}.")
    rows, columns = x.shape
    if group_shape is None:
        row_groups, column_groups = scale.shape
        height = rows // max(row_groups, 1)
        width = columns // max(column_groups, 1)
    else:
        row_groups, height = _groups(rows, group_shape[0])
        column_groups, width = _groups(columns, group_shape[1])
    counts = (row_groups, column_groups)
    fits = scale.shape == counts or (scale.ndim == 1 and 1 in counts and scale.numel() == math.prod(counts))
    if not fits or row_groups * height != rows or column_groups * width != columns:
        raise ArgumentError(
            f"scale has shape {tuple(scale.shape)}, which does not cover {tuple(x.shape)} in groups of "
            f"{(height, width)}."
        )
    row_scales = scale.reshape(row_groups, 1, column_groups).expand(-1, height, -1).flatten(0, 1)
    return ops.quantize(x, "fp8_group", group_size=width, scale=row_scales).data


def scaled_fp8_quant(
    input: torch.Tensor,
    scale: torch.Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: torch.Tensor | bool | None = None,
    use_per_token_if_dynamic: bool = False,
    output: torch.Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> Pair:
    """Codes and their scale. `scale_ub` caps a token's amax, and `num_token_padding` is a least row count."""
    validation.check_rank("input", input, "M, K")
    validation.check_float_tensor("input", input)
    if isinstance(scale_ub, bool):
        # SGLang has no scale_ub, and its fourth argument is the next one.
        use_per_token_if_dynamic = use_per_token_if_dynamic or scale_ub
        scale_ub = None
    if scale is not None:
        data = padded_rows(_with_static_scale(input, scale, group_shape), num_token_padding)
        return delivered("output", output, data), scale
    x = padded_rows(input, num_token_padding)
    if use_per_token_if_dynamic and scale_ub is not None:
        bound = validation.usable_or_nan(validation.as_scale("scale_ub", scale_ub, (), x.device))
        x = x.float()
        x = torch.where(x.isfinite(), x.clamp(-bound, bound), x)
    q = ops.quantize(x, "fp8_token" if use_per_token_if_dynamic else "fp8_tensor")
    return delivered("output", output, q.data), q.scale


def _checked_group_size(name: str, x: torch.Tensor, group_size: int) -> int:
    validation.check_float_tensor(name, x)
    size = resolve_group_size(Format.FP8_GROUP, group_size) or 1
    if x.shape[-1] % size:
        raise ArgumentError(f"{name} has {x.shape[-1]} columns, which group_size={size} does not divide.")
    return size


def _up_to_power_of_2(scale: torch.Tensor) -> torch.Tensor:
    return ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def per_token_group_quant_fp8(
    x: torch.Tensor,
    group_size: int,
    eps: float = FP8_AMAX_FLOOR,
    dtype: torch.dtype | bool | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: torch.Tensor | bool | None = None,
    use_ue8m0: bool | None = None,
    *,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
) -> Pair:
    """Codes, and float32 scales of [..., K / group_size]. `use_ue8m0` rounds those up to powers of two."""
    if isinstance(dtype, bool):
        # One of SGLang's signatures has no dtype, so its switches come one place earlier.
        scale_ue8m0 = scale_ue8m0 or tma_aligned_scales
        tma_aligned_scales = column_major_scales
        column_major_scales = dtype
        dtype = None
    if scale_ue8m0 or out_q is True:
        raise ArgumentError(
            "SGLang's scale_ue8m0, which packs scales into int32, and its fuse_silu_and_mul are not "
            "implemented. use_ue8m0=True gives powers of two in float32."
        )
    if isinstance(tma_aligned_scales, torch.Tensor):
        raise ArgumentError("tma_aligned_scales is a tensor; pass a buffer for the codes as out_q=.")
    out_q = None if isinstance(out_q, bool) else out_q
    group_size = _checked_group_size("x", x, group_size)
    given = None
    if use_ue8m0 or eps != FP8_AMAX_FLOOR:
        dtype = dtype or target_of(x.device).fp8_dtype
        validation.check_fp8_dtype("dtype", dtype)
        amax = finite_magnitudes(x.detach()).unflatten(-1, (-1, group_size)).amax(-1).float()
        given = divide(amax.clamp(min=validation.as_scale("eps", eps, (), x.device)), FP8_MAX[dtype])
        given = _up_to_power_of_2(given) if use_ue8m0 else given
    q = ops.quantize(x, "fp8_group", group_size=group_size, fp8_dtype=dtype, scale=given)
    scale = q.scale
    if column_major_scales and x.ndim > 1:
        scale = column_major(scale, _TMA_FLOATS if tma_aligned_scales or scale_tma_aligned else 1)
    return delivered("out_q", out_q, q.data), scale


def group_fp8_quant(input_2d: torch.Tensor, group_size: int = 128, transpose_scale: bool = False) -> Pair:
    """`transpose_scale` stores the scales column by column, and their shape and strides do not show it."""
    validation.check_rank("input_2d", input_2d, "M, K")
    _checked_group_size("input_2d", input_2d, group_size)
    data, scale = per_token_group_quant_fp8(input_2d, group_size)
    return data, scale.t().contiguous().view(scale.shape) if transpose_scale else scale


def _batched_weight(WQ: torch.Tensor, w_scale: validation.Scale) -> QuantizedTensor:
    validation.check_rank("WQ", WQ, "B, N, K")
    if isinstance(w_scale, torch.Tensor) and w_scale.numel() != 1:
        each = w_scale[:, None, None] if w_scale.ndim == 1 else w_scale
        each = validation.as_scale("w_scale", each, (len(WQ), 1, 1), WQ.device)
        return QuantizedTensor.from_parts(WQ, each.expand(-1, WQ.shape[1], 1), "fp8_token")
    return QuantizedTensor.from_parts(
        WQ, validation.as_scale("w_scale", w_scale, (1,), WQ.device), "fp8_tensor"
    )


def triton_fp8_bmm(
    X: torch.Tensor,
    WQ: torch.Tensor,
    w_scale: torch.Tensor,
    group_size: int = 128,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16,
    splitK: int | None = None,
    YQ: torch.Tensor | None = None,
    transpose_bm: bool | None = False,
    config: dict[str, Any] | None = None,
    *,
    transpose_bm_in: bool | None = False,
) -> torch.Tensor:
    """X [B, M, K], quantized by groups, times WQ [B, N, K] with one scale or one for each batch.

    The two `transpose` options put M first in the result and in X. A given `YQ` sets the result's dtype.
    `config` names tiles, and is not used.
    """
    if splitK is not None:
        raise ArgumentError(f"splitK must be None, as in AITER, not {splitK!r}.")
    validation.check_rank("X", X, "B, M, K")
    x = X.transpose(0, 1) if transpose_bm_in else X
    w = _batched_weight(WQ, w_scale)
    gemm_problems.check_operands("X", x, w, bias)
    request = checked_request(x, "fp8_group", fp8_dtype=WQ.dtype, group_size=group_size)
    dtype = gemm_problems.resolve_out_dtype(x, dtype)
    if YQ is not None:
        validation.check_float_tensor("YQ", YQ)
        dtype = YQ.dtype
    shape = (x.shape[1], len(x), WQ.shape[1]) if transpose_bm else (*x.shape[:2], WQ.shape[1])
    out = x.new_empty(shape, dtype=dtype) if YQ is None else YQ
    check_buffer("YQ", out, shape, dtype, x.device)
    gemm.linear_into(out.transpose(0, 1) if transpose_bm else out, x, request, w, bias)
    return out


def _doubled(name: str, scale: torch.Tensor) -> torch.Tensor:
    validation.check_tensor(name, scale)
    if not scale.is_floating_point():
        raise ArgumentError(
            f"{name} is {scale.dtype}; if it holds exponents, pass it as .view(torch.float8_e8m0fnu)."
        )
    # torch cannot multiply one-byte floats.
    return (scale.float() * 2).to(scale.dtype) if scale.itemsize == 1 else scale * 2


def normalize_e4m3fn_to_e4m3fnuz(
    weight: torch.Tensor, weight_scale: torch.Tensor, input_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The same values in fnuz, with both scales doubled. `weight` is left as it is, and NaN stays NaN."""
    validation.check_tensor("weight", weight)
    if weight.dtype != FN:
        raise ArgumentError(f"weight must be {FN}, not {weight.dtype}.")
    doubled = _doubled("weight_scale", weight_scale)
    codes, _ = to_fnuz(weight, weight_scale.float())
    return codes, doubled, None if input_scale is None else _doubled("input_scale", input_scale)
