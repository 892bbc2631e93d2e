"""Other libraries' kernels, each set up in its own best form before the clock starts."""

import copy
import importlib
from collections.abc import Callable
from functools import cache, partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from lowprec.bench import matmul_ogs
from lowprec.bench.results import DEEPGEMM, FLASHINFER, HUMMING, TORCHAO, TRITON_KERNELS
from lowprec.dispatch import plan_for
from lowprec.formats import Format
from lowprec.ops.quantize_requests import checked_request, quantize_problem
from lowprec.platform import Target, real_target
from lowprec.tensor import QuantizedTensor

_FLASHINFER_WORKSPACE_BYTES = 2**27
# torchao would set these for the whole process, and so for its rivals too.
TORCHAO_INDUCTOR_OPTIONS = {
    "coordinate_descent_tuning": True,
    "coordinate_descent_check_all_directions": True,
}


class Peer(NamedTuple):
    load: Callable[[], object]
    package: str
    chips: str
    runs_on: Callable[[Target], bool]


def _importer(module: str) -> Callable[[], object]:
    return partial(importlib.import_module, module)


_NVIDIA = ("an NVIDIA GPU", lambda target: target.sm > 0)
_HOPPER = ("Hopper", lambda target: target.sm == 90)
_FP8 = ("FP8 tensor cores", lambda target: target.fp8_mma_dtype is not None)
PEERS = {
    HUMMING: Peer(_importer("humming"), "humming-kernels", *_NVIDIA),
    FLASHINFER: Peer(_importer("flashinfer"), "flashinfer-python", *_NVIDIA),
    # On Blackwell it takes only scales that are powers of two.
    DEEPGEMM: Peer(_importer("deep_gemm"), "sgl-deep-gemm", *_HOPPER),
    TRITON_KERNELS: Peer(matmul_ogs.load, "vllm", *_HOPPER),
    TORCHAO: Peer(_importer("torchao.quantization"), "torchao", *_FP8),
}


@cache
def why_not(name: str, target: Target) -> str | None:
    peer = PEERS[name]
    if not peer.runs_on(target):
        return f"it needs {peer.chips}"
    try:
        peer.load()
    # A build for another torch, or one that finds no CUDA toolkit, fails in a way of its own.
    except Exception as error:
        return f"it needs a working {peer.package} ({error!r})"
    return None


def can_run(name: str, device: torch.device) -> bool:
    return why_not(name, real_target(device)) is None


def version_of(name: str) -> dict[str, str]:
    """By package. It is empty if the module came from elsewhere, such as a source tree."""
    return {each.name: each.version for each in metadata.distributions(name=PEERS[name].package)}


def torch_fp8(a: QuantizedTensor, w: QuantizedTensor) -> Callable[[], torch.Tensor]:
    """torch's FP8 GEMM of the same bytes. Block scales need M in fours and K in 512s."""
    if w.format is Format.FP8_BLOCK:
        scales = (a.scale.t().contiguous().t(), F.ScalingType.BlockWise1x128, w.scale.t())
        return partial(F.scaled_mm, a.data, w.data.t(), *scales, F.ScalingType.BlockWise128x128)
    return partial(torch._scaled_mm, a.data, w.data.t(), a.scale, w.scale.t(), out_dtype=torch.bfloat16)


def _quantized(x: torch.Tensor, format: Format) -> QuantizedTensor:
    """By our quantizer, with group scales in the order that torch and DeepGEMM read."""
    problem = quantize_problem(real_target(x.device), x, checked_request(x, format))
    return plan_for(problem._replace(prefers_column_major=True))(x, None)


def quantize_then_torch(x: torch.Tensor, format: Format, w: QuantizedTensor) -> torch.Tensor:
    return torch_fp8(_quantized(x, format), w)()


def quantize_then_deepgemm(x: torch.Tensor, w: QuantizedTensor) -> torch.Tensor:
    a = _quantized(x, Format.FP8_GROUP)
    out = x.new_empty(len(x), w.shape[0])
    importlib.import_module("deep_gemm").fp8_gemm_nt(
        (a.data, a.scale), (w.data, w.scale), out, compiled_dims="nk", disable_ue8m0_cast=True
    )
    return out


def torchao_rowwise(model: torch.nn.Module) -> torch.nn.Module:
    """Quantizes every linear layer in place. Its GEMMs keep their default, which is fast accumulation."""
    ao = importlib.import_module("torchao.quantization")
    config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
    ao.quantize_(model, config)
    return model


def _humming_weights(w: QuantizedTensor) -> dict[str, Any]:
    if w.format.spec.family == "fp8":
        blocks = {"group_size": w.group_size, "group_size_n": w.group_size} if w.group_size else {}
        return {"dtype": "float8e4m3"} | blocks
    scales = {"scale_dtype": "float8e8m0"}
    if w.global_scale is not None:
        scales = {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
    return {"dtype": "float4e2m1", "group_size": w.group_size} | scales


def humming_layers(w: QuantizedTensor, activations: Format | None, copies: int = 1) -> list[Any]:
    """Humming layers that hold the codes and scales of `w`, a matrix or a stack, and quantize their input."""
    from humming.layer import HummingLayer

    *experts, n, k = w.shape
    parts = {"weight": w.data.view(torch.int32), "weight_scale": w.scale}
    if w.global_scale is not None:
        parts["weight_scale_2"] = 1 / w.global_scale.flatten()
    inputs = (
        {}
        if activations is None
        else {"dtype": "float8e4m3", "group_size": activations.spec.block_columns or 0}
    )
    # Its tiles need that of widths such as gpt-oss's 2880.
    stacked = (
        {"num_experts": experts[0], "pad_n_to_multiple": 256, "pad_k_to_multiple": 128} if experts else {}
    )
    layer = HummingLayer(
        n, k, weight_config=_humming_weights(w), input_config=inputs, torch_dtype=torch.bfloat16, **stacked
    ).to(w.device)
    layer.load_from_tensors(parts)
    layer.transform()
    return [layer, *(_with_own_weights(layer) for _ in range(copies - 1))]


def humming_routed(layer: Any, ids: torch.Tensor, slots_a_row: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A stack's GEMM for each slot of `ids`. Its routing tables are made here, and so are not timed."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type="indexed")
    _, _, order, experts, padded = generate_moe_tensors(
        ids, layer.num_experts, "indexed", tuning["block_shape"][0]
    )
    return partial(
        layer,
        sorted_ids=order,
        expert_ids=experts,
        num_tokens_padded=padded,
        top_k=slots_a_row,
        compute_config={"gemm_type": "indexed"},
        tuning_config=tuning,
    )


def _with_own_weights(layer: torch.nn.Module) -> torch.nn.Module:
    twin = copy.copy(layer)
    twin._parameters = copy.deepcopy(layer._parameters)
    return twin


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
