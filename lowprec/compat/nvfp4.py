"""The NVFP4 quantizers, layout conversions and GEMM, with vLLM's and FastVideo's signatures."""

import math
from contextlib import nullcontext
from enum import Enum, IntEnum
from typing import Any

import torch
import torch.nn.functional as F

from lowprec import ops, validation
from lowprec.backends.nvidia import spark
from lowprec.compat.buffers import Pair, check_byte_buffer, fill_bytes
from lowprec.envconfig.state import settings
from lowprec.errors import ArgumentError
from lowprec.formats import FN, Format, check_width, part_shapes
from lowprec.formats.layouts import LAYOUTS, LINEAR, SCALE_TILE_COLUMNS, SWIZZLED, TiledScales
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.ops import quantization
from lowprec.ops.library import define
from lowprec.ops.quantize_requests import REQUEST_SCHEMA, Request, checked_request
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor

_SCALE_DTYPES = (torch.int32, torch.uint8, FN)
_MAX_ROWS_FOR_8X4 = 32


class SfLayout(IntEnum):
    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


_SF_LAYOUTS = (SWIZZLED, "8x4", LINEAR)


def _rows(name: str, x: torch.Tensor) -> torch.Tensor:
    validation.check_float_tensor(name, x)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _store(parts: Pair, layout: str, names: tuple[str, str], data: Any, scale: Any) -> None:
    """Both buffers are checked before either is written."""
    codes, scales = parts
    check_byte_buffer(names[0], data, codes, (torch.uint8,), layout)
    if data.ndim > 1 and data.shape[-1] != codes.shape[-1]:
        raise ArgumentError(
            f"{names[0]} has shape {tuple(data.shape)}, but the codes have {tuple(codes.shape)}."
        )
    check_byte_buffer(names[1], scale, scales, _SCALE_DTYPES, layout)
    fill_bytes(data, codes)
    fill_bytes(scale, scales)


def create_fp4_output_tensors(
    m: int, n: int, device: torch.device, is_sf_swizzled_layout: bool, padded_n: int | None = None
) -> Pair:
    """Uninitialised buffers for the codes and the scales of an m by n input."""
    width = _padded_width(n, padded_n)
    data, scale = part_shapes(Format.NVFP4, (m, width), SWIZZLED if is_sf_swizzled_layout else LINEAR)
    if is_sf_swizzled_layout:
        scales = torch.empty((scale[0], scale[1] // SCALE_TILE_COLUMNS), dtype=torch.int32, device=device)
    else:
        scales = torch.empty(scale, dtype=torch.uint8, device=device)
    return torch.empty(data, dtype=torch.uint8, device=device), scales


def _padded_width(n: int, padded_n: int | None) -> int:
    width = n if padded_n is None else padded_n
    if width < n:
        raise ArgumentError(f"padded_n is {padded_n}, less than the input's width of {n}.")
    check_width(Format.NVFP4, n)
    check_width(Format.NVFP4, width)
    return width


def scaled_fp4_quant(
    input: torch.Tensor,
    input_global_scale: torch.Tensor,
    is_sf_swizzled_layout: bool = True,
    backend: str = "none",
    padded_n: int | None = None,
    *,
    output: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
) -> Pair:
    """Codes [M, K/2] and float8 scales, in `output` and `output_scale` if those are given."""
    rows = _rows("input", input)
    width = _padded_width(rows.shape[1], padded_n)
    if padded_n is not None:
        rows = F.pad(rows, (0, width - rows.shape[1]))
    layout = SWIZZLED if is_sf_swizzled_layout else LINEAR
    if "trtllm" in backend:
        request = checked_request(rows, "nvfp4", global_scale=input_global_scale, layout=layout)
        parts = torch.ops.lowprec.quantize_for_trtllm(rows.detach(), *request)
        layout = f"8x4 up to {_MAX_ROWS_FOR_8X4} rows, then {layout}"
    else:
        q = ops.quantize(rows, "nvfp4", global_scale=input_global_scale, layout=layout)
        parts = q.data, q.scale
    if output is None and output_scale is None:
        return parts[0], parts[1]
    _store(parts, layout, ("output", "output_scale"), output, output_scale)
    assert output is not None and output_scale is not None
    return output, output_scale.view(FN)


def scaled_fp4_quant_sm103(input: torch.Tensor, input_global_scale: torch.Tensor) -> Pair:
    """Codes, and int32 scales in the sm103 layout, which no vendor GEMM reads."""
    q = ops.quantize(_rows("input", input), "nvfp4", global_scale=input_global_scale, layout="sm103")
    return q.data, q.scale.view(torch.int32)


def silu_and_mul_nvfp4_quant(
    result: torch.Tensor,
    result_block_scale: torch.Tensor,
    input: torch.Tensor,
    input_global_scale: torch.Tensor,
) -> None:
    """Fill the two buffers, padding included, with the codes and 128x4 scales of silu(gate) * up."""
    q = ops.silu_mul_quantize(
        _rows("input", input), "nvfp4", global_scale=input_global_scale, layout=SWIZZLED
    )
    _store((q.data, q.scale), SWIZZLED, ("result", "result_block_scale"), result, result_block_scale)


def _convert(dst: torch.Tensor, src: torch.Tensor, old: str, new: str) -> None:
    validation.check_tensor("src", src)
    source = LAYOUTS[old]
    target = LAYOUTS[new]
    assert isinstance(source, TiledScales) and isinstance(target, TiledScales)
    tile_bytes = source.tile_rows * SCALE_TILE_COLUMNS
    if src.dtype not in _SCALE_DTYPES or src.numel() * src.element_size() % tile_bytes:
        raise ArgumentError(
            f"src must be whole tiles of {tile_bytes} scales, not {tuple(src.shape)} {src.dtype}."
        )
    # Bytes move only within their tile, so any buffer can be read as one column of tiles.
    tiles = src.reshape(-1).view(torch.uint8).view(-1, SCALE_TILE_COLUMNS)
    converted = target.reorder(source.reorder(tiles, back=True), back=False)
    check_byte_buffer("dst", dst, converted, _SCALE_DTYPES, new)
    fill_bytes(dst, converted)


def convert_sf_layout_sm100_to_sm103(dst: torch.Tensor, src: torch.Tensor) -> None:
    _convert(dst, src, SWIZZLED, "sm103")


def convert_sf_layout_sm103_to_sm100(dst: torch.Tensor, src: torch.Tensor) -> None:
    _convert(dst, src, "sm103", SWIZZLED)


def cutlass_scaled_fp4_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    block_scale_a: torch.Tensor,
    block_scale_b: torch.Tensor,
    alpha: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """alpha * a @ b.T + bias, for codes [M, K/2] and [N, K/2] with 128x4 scales."""
    validation.check_tensor("a", a)
    global_scale = validation.usable_or_nan(validation.as_scale("alpha", alpha, (), a.device)).reciprocal()
    left = QuantizedTensor.from_parts(a, block_scale_a, "nvfp4", global_scale=global_scale, layout=SWIZZLED)
    right = QuantizedTensor.from_parts(b, block_scale_b, "nvfp4", global_scale=1, layout=SWIZZLED)
    return ops.scaled_mm(left, right, bias, out_dtype)


def nvfp4_global_scale(x: torch.Tensor) -> torch.Tensor:
    """2688 / amax, of shape []. NaN counts as 0 and Inf as float32's largest, unlike in `quantize`."""
    validation.check_float_tensor("x", x)
    return torch.ops.lowprec.global_scale(x.detach())


def _global_scale_body(x: torch.Tensor) -> torch.Tensor:
    return global_scale_for(x.float().abs().nan_to_num_())


def nvfp4_quantize_fenced(
    x: torch.Tensor, global_sf: torch.Tensor, sf_layout: int, do_shuffle: bool = False
) -> Pair:
    """Codes and uint8 scales. On DGX Spark it returns only when they are complete, on any backend."""
    index = sf_layout.value if isinstance(sf_layout, Enum) else sf_layout
    if index not in (0, 1, 2) or (do_shuffle and _SF_LAYOUTS[index] != SWIZZLED):
        raise ArgumentError(f"sf_layout must be an SfLayout, and 128x4 with do_shuffle, not {index!r}.")
    layout = "128x4_shuffled" if do_shuffle else _SF_LAYOUTS[index]
    request = checked_request(x, "nvfp4", global_scale=global_sf, layout=layout)
    data, scale, _ = torch.ops.lowprec.quantize_fenced(x.detach(), *request)
    return data, scale.view(torch.uint8).reshape(math.prod(scale.shape[:-1]), scale.shape[-1])


def _fenced_body(x: torch.Tensor, *request: Any) -> list[torch.Tensor]:
    with spark.fence(x.device) if spark.is_fenced(target_of(x.device), settings()) else nullcontext():
        return quantization.quantize_body(x, *request)


def _trtllm_body(x: torch.Tensor, *arguments: Any) -> Pair:
    request = Request(*arguments)
    if len(x) <= _MAX_ROWS_FOR_8X4:
        request = request._replace(layout="8x4")
    data, scale, _ = quantization.quantize_body(x, *request)
    return data, scale


def _trtllm_fake(x: torch.Tensor, *arguments: Any) -> Pair:
    data_shape, usual = part_shapes(Format.NVFP4, x.shape, Request(*arguments).layout)
    _, small = part_shapes(Format.NVFP4, x.shape, "8x4")
    # Arithmetic, where a branch would hold for the traced row count alone.
    is_large = torch.sym_min(x.shape[0] // (_MAX_ROWS_FOR_8X4 + 1), 1)
    scale_shape = [few * (1 - is_large) + many * is_large for few, many in zip(small, usual, strict=True)]
    return x.new_empty(data_shape, dtype=torch.uint8), x.new_empty(scale_shape, dtype=FN)


define(
    "quantize_for_trtllm",
    f"(Tensor x, {REQUEST_SCHEMA}) -> (Tensor, Tensor)",
    _trtllm_body,
    _trtllm_fake,
)
define(
    "quantize_fenced",
    f"(Tensor x, {REQUEST_SCHEMA}) -> Tensor[]",
    _fenced_body,
    quantization.quantize_fake,
)
# As an operator, it divides exactly under torch.compile too.
define(
    "global_scale", "(Tensor x) -> Tensor", _global_scale_body, lambda x: x.new_empty((), dtype=torch.float32)
)
