"""Where a loading model's quantized layers come from: a quantized checkpoint, or 16-bit weights."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowprec.checkpoints import attention_scales, layers, tables
from lowprec.checkpoints.dialects.base import Dialect, Layer, Scheme
from lowprec.checkpoints.files import Tensors
from lowprec.checkpoints.pretrained.config import LowprecConfig
from lowprec.checkpoints.pretrained.placement import Placement
from lowprec.checkpoints.tensor_parallel import Plan
from lowprec.errors import ArgumentError, LowprecWarning
from lowprec.formats import Format
from lowprec.log import log
from lowprec.nn.embedding import Embedding, is_plain_table
from lowprec.nn.kv_scales import KVScales, attention_layers
from lowprec.nn.linear import Linear
from lowprec.nn.selection import LayerSelection, conv1d_class, is_linear, matrix
from lowprec.ptq.weights import quantize_group, weight_groups

# The names of the layers that share a weight, and the first of those layers.
NewLayers = Iterator[tuple[list[str], Linear | Embedding]]


class StoredLayers:
    """Those that a checkpoint holds. They are read here, since transformers would cast their tensors."""

    def __init__(
        self, model: Any, tensors: Tensors, dialect: Dialect, stored: Callable[[str], str], weight_only: bool
    ) -> None:
        self.model = model
        self.tensors = tensors
        self.dialect = dialect
        self.stored = stored
        self.weight_only = weight_only
        self.without_scale: list[str] = []
        modules = dict(model.named_modules(remove_duplicate=False))
        stored_tables = [
            name
            for name, module in modules.items()
            if is_plain_table(module) and dialect.is_stored_quantized(tensors, stored(name))
        ]
        # Those that are tied to a quantized table, and have no tensor of their own.
        self._sharers = {
            table: [name for name in names if not self._is_stored(name)]
            for table, names in (tables.tied_by_config(model, stored_tables) if stored_tables else {}).items()
        }
        found = {
            name: self._scheme(name, module)
            for name, module in modules.items()
            if is_linear(module) or name in stored_tables
        }
        self.schemes = {name: scheme for name, scheme in found.items() if scheme}
        self.formats: dict[str, Format] = {name: scheme.weights for name, scheme in self.schemes.items()}
        for table in self._sharers.keys() & self.formats:
            self.formats |= dict.fromkeys(self._sharers[table], self.formats[table])

    def _is_stored(self, name: str) -> bool:
        prefix = self.stored(name)
        return f"{prefix}.weight" in self.tensors or self.dialect.is_stored_quantized(self.tensors, prefix)

    def _scheme(self, name: str, module: torch.nn.Module) -> Scheme | None:
        prefix = self.stored(name)
        classes = [kind.__name__ for kind in type(module).__mro__]
        # Before transformers 5, a renamed layer had its stored name under the base model's.
        older = () if prefix == name else (f"{self.model.base_model_prefix}.{prefix}",)
        scheme = self.dialect.scheme_of(Layer((prefix, name, *older), classes))
        if scheme and not self.dialect.is_stored_quantized(self.tensors, prefix):
            log.info("%s is stored unquantized.", prefix)
            return None
        return scheme._replace(activations=None, static=False) if scheme and self.weight_only else scheme

    def read(self, plan: Plan, placement: Placement) -> NewLayers:
        """The largest come first: preparing one takes a few times its size for a moment."""
        weights = {name: matrix(self.model.get_submodule(name)) for name in self.schemes}
        for name in sorted(weights, key=lambda name: -weights[name].numel()):
            n, k = weights[name].shape
            scheme = self.schemes[name]
            stored = layers.read_layer(self.tensors, self.stored(name), self.dialect.names, scheme, (n, k))
            if scheme.static and stored.input_scale is None:
                self.without_scale.append(self.stored(name))
            stored = stored._replace(weight=plan.weight_shard(name, stored.weight))
            layer = layers.build_layer(stored, weights[name].dtype, placement.of(f"{name}.weight"))
            old = self.model.get_submodule(name)
            yield (
                [name, *self._sharers.get(name, ())],
                layer if is_linear(old) else tables.counterpart(old, layer),
            )

    def read_kv_scales(self, plan: Plan, placement: Placement) -> dict[str, KVScales]:
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
        bits = self.dialect.cache_bits()
        found = {}
        queries = []
        for name in attention_layers(self.model):
            prefix = self.stored(name)
            queries += attention_scales.query_scales(self.tensors, prefix)
            if self.weight_only or bits == 4:
                self.tensors.pass_over(attention_scales.cache_scales(self.tensors, prefix))
            elif scales := attention_scales.read_kv_scales(self.tensors, prefix, heads):
                found[name] = KVScales(*map(plan.head_shard, scales)).to(placement.of(name))
            elif bits:
                self.without_scale.append(f"the KV cache of {prefix}")
        self.tensors.pass_over(queries)
        if bits == 4:
            self._warn("asks for an NVFP4 KV cache, which lowprec lacks; the cache stays in 16 bits.")
        if queries:
            self._warn(f"has scales for FP8 attention, such as {queries[0]}; queries stay in 16 bits.")
        if self.without_scale:
            self._warn(
                f"lacks {len(self.without_scale)} static input scales, such as that of "
                f"{self.without_scale[0]}; those are scaled dynamically."
            )
        return found

    def _warn(self, finding: str) -> None:
        if not self.weight_only:
            warnings.warn(f"{self.tensors.listing} {finding}", LowprecWarning, stacklevel=2)


def _selection(model: Any, config: LowprecConfig) -> LayerSelection:
    """transformers ties weights only after loading, and the selection must see them tied."""
    apart = {name: model.get_parameter_or_buffer(name) for name in model.all_tied_weights_keys}

    def assign(name: str, tensor: torch.Tensor) -> None:
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, tensor)

    for name, source in model.all_tied_weights_keys.items():
        assign(name, model.get_parameter_or_buffer(source))
    selection = LayerSelection(model, config.recipe, config.skip, with_experts=True)
    for name, tensor in apart.items():
        assign(name, tensor)
    return selection


class FreshLayers:
    """Those quantized on the way. A weight is held until the others that share its global scale have come."""

    def __init__(self, model: Any, config: LowprecConfig) -> None:
        self.model = model
        self.method = config.method
        self.selection = _selection(model, config)
        self.formats: dict[str, Format] = {
            name: recipe.weights for name, recipe in self.selection.recipes.items()
        }
        self._tied = {name: names for names in self.selection.tied for name in names}
        self._group = {name: group for group in weight_groups(self.selection) for name in group}
        self._held: dict[str, torch.Tensor] = {}
        self._shared: dict[str, torch.Tensor] = {}  # tied weights, in case that they are stored twice

    def take(self, name: str, values: torch.Tensor, plan: Plan, placement: Placement) -> NewLayers:
        first, *twins = self._tied[name]
        values = values.t() if conv1d_class(self.model.get_submodule(name)) else values
        if first in self._shared:
            if not values.cpu().equal(self._shared[first]):
                raise ArgumentError(f"The config ties {name}, but its stored weight differs; skip it.")
            return
        if twins:
            self._shared[first] = values.cpu()
        self._held[first] = values.to(placement.to_quantize(f"{name}.weight"))
        if all(each in self._held for each in self._group[first]):
            weights = {each: self._held.pop(each) for each in self._group[first]}
            for each, weight in quantize_group(weights, self.formats[first], self.method):
                weight = plan.weight_shard(each, weight).to(placement.of(f"{each}.weight"))
                yield self._tied[each], Linear(weight, None, self.selection.recipes[each].activations)

    def is_held(self, name: str) -> bool:
        """Whether the layer's weight has come, and waits for another."""
        return name in self._tied and self._tied[name][0] in self._held

    def leave(self, name: str) -> None:
        if self.selection.recipes.pop(name, None):
            self.selection.skipped[name] = "it is new, and not in the checkpoint"
