"""Which part of each tensor a rank loads, by the plan in the model's transformers config."""

import re
from typing import Any

import torch

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.nn.parallel import ColumnParallelLinear, RowParallelLinear, place_in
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


class Plan:
    """With no group, every tensor is whole. So are the embeddings, the norms and the output head."""

    def __init__(self, model: Any, group: Any) -> None:
        self.model = model
        self.group = None if group is True else group
        self.cuts: dict[str, tuple[int, bool]] = {}
        self.cuts_heads = False
        self.partial: list[str] = []
        if group is False or group is None:
            return
        self.rank, self.world_size = place_in(self.group)
        config = model.config.get_text_config()
        styles = config.base_model_tp_plan or {}
        cutting = {style for style in styles.values() if not style.startswith(_WHOLE)}
        if not cutting or (unknown := cutting - set(_STYLES)):
            cause = (
                f"its plan has the style {min(unknown)!r}" if cutting else "transformers has no plan for it"
            )
            raise UnsupportedError(f"{type(model).__name__} cannot be sharded: {cause}.")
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
        for parent in {name.rpartition(".")[0] for name, cut in self.cuts.items() if cut == (0, False)}:
            children = dict(model.get_submodule(parent).named_children())
            self.partial += [f"{parent}.{own}" for own in _PARTIAL_MODULES if own in children]
        self.cuts_heads = any("attn" in name and cut == (0, False) for name, cut in self.cuts.items())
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
