"""Which part of each tensor a rank loads, by the plan in the model's transformers config."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.nn.experts import Experts
from lowprec.nn.parallel import ColumnParallelLinear, RowParallelLinear, Shared, place_in
from lowprec.nn.parallel_experts import ParallelExperts, Share
from lowprec.sharding import even_share
from lowprec.tensor import QuantizedTensor

# The weight's dimension that is cut, and whether the layer's input and output stay whole.
_STYLES = {
    "colwise": (0, False),
    "colwise_gather_output": (0, True),
    "colwise_rep": (0, True),
    "rowwise": (1, False),
    "rowwise_split_input": (1, True),
    "rowwise_rep": (1, True),
}
_WHOLE = ("replicated", "embedding")
# A whole module that sees only this rank's heads or channels. Some plans leave such modules out.
_PARTIAL_STYLE = "replicated_with_grad_allreduce"
_PARTIAL_MODULES = ("q_norm", "k_norm", "act_fn")
# In latent attention. The layer is whole, and its last outputs go straight to this rank's heads.
_LATENT_STYLE = "mla_kv_a_proj"
# Versions differ in whether and how their plans cut experts, so lowprec has its own rule for those.
_IN_EXPERTS = re.compile(r"\.experts($|\.)")


def _is_asked(group: Any) -> bool:
    return group is not False and group is not None


def _share_last_outputs(count: int, group: Any, layer: Any, inputs: Any, out: torch.Tensor) -> torch.Tensor:
    if not out.requires_grad:
        return out
    return torch.cat([out[..., :-count], Shared.apply(out[..., -count:], group)], -1)


class Plan:
    """With no group, every tensor is whole. So are the embeddings, the norms and the output head."""

    def __init__(self, model: Any, group: Any, experts_group: Any = False) -> None:
        self.model = model
        self.group = None if group is True else group
        self.cuts: dict[str, tuple[int, bool]] = {}
        self.cuts_heads = False
        self.partial: list[str] = []
        self.latent: list[str] = []
        self.share = Share()
        self._is_expert_parallel = _is_asked(experts_group)
        self._is_parallel = self._is_expert_parallel or _is_asked(group)
        self._experts_group = self.group
        if _is_asked(group):
            self.rank, self.world_size = place_in(self.group)
            self.share = Share(self.rank, self.world_size, has_whole_experts=False)
            self._plan_layers()
        if self._is_expert_parallel:
            self._experts_group = None if experts_group is True else experts_group
            self.share = Share(*place_in(self._experts_group))

    def check_has_work(self, quantized_experts: Collection[str]) -> None:
        kind = type(self.model).__name__
        if self._is_expert_parallel and not quantized_experts:
            raise UnsupportedError(f"expert_parallel needs quantized experts, and this {kind} has none.")
        if self._is_parallel and not (self.cuts or quantized_experts):
            raise UnsupportedError(f"{kind} cannot be sharded: transformers has no plan for it.")

    def _plan_layers(self) -> None:
        model = self.model
        config = model.config.get_text_config()
        styles = {
            name: style
            for name, style in (config.base_model_tp_plan or {}).items()
            if not _IN_EXPERTS.search(name)
        }
        if unknown := {style for style in styles.values() if not style.startswith(_WHOLE)} - {
            *_STYLES,
            _LATENT_STYLE,
        }:
            raise UnsupportedError(
                f"{type(model).__name__} cannot be sharded: its plan has the style {min(unknown)!r}."
            )
        # A vision tower has layers of the same names, and the plan is not for it.
        text_modules = set(model.get_decoder().modules())
        for name, module in model.named_modules():
            general = "." + re.sub(r"\.\d+\.", ".*.", name)
            style = next(
                (style for pattern, style in styles.items() if general.endswith(f".{pattern}")), None
            )
            if style in _STYLES and isinstance(module, torch.nn.Linear) and module in text_modules:
                self.cuts[name] = _STYLES[style]
            elif style == _PARTIAL_STYLE and module in text_modules:
                self.partial.append(name)
            elif style == _LATENT_STYLE and module in text_modules:
                self.latent.append(name)
        for parent in {name.rpartition(".")[0] for name, cut in self.cuts.items() if cut == (0, False)}:
            children = dict(model.get_submodule(parent).named_children())
            self.partial += [f"{parent}.{own}" for own in _PARTIAL_MODULES if own in children]
        self.cuts_heads = any(
            re.search(r"attn|\.q_proj$", name) and cut == (0, False) for name, cut in self.cuts.items()
        )
        for field in ("num_attention_heads", "num_key_value_heads") if self.cuts_heads else ():
            if (heads := getattr(config, field, None) or self.world_size) % self.world_size:
                raise ArgumentError(f"{field} is {heads}, which {self.world_size} ranks cannot share evenly.")

    def weight_shard(self, layer: str, weight: QuantizedTensor) -> QuantizedTensor:
        return weight.shard(self.cuts[layer][0], self.rank, self.world_size) if layer in self.cuts else weight

    def tensor_shard(self, name: str, values: torch.Tensor) -> torch.Tensor:
        layer = name.rpartition(".")[0]
        if layer not in self.cuts or (dim := self.cuts[layer][0]) >= values.ndim:
            return values
        return values.narrow(dim, *even_share(values.shape, dim, self.rank, self.world_size))

    def head_shard(self, scale: torch.Tensor) -> torch.Tensor:
        return scale.chunk(self.world_size)[self.rank] if self.cuts_heads and len(scale) > 1 else scale

    def wrap_layers(self) -> None:
        for name, (dim, whole) in self.cuts.items():
            shard = self.model.get_submodule(name)
            shard.out_features, shard.in_features = shard.weight.shape
            if dim == 0:
                layer: torch.nn.Module = ColumnParallelLinear(shard, self.group, gather_output=whole)
            else:
                layer = RowParallelLinear(shard, self.group, split_input=whole)
            self.model.set_submodule(name, layer.eval())
        for name in self.latent:
            hook = partial(
                _share_last_outputs, self.model.config.get_text_config().qk_rope_head_dim, self.group
            )
            self.model.get_submodule(name).register_forward_hook(hook)
        for name, module in list(self.model.named_modules()) if self._is_parallel else ():
            if isinstance(module, Experts) and module.origin is not None:
                first = self.share.experts(module.origin.form.num_experts).start
                self.model.set_submodule(name, ParallelExperts(module, self._experts_group, first).eval())
        # A set, so that no gradient is summed twice.
        for parameter in {
            each for name in self.partial for each in self.model.get_submodule(name).parameters()
        }:
            if parameter.requires_grad:
                parameter.register_hook(self._summed)

    def _summed(self, gradient: torch.Tensor) -> torch.Tensor:
        total = gradient.to(torch.float32, copy=True).contiguous()
        torch.distributed.all_reduce(total, group=self.group)
        return total.to(gradient.dtype)
