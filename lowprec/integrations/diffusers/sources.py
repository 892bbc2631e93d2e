"""Where a model's quantized layers come from: float weights, a quantized folder or a single file."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import torch

from lowprec.checkpoints.comfyui import SIGNS_OF_CODES
from lowprec.checkpoints.dialects.base import Dialect, Layer, Scheme
from lowprec.checkpoints.files import LoadedTensors
from lowprec.checkpoints.layers import build_layer, read_layer
from lowprec.errors import ArgumentError
from lowprec.integrations.diffusers.config import LowprecConfig
from lowprec.integrations.diffusers.packed import PackedWeight
from lowprec.nn.linear import Linear
from lowprec.nn.selection import LayerSelection
from lowprec.ptq.weights import quantize_group, weight_groups

CPU = torch.device("cpu")
Layers = Iterator[tuple[str, Linear]]


class Source(Protocol):
    groups: list[list[str]]  # the checkpoint's keys; each list makes one layer or a few

    def build(self, tensors: Mapping[str, Any], device: torch.device) -> Layers:
        """One group's layers, on the CPU and without their biases. `device` is where they will run."""


def layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _check_shape(name: str, found: Collection[int], layer: Any) -> None:
    if tuple(found) != layer.weight.shape:
        raise ArgumentError(
            f"{name}.weight has shape {tuple(found)}, but the config asks for {tuple(layer.weight.shape)}."
        )


def _check_no_scales(keys: Collection[str], quantized: Collection[str] = ()) -> None:
    """The layer's codes would be taken for its values."""
    for key in keys:
        name, _, own = key.rpartition(".")
        if own in SIGNS_OF_CODES and name not in quantized:
            raise ArgumentError(
                f"The checkpoint has {key}, but its config does not say that {name} is quantized."
            )


class FloatWeights:
    def __init__(self, model: torch.nn.Module, config: LowprecConfig, keys: Collection[str]) -> None:
        _check_no_scales(keys)
        self._model = model
        self._method = config.method
        self._selection = LayerSelection(model, config.recipe, config.skip)
        self._selection.report(model, "LowprecConfig")
        self._tied = {names[0]: names for names in self._selection.tied}
        self.groups = [
            [f"{name}.weight" for first in group for name in self._tied[first]]
            for group in weight_groups(self._selection)
        ]

    def build(self, tensors: Mapping[str, Any], device: torch.device) -> Layers:
        weights = {}
        for name in filter(self._tied.__contains__, map(layer_of, tensors)):
            layer: Any = self._model.get_submodule(name)
            weight = tensors[f"{name}.weight"]
            _check_shape(name, weight.shape, layer)
            weights[name] = weight.to(device, layer.weight.dtype)
        recipes = self._selection.recipes
        for first, weight in quantize_group(weights, recipes[next(iter(weights))].weights, self._method):
            layer = Linear(weight.to(CPU), None, recipes[first].activations)
            yield from ((name, layer) for name in self._tied[first])


def as_float_keys(keys: Collection[str], dialect: Dialect) -> list[str]:
    """The keys that a quantized folder would have if it were not quantized."""
    signs = {*dialect.names.scale, dialect.names.packed_codes} - {"weight"}
    quantized = {layer_of(key) for key in keys if key.rpartition(".")[2] in signs}
    plain = [key for key in keys if layer_of(key) not in quantized or key.endswith(".bias")]
    return [*plain, *(f"{name}.weight" for name in quantized)]


class StoredLayers:
    def __init__(self, model: torch.nn.Module, dialect: Dialect, keys: Collection[str]) -> None:
        self._model = model
        self._names = dialect.names
        self._schemes: dict[str, Scheme] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            classes = [kind.__name__ for kind in type(module).__mro__]
            if isinstance(module, torch.nn.Linear) and (scheme := dialect.scheme_of(Layer([name], classes))):
                self._schemes[name] = scheme
        _check_no_scales(keys, self._schemes)
        by_layer = defaultdict(list)
        for key in keys:
            if layer_of(key) in self._schemes and not key.endswith(".bias"):
                by_layer[layer_of(key)].append(key)
        self.groups = list(by_layer.values())
        for name, own in by_layer.items():
            if len(own) == 1:
                raise ArgumentError(f"The config says that {name} is quantized, but there is only {own[0]}.")

    def build(self, tensors: Mapping[str, Any], device: torch.device) -> Layers:
        name = layer_of(next(iter(tensors)))
        old: Any = self._model.get_submodule(name)
        source = LoadedTensors(tensors)
        stored = read_layer(source, name, self._names, self._schemes[name], tuple(old.weight.shape))
        if source.unread:
            raise ArgumentError(f"{min(source.unread)} is in the checkpoint, and lowprec cannot apply it.")
        yield name, build_layer(stored, old.weight.dtype, CPU)


class PackedWeights:
    """Those that no quantized layer can hold are replaced by their values."""

    def __init__(self, model: torch.nn.Module, tensors: dict[str, Any]) -> None:
        self._model = model
        self.groups = []
        modules = dict(model.named_modules(remove_duplicate=False))
        for key, weight in tensors.items():
            module = modules.get(layer_of(key))
            if not isinstance(weight, PackedWeight) or module is None:
                continue
            if not isinstance(module, torch.nn.Linear):
                tensors[key] = weight.values()
                continue
            rows, columns = module.weight.shape
            if weight.is_padded_from(rows, columns):
                tensors[key] = weight = weight[:rows]
            else:
                _check_shape(layer_of(key), weight.shape, module)
            if weight.shape[1] == columns and type(module).forward is torch.nn.Linear.forward:
                self.groups.append([key])
            else:
                tensors[key] = weight.values()[:, :columns]

    def build(self, tensors: Mapping[str, Any], device: torch.device) -> Layers:
        for key, weight in tensors.items():
            dtype = self._model.get_parameter(key).dtype
            yield layer_of(key), build_layer(weight.source.read(weight.rows), dtype, CPU)
