"""Filling a module of the user's own from a checkpoint or a state dict: `load_into`.

All is checked, and every new layer built, before the module changes.
"""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from lowprec.checkpoints import own_modules
from lowprec.checkpoints.loading import usable_device
from lowprec.checkpoints.stored_layers import Entries, LayerBuilder, take_experts, take_layers
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.nn import other_tools
from lowprec.nn.embedding import Embedding, is_plain_table
from lowprec.nn.experts import Experts
from lowprec.nn.experts_form import DOWN, Origin
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.linear import Linear
from lowprec.nn.recognition import Unrecognised, recognise
from lowprec.nn.selection import check_model, is_linear, swap_layers
from lowprec.nn.sharded import is_sharded

ModelT = TypeVar("ModelT", bound=torch.nn.Module)
_KV_KEYS = ".kv_scales.k_scale"
_KV_VALUES = ".kv_scales.v_scale"


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if names[1:] else "")


def _are_equal(first: Any, second: Any) -> bool:
    """By their bytes, since NaN is not equal to itself."""
    if first is second:
        return True
    is_alike = (first.dtype, first.shape, first.device) == (second.dtype, second.shape, second.device)
    return is_alike and torch.equal(
        *(each.contiguous().view(-1).view(torch.uint8) for each in (first, second))
    )


class _Filling:
    def __init__(
        self, module: torch.nn.Module, stored: own_modules.Stored, device: torch.device | None
    ) -> None:
        self.module = module
        self.device = device
        self.modules: dict[str, Any] = dict(module.named_modules(remove_duplicate=False))
        if odd := [name for name in stored.state if not isinstance(name, str)]:
            raise ArgumentError(f"A state dict's keys are names, not {odd[0]!r:.60}.")
        if empty := [name for name, value in stored.state.items() if getattr(value, "is_meta", False)]:
            raise ArgumentError(f"{_some(empty)} is on the meta device in the state dict, and has no values.")
        self.plain = dict(stored.state)
        self.buffers = stored.buffers
        self.stored_layers = take_layers(self.plain)
        self.stored_experts = take_experts(self.stored_layers, self.plain, self.modules)
        self._in_experts = {part for name in self.stored_experts for part in self.modules[name].modules()}
        self.kv_scales = self._take_kv_scales()

    def _take_kv_scales(self) -> dict[str, KVScales]:
        owners = [key.removesuffix(_KV_KEYS) for key in self.plain if key.endswith(_KV_KEYS)]
        return {
            name: KVScales(self.plain.pop(name + _KV_KEYS), self.plain.pop(name + _KV_VALUES))
            for name in owners
            if name in self.modules and name + _KV_VALUES in self.plain
        }

    def _is_replaced(self, key: str) -> bool:
        owner, _, own = key.rpartition(".")
        is_in_layer = owner.removesuffix(".qweight") in self.stored_layers and own != "bias"
        module = self.modules.get(owner)
        return is_in_layer or module in self._in_experts or isinstance(module, KVScales)

    def _place(self, held: Any, stored: Any) -> torch.device:
        return self.device or (stored.device if held.is_meta else held.device)

    def check_layers(self) -> None:
        for name in self.stored_layers:
            old = self.modules.get(name)
            if old is None or not (is_linear(old) or is_plain_table(old)):
                raise ArgumentError(
                    f"{name} is stored as a quantized layer, but is no linear layer of the model."
                )
        stored = self.stored_layers.keys() | self.stored_experts
        for name in sorted(stored):
            if other_tools.has_hooks(self.modules[name]) or other_tools.has_own_forward(self.modules[name]):
                raise UnsupportedError(
                    f"{name} has hooks, which a new layer would lose; add them after loading."
                )
        for name, layer in self.modules.items():
            if isinstance(layer, Linear | Embedding | Experts) and name not in stored:
                raise ArgumentError(f"{name} is quantized, but is not stored so; pass an unquantized model.")

    def check_plain(self) -> None:
        state = self.module.state_dict(destination=own_modules.WeightsOnCpu(), keep_vars=True)
        held = {name: value for name, value in state.items() if not self._is_replaced(name)}
        if missing := [name for name in held if name not in self.plain]:
            raise ArgumentError(f"{_some(missing)} is in the model, but is not stored.")
        if unexpected := [name for name in self.plain if name not in held]:
            raise ArgumentError(f"{_some(unexpected)} is stored, but is not in the model.")
        first_names: dict[int, str] = {}
        for name, tensor in held.items():
            if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
                continue
            stored = self.plain[name]
            if not isinstance(stored, torch.Tensor) or stored.shape != tensor.shape:
                found = tuple(stored.shape) if isinstance(stored, torch.Tensor) else type(stored).__name__
                raise ArgumentError(
                    f"{name} is {tuple(tensor.shape)} in the model, but is stored as {found}."
                )
            if stored.is_floating_point() != tensor.is_floating_point():
                raise ArgumentError(
                    f"{name} is {tensor.dtype} in the model, but is stored as {stored.dtype}."
                )
            first = first_names.setdefault(id(tensor), name)
            if not _are_equal(stored, self.plain[first]):
                raise ArgumentError(f"The model ties {name} to {first}, but their stored values differ.")

    def empty_tensors(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor on the meta device, and what is stored for it."""
        found = {}
        stored = self.plain | self.buffers
        for prefix, module in self.modules.items():
            for own, tensor in (vars(module) | module._parameters | module._buffers).items():
                name = f"{prefix}.{own}".removeprefix(".")
                if not isinstance(tensor, torch.Tensor) or not tensor.is_meta or self._is_replaced(name):
                    continue
                if name not in stored or stored[name].shape != tensor.shape:
                    raise ArgumentError(
                        f"{name} is on the meta device, and nothing stored fits it. Create it on a real "
                        "device, or make it a buffer and write the model with lowprec.save."
                    )
                found[name] = (tensor, stored[name])
        return found

    def new_layers(self, builder: LayerBuilder) -> dict[str, Linear | Embedding]:
        """Layers that share a weight in the model still do, if it is stored alike for both."""
        layers: dict[str, Linear | Embedding] = {}
        first_names: dict[int, str] = {}
        # Tables first, since a head can multiply by a table's layout, and a table cannot read a head's.
        for name in sorted(self.stored_layers, key=lambda name: is_linear(self.modules[name])):
            old, entries = self.modules[name], self.stored_layers[name]
            try:
                layer = builder.build(name, old, entries, self._place(old.weight, entries["qweight.data"]))
            except ArgumentError as error:
                raise ArgumentError(f"Cannot load {name}: {error}") from None
            first = first_names.setdefault(
                id(old.qweight if isinstance(old, Linear | Embedding) else old.weight), name
            )
            if first != name and _have_one_weight(entries, self.stored_layers[first]):
                layer.qweight = layers[first].qweight
                layer = layers[first] if old is self.modules[first] else layer
            layers[name] = layer
        return layers

    def _new_experts(self, builder: LayerBuilder, name: str) -> Experts:
        old = self.modules[name]
        stored = self.stored_experts[name]
        if isinstance(old, Experts):
            form, origin, like = old.form, old.origin, old.down.weight
        else:
            form = recognise(old, self.modules[name.rpartition(".")[0]])
            origin, like = Origin.of(old, form), getattr(old, DOWN)
        experts = builder.build_experts(
            name, form, like, stored, self._place(like, stored[0]["qweight.data"])
        )
        experts.origin = origin
        is_trainable = any(each.requires_grad for each in old.parameters())
        for projection in (experts.gate_up, experts.down):
            if projection.bias is not None:
                projection.bias.requires_grad_(is_trainable)
        return experts

    def new_experts(self, builder: LayerBuilder) -> dict[str, Experts]:
        by_module: dict[torch.nn.Module, Experts] = {}
        for name in self.stored_experts:
            try:
                if self.modules[name] not in by_module:
                    by_module[self.modules[name]] = self._new_experts(builder, name)
            except (ArgumentError, Unrecognised) as error:
                raise ArgumentError(f"Cannot load {name}: {error}") from None
        return {name: by_module[self.modules[name]] for name in self.stored_experts}

    def fill(
        self,
        empty: dict[str, tuple[torch.Tensor, torch.Tensor]],
        layers: dict[str, Linear | Embedding],
        experts: dict[str, Experts],
    ) -> None:
        filled: dict[int, torch.Tensor] = {}
        for name, (old, stored) in empty.items():
            if id(old) not in filled:
                values = stored.detach().to(self._place(old, stored), copy=True)
                is_parameter = isinstance(old, torch.nn.Parameter)
                filled[id(old)] = torch.nn.Parameter(values, old.requires_grad) if is_parameter else values
            owner, _, own = name.rpartition(".")
            setattr(self.modules[owner], own, filled[id(old)])
        for name, layer in layers.items():
            layer.bias = getattr(self.modules[name], "bias", None)
        swap_layers(self.module, layers)
        for module in self.modules.values():
            if isinstance(getattr(module, "kv_scales", None), KVScales):
                del module.kv_scales
        swap_layers(self.module, experts)
        self.module.load_state_dict(self.plain, strict=False)
        for name, scales in self.kv_scales.items():
            owner_device = next(self.modules[name].parameters(), scales.k_scale).device
            self.modules[name].kv_scales = scales.to(owner_device)
        if self.device is not None:
            self.module.to(self.device)


def _have_one_weight(first: Entries, second: Entries) -> bool:
    parts = [own for own in first | second if own.startswith("qweight.")]
    return all(own in first and own in second and _are_equal(first[own], second[own]) for own in parts)


def load_into(
    module: ModelT,
    source: str | os.PathLike[str] | Mapping[str, Any],
    device: torch.device | str | int | None = None,
    recipe: str | Mapping[str, str] | None = None,
) -> ModelT:
    """Fill `module` in place, with quantized layers wherever they are stored, and return it.

    `source` is a folder that `save` wrote, a state dict, or a file that holds one. The module may be on the
    meta device. `recipe` is for the first release's state dicts, which do not record their activations.
    """
    inner = own_modules.unwrapped(module)
    check_model(inner)
    other_tools.check_not_offloaded(inner)
    if any(is_sharded(parameter) for parameter in inner.parameters()):
        raise UnsupportedError("The model is sharded; call load_into before fully_shard.")
    place = None if device is None else usable_device(device)
    builder = LayerBuilder(inner, recipe)
    if isinstance(source, Mapping):
        stored = own_modules.Stored(dict(source), {})
    elif isinstance(source, str | os.PathLike):
        stored = own_modules.read(source)
    else:
        raise ArgumentError(f"source must be a path or a state dict, not {type(source).__name__}.")
    # Parameters made in inference mode could never be trained or loaded into.
    with torch.inference_mode(False), torch.no_grad():
        filling = _Filling(inner, stored, place)
        filling.check_layers()
        filling.check_plain()
        filling.fill(filling.empty_tensors(), filling.new_layers(builder), filling.new_experts(builder))
    other_tools.announce_new_layers(inner)
    builder.warn_of_unknown_activations()
    return module
