"""The method of a layer's routed experts. vLLM routes, runs the shared experts, and sums over the ranks."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from lowprec import ops
from lowprec.activations import parse_activation
from lowprec.checkpoints.dialects.base import Scheme
from lowprec.checkpoints.layers import StoredLayer
from lowprec.errors import UnsupportedError
from lowprec.formats import FP8_BLOCK, Format
from lowprec.integrations.vllm.experts_sources import ExpertsReader, ExpertsSource
from lowprec.integrations.vllm.rows import CODES, Rows
from lowprec.integrations.vllm.start_up import StartUp
from lowprec.nn.stacking import gate_and_up
from lowprec.ops.experts.layer_call import run_experts
from lowprec.ops.experts.layer_problems import Options
from lowprec.threads import one_thread

_BIAS = "bias"


def _check_layer(name: str, layer: Any, source: ExpertsSource) -> None:
    form, moe = source.form, layer.moe_config
    if layer.expert_map_manager.num_fused_shared_experts:
        raise UnsupportedError(
            f"vLLM joins the shared experts to {name}, which lowprec cannot load. Set "
            "VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0."
        )
    built = (moe.num_experts, moe.hidden_dim, moe.intermediate_size_per_partition * moe.tp_size)
    if built != form[:3] or moe.is_act_and_mul != form.is_gated or moe.tp_shard_with_padding:
        raise UnsupportedError(
            f"vLLM builds {name} with {built} experts, inputs and channels, and the checkpoint has "
            f"{form[:3]}. lowprec takes neither redundant experts nor padding; try expert parallelism."
        )


class LowprecExpertsMethod(FusedMoEMethodBase):
    def __init__(self, name: str, layer: Any, source: ExpertsSource, start_up: StartUp) -> None:
        super().__init__(layer.moe_config)
        _check_layer(name, layer, source)
        self.name = name
        self.form = source.form
        self.arithmetic = source.scheme
        self.start_up = start_up
        place_of = layer.expert_map_manager.map_global_to_local
        self.own_experts = [expert for expert in range(self.form.num_experts) if place_of(expert) >= 0]

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def maybe_roundup_sizes(self, hidden_size: int, channels: int, *unused: Any) -> tuple[int, int]:
        """Only vLLM's own all-to-all kernels need padding."""
        return hidden_size, channels

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        channels = intermediate_size_per_partition
        loader = {"weight_loader": attributes["weight_loader"]}
        device = self.start_up.device
        self.gate_up = Rows(self.name, self.arithmetic, (hidden_size, hidden_size), device, "w13_")
        self.down = Rows(self.name, self.arithmetic, (channels, self.form.intermediate_size), device, "w2_")
        for stack, rows in ((self.gate_up, channels * (1 + self.form.is_gated)), (self.down, hidden_size)):
            stack.create(
                layer,
                (num_experts, rows),
                lambda has_columns: loader | {"quant_method": "group" if has_columns else "channel"},
            )
            if self.form.has_bias:
                stack.add(layer, _BIAS, torch.zeros(num_experts, rows, dtype=params_dtype), loader)

    @one_thread()
    def deliver(self, layer: Any, prefix: str, reader: ExpertsReader) -> Iterator[Any]:
        """Straight to the layer's loader: a model's own knows only some of the ways to store experts."""
        shards = ["w1", "w3", "w2"] if self.form.is_gated else ["w1", "w2"]
        for expert in self.own_experts:
            gate_up, down, biases = reader.expert(expert)
            matrices = [*(gate_and_up(gate_up[0]) if len(gate_up) < len(shards) - 1 else gate_up), down]
            for index, (shard, matrix) in enumerate(zip(shards, matrices, strict=True)):
                is_down = matrix is down
                stack = self.down if is_down else self.gate_up
                scales = reader.input_scales
                scale = None if scales is None else scales[1][expert] if is_down else scales[0]
                parts = stack.spread(StoredLayer(matrix, self.arithmetic.activations, scale))
                if biases:
                    parts[stack.stem + _BIAS] = (
                        biases[1] if is_down else biases[0].chunk(len(shards) - 1)[index]
                    )
                for name, part in parts.items():
                    # The loader chooses how to cut by a word in the name.
                    kind = "weight" if name.endswith(CODES) else _BIAS if name.endswith(_BIAS) else "scale"
                    parameter = getattr(layer, name)
                    parameter.weight_loader(parameter, part, kind, shard, expert)
        return iter(())

    def process_weights_after_loading(self, layer: Any) -> None:
        is_cut_or_joined = self.form.is_gated or self.moe.tp_size > 1
        cuts_blocks = is_cut_or_joined and self.down.columns % FP8_BLOCK
        keeps_blocks = self.arithmetic.weights is Format.FP8_TENSOR or not cuts_blocks
        self.gate_up.finish(layer, self.start_up.dtype, keeps_blocks)
        self.down.finish(layer, self.start_up.dtype, keeps_blocks=True, one_input_scale=False)
        self.options = Options(
            self.gate_up.packing,
            self.down.packing,
            parse_activation(self.form.act_fn),
            self.arithmetic.activations,
            layer.apply_router_weight_on_input,
        )
        self.start_up.finish(self, layer, [self.gate_up, self.down], "layer of experts")

    def _bias(self, layer: Any, stack: Rows) -> torch.Tensor | None:
        return getattr(layer, stack.stem + _BIAS) if self.form.has_bias else None

    def warm_up(self, layer: Any, tokens: int) -> Iterator[tuple[Scheme, str | None]]:
        x = torch.zeros(tokens, self.form.hidden_size, dtype=self.start_up.dtype, device=self.start_up.device)
        slots = torch.arange(tokens * layer.top_k, dtype=torch.int32, device=x.device)
        ids = slots.view(tokens, -1) % self.form.num_experts
        weights = torch.ones_like(ids, dtype=torch.float32)
        self.apply(layer, x, weights, ids)
        choice = ops.explain(
            ops.moe,
            x,
            self.gate_up.weight(layer, x.dtype),
            self.down.weight(layer, x.dtype),
            ids,
            weights,
            act_fn=self.form.act_fn,
            activations=self.arithmetic.activations,
            gate_up_bias=self._bias(layer, self.gate_up),
            down_bias=self._bias(layer, self.down),
            weights_on_input=self.options.weights_on_input,
            gate_up_input_scale=self.gate_up.input_scale(layer),
            down_input_scale=self.down.input_scale(layer),
        )
        yield self.arithmetic, choice.backend

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        # Another rank's expert becomes -1, which `moe` skips.
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        gate_up, down = (
            (*stack.held(layer), self._bias(layer, stack), stack.input_scale(layer))
            for stack in (self.gate_up, self.down)
        )
        return run_experts(self.options, x, ids, topk_weights.float(), *gate_up, *down)
