"""Other libraries' kernels, each set up in its own best form before the clock starts."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F

from lowprec.dispatch import plan_for
from lowprec.formats import Format
from lowprec.ops.quantize_requests import checked_request, quantize_problem
from lowprec.platform import real_target
from lowprec.tensor import QuantizedTensor

_FLASHINFER_WORKSPACE_BYTES = 2**27


def torch_fp8(a: QuantizedTensor, w: QuantizedTensor) -> Callable[[], torch.Tensor]:
    """torch's FP8 GEMM of the same bytes. Block scales need M in fours and K in 512s."""
    if w.format is Format.FP8_BLOCK:
        scales = (a.scale.t().contiguous().t(), F.ScalingType.BlockWise1x128, w.scale.t())
        return partial(F.scaled_mm, a.data, w.data.t(), *scales, F.ScalingType.BlockWise128x128)
    return partial(torch._scaled_mm, a.data, w.data.t(), a.scale, w.scale.t(), out_dtype=torch.bfloat16)


def quantize_then_torch(x: torch.Tensor, format: Format, w: QuantizedTensor) -> torch.Tensor:
    """Our quantizer, which writes group scales in the order that torch reads, and torch's GEMM."""
    problem = quantize_problem(real_target(x.device), x, checked_request(x, format))
    return torch_fp8(plan_for(problem._replace(prefers_column_major=True))(x, None), w)()


def humming_version() -> str | None:
    try:
        return metadata.version("humming-kernels")
    except metadata.PackageNotFoundError:
        return None


def humming_layers(w: QuantizedTensor, copies: int) -> list[Any]:
    """Humming layers that hold the codes and scales of `w`. Those in FP8 quantize their input."""
    from humming.layer import HummingLayer

    parts = {"weight": w.data.view(torch.int32), "weight_scale": w.scale}
    weights: dict[str, Any] = {"dtype": "float8e4m3"}
    inputs = weights | {"group_size": w.group_size or 0}
    if w.global_scale is not None:
        weights = {
            "dtype": "float4e2m1",
            "scale_dtype": "float8e4m3",
            "group_size": 16,
            "scale_2_type": "tensor",
        }
        parts["weight_scale_2"] = 1 / w.global_scale[None]
        inputs = {}
    elif w.group_size:
        weights |= {"group_size": w.group_size, "group_size_n": w.group_size}
    layer = HummingLayer(*w.shape, weight_config=weights, input_config=inputs, torch_dtype=torch.bfloat16).to(
        w.device
    )
    layer.load_from_tensors(parts)
    layer.transform()
    return [layer, *(_with_own_weights(layer) for _ in range(copies - 1))]


def _with_own_weights(layer: torch.nn.Module) -> torch.nn.Module:
    twin = copy.copy(layer)
    twin._parameters = copy.deepcopy(layer._parameters)
    return twin


def has_flashinfer() -> bool:
    return importlib.util.find_spec("flashinfer") is not None


def flashinfer_decode(
    query: torch.Tensor, keys: torch.Tensor, tables: torch.Tensor, scale: float
) -> Callable[[tuple[torch.Tensor, ...]], torch.Tensor]:
    """Its tensor-core decode over full pages, planned for these lengths. It takes keys and values."""
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    sequences, width = tables.shape
    _, page_size, kv_heads, head_size = keys.shape
    workspace = keys.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    starts = width * torch.arange(sequences + 1, dtype=torch.int32, device=keys.device)
    wrapper.plan(
        *(starts, tables.flatten(), tables.new_full((sequences,), page_size)),
        *(query.shape[1], kv_heads, head_size, page_size),
        q_data_type=query.dtype,
        kv_data_type=keys.dtype,
    )
    return partial(wrapper.run, query, k_scale=scale, v_scale=scale)
