"""Quantized experts' tensors: one by one as compressed-tensors has them, or fused as gpt-oss has them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lowprec.checkpoints import packing, renaming
from lowprec.checkpoints.dialects import mxfp4
from lowprec.checkpoints.dialects.base import Scheme
from lowprec.checkpoints.experts import SPELLINGS
from lowprec.checkpoints.fused_experts import BLOCK_SCALES, BLOCKS
from lowprec.errors import ArgumentError
from lowprec.formats.layouts import LINEAR
from lowprec.nn.experts import Experts
from lowprec.nn.experts_form import BIAS_SUFFIX, DOWN, GATE_UP
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.linear import Linear
from lowprec.nn.recognition import holds_experts
from lowprec.nn.stacking import gate_and_up, unstacked
from lowprec.tensor import QuantizedTensor, with_row_scales
from lowprec.threads import one_thread

State = dict[str, torch.Tensor]


def quantized_experts(model: Any) -> dict[str, Experts]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, Experts)}


def _matrices(experts: Experts) -> Iterator[list[QuantizedTensor]]:
    """Each expert's gate if it has one, up and down, on the CPU. They have one format where they can."""
    stacks = (unstacked(packing.on_cpu(each.weight)) for each in (experts.gate_up, experts.down))
    for gate_up, down in zip(*stacks, strict=True):
        parts = [*(gate_and_up(gate_up) if experts.form.is_gated else [gate_up]), down]
        yield parts if len({part.format for part in parts}) == 1 else list(map(with_row_scales, parts))


def has_gate_and_up_apart(experts: Experts) -> bool:
    """Whether an expert's gate and up have different global scales."""
    scale = experts.gate_up.weight.global_scale
    return scale is not None and scale.ndim > 0 and not (scale == scale[:, :1]).all()


def _scheme(name: str, experts: Experts, parts: list[QuantizedTensor]) -> Scheme:
    is_static = [each.static_scale is not None for each in (experts.gate_up, experts.down)]
    schemes = {
        packing.scheme_for(name, part, experts.activations, each) for part in parts for each in is_static
    }
    if len(schemes) > 1:
        raise ArgumentError(f"{name} has projections with different schemes, which the format lacks.")
    return schemes.pop()


@one_thread()
def stored_apart(model: Any) -> tuple[State, dict[str, Scheme]]:
    """The tensors, with the projections named as in the published model, and each module's scheme."""
    modules = quantized_experts(model)
    spellings = renaming.expert_spellings(model, modules)
    state: State = {}
    schemes = {}
    for name, experts in modules.items():
        is_gated = experts.form.is_gated
        projections = spellings.get(name, SPELLINGS[0])[not is_gated :]
        gate_up_scale, down_scale = (
            packing.stored_input_scale(each) for each in (experts.gate_up, experts.down)
        )
        for expert, parts in enumerate(_matrices(experts)):
            scheme = schemes[name] = _scheme(name, experts, parts)
            scales = [gate_up_scale] * (1 + is_gated)
            scales.append(None if down_scale is None else down_scale.expand(experts.num_experts)[expert])
            layers = [f"{name}.{expert}.{projection}" for projection in projections]
            for layer, part, scale in zip(layers, parts, scales, strict=True):
                state |= {
                    f"{layer}.{own}": each
                    for own, each in packing.matrix_tensors(part, scale, scheme).items()
                }
            for bias, owners in ((experts.gate_up.bias, layers[:-1]), (experts.down.bias, layers[-1:])):
                if bias is not None:
                    for layer, rows in zip(owners, bias.detach()[expert].chunk(len(owners)), strict=True):
                        state[f"{layer}.bias"] = rows.to("cpu", copy=True)
    return state, schemes


def fits_mxfp4_method(model: Any) -> bool:
    """Whether the model is quantized as gpt-oss is published. vLLM reads no other form of ours."""
    if model.config.model_type != "gpt_oss":
        return False
    for module in model.modules():
        if isinstance(module, Linear | KVScales) or holds_experts(module):
            return False
        if isinstance(module, Experts):
            schemes = {
                Scheme(each.qweight.format, each.activations) for each in (module.gate_up, module.down)
            }
            if schemes != {mxfp4.SCHEME}:
                return False
    return True


def stored_fused(modules: Mapping[str, Experts]) -> State:
    """For the `mxfp4` method."""
    state = {}
    for name, experts in modules.items():
        for own, projection in ((GATE_UP, experts.gate_up), (DOWN, experts.down)):
            weight = projection.weight.to("cpu").with_layout(LINEAR)
            assert projection.bias is not None
            parts = {
                BLOCKS: weight.data.unflatten(2, (weight.scale.shape[2], -1)),
                BLOCK_SCALES: weight.scale.view(torch.uint8),
                BIAS_SUFFIX: projection.bias.detach().cpu(),
            }
            for suffix, part in parts.items():
                rows = part.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if own == GATE_UP else part
                state[f"{name}.{own}{suffix}"] = rows.clone(memory_format=torch.contiguous_format)
    return state
