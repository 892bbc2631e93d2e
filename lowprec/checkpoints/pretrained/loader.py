"""One call of `from_pretrained`, which hands us each tensor that it reads and places what we give back.

The new layers stand aside until transformers has initialized and tied the model, since that code expects
float weights. They go in before it attaches the hooks of a `device_map`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lowprec.checkpoints import renaming, tables
from lowprec.checkpoints.carry_over import READ_FROM
from lowprec.checkpoints.dialects.base import Dialect, Unquantized
from lowprec.checkpoints.files import Tensors
from lowprec.checkpoints.pretrained import checks, heap
from lowprec.checkpoints.pretrained.config import LowprecConfig
from lowprec.checkpoints.pretrained.experts_loader import ExpertsLoader
from lowprec.checkpoints.pretrained.layer_sources import FreshLayers, NewLayers, StoredLayers
from lowprec.checkpoints.pretrained.placement import CPU, PACKED, Placement, hide, to_meta
from lowprec.checkpoints.skeleton import architecture_of
from lowprec.checkpoints.tensor_parallel import Plan
from lowprec.errors import ArgumentError
from lowprec.nn.embedding import Embedding
from lowprec.nn.kv_scales import KVScales
from lowprec.nn.linear import Linear
from lowprec.nn.selection import kept_in_float32, swap_layers

NamedTensors = Iterator[tuple[str, torch.Tensor]]


@dataclass
class Request:
    tensors: Tensors | None  # None if transformers reads something else than safetensors files
    dialect: Dialect = field(default_factory=Unquantized)
    recipe: LowprecConfig | None = None
    device: torch.device | None = None
    weight_only: bool = False
    tensor_parallel: Any = False
    expert_parallel: Any = False
    is_strict: bool = False  # every stored tensor needs a place, and every head its weights


class Loader:
    def __init__(self, model: Any, dtype: torch.dtype, request: Request) -> None:
        self.model = model
        self.dtype = dtype
        self.request = request
        self.tensors = tensors = request.tensors
        self.plan = Plan(model, request.tensor_parallel, request.expert_parallel)
        self.placement = Placement(request.device)
        self._names = renaming.stored_names(model, tensors.unread) if tensors else {}
        self._widen_placeholders()
        self.fresh = FreshLayers(model, request.recipe) if request.recipe else None
        self.stored = None
        if tensors and not isinstance(request.dialect, Unquantized):
            self.stored = StoredLayers(model, tensors, request.dialect, self._stored, request.weight_only)
        source = self.fresh or self.stored
        self.formats = source.formats if source else {}
        self.experts = ExpertsLoader(model, dtype, self.plan, self.placement)
        if self.fresh:
            self.experts.quantize(self.fresh.selection, self.fresh.method, tensors, self._stored)
        elif tensors and self.stored:
            self.experts.read_from(tensors, request.dialect, self._stored, request.weight_only)
        self.plan.check_has_work(self.experts.formats)
        self._set_layers_apart()
        self.expected = model.state_dict(keep_vars=True)
        if tensors:
            checks.check_stored(model, tensors, self.expected, self._names)
        self._new: dict[str, Linear | Embedding] = {}
        self._kv_scales: dict[str, KVScales] = {}
        self._placed: set[str] = set()
        self._has_begun = False
        self.is_finished = False

    def _stored(self, name: str) -> str:
        return self._names.get(name, name)

    def _error(self, name: str, fault: str) -> ArgumentError:
        if self.tensors is None:
            return ArgumentError(f"{name} {fault}.")
        return self.tensors.error(self._stored(name), fault)

    def _widen_placeholders(self) -> None:
        """As transformers will widen their values."""
        patterns = {pattern.replace("*", ".*") for pattern in kept_in_float32(self.model)}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if any(re.search(pattern, name) for pattern in patterns) and tensor.is_floating_point():
                tensor.data = tensor.data.float()

    def _set_layers_apart(self) -> None:
        ties = self.model.all_tied_weights_keys
        for target, source in list(ties.items()):
            if any(each.removesuffix(".weight") in self.formats for each in (target, source)):
                del ties[target]
        for name in self.formats if self.stored else ():
            layer = self.model.get_submodule(name)
            layer.register_parameter(PACKED, torch.nn.Parameter(layer.weight.detach()))
            hide(layer, "weight")

    def _layer_of(self, name: str) -> str | None:
        """The layer to be quantized whose weight this is."""
        layer, _, own = name.rpartition(".")
        return layer if layer in self.formats and own in ("weight", PACKED) else None

    def bytes_per_value(self, name: str) -> float | None:
        layer = self._layer_of(name)
        format = self.experts.format_of(name) if layer is None else self.formats[layer]
        return None if format is None else format.spec.packed_bytes_per_value

    def wants(self, name: str) -> bool:
        """transformers casts whatever it hands us to the model's dtype, so tensors of another pass us by."""
        return name in self.expected and (
            self.expected[name].dtype == self.dtype or bool(self._layer_of(name))
        )

    def _keep(self, layers: NewLayers) -> NamedTensors:
        """Yields the tensors of the layers that go to the disk, for transformers to write."""
        for names, first in layers:
            for name in names:
                old = self.model.get_submodule(name)
                self._new[name] = first if name == names[0] else tables.counterpart(old, first)
                hide(old, "weight")
            for name in names:
                layer = self._new[name]
                if self.placement.is_on_disk(f"{name}.weight"):
                    yield from layer.state_dict(prefix=f"{name}.").items()
                    to_meta(layer.qweight)
                elif not self.placement.is_on_disk(f"{names[0]}.weight"):
                    layer.qweight = first.qweight

    def _plain(self, name: str, values: torch.Tensor, is_as_stored: bool = False) -> torch.Tensor:
        """This rank's part, on its device. On the CPU it is a copy, which does not depend on its file."""
        device = self.placement.of(name)
        part = self.plan.tensor_shard(name, values)
        if self.tensors and is_as_stored and device == CPU and part is values:
            part = self.tensors.copy(self._stored(name))
        else:
            part = part.to(device, copy=device == CPU or part is not values).contiguous()
        if part.dtype == torch.float16 and part.numel() and not torch.stack(part.aminmax()).isfinite().all():
            raise self._error(name, "is not finite in float16; load it as bfloat16")
        self._placed.add(name)
        like = self.expected[name]
        return torch.nn.Parameter(part, like.requires_grad) if isinstance(like, torch.nn.Parameter) else part

    def _remapped(self, name: str, values: torch.Tensor, sources: list[str]) -> torch.Tensor:
        """transformers keeps each file mapped to the end, so all that is read through it stays in memory."""
        stored = self._stored(name)
        if self.tensors is None or values.device != CPU or sources != [stored] or stored not in self.tensors:
            return values
        again = self.tensors.read(stored)
        return again if again.dtype == values.dtype else values

    def _twins_on_disk(self, name: str) -> list[str]:
        """Tensors tied to this one that no file holds. accelerate looks for each under its own name."""
        if self.tensors is None or not self.placement.is_on_disk(name):
            return []
        twins = (target for target, source in self.model.all_tied_weights_keys.items() if source == name)
        return [
            each
            for each in twins
            if self.placement.is_on_disk(each) and self._stored(each) not in self.tensors
        ]

    def take(self, arrived: dict[str, torch.Tensor], sources: list[str]) -> NamedTensors:
        """`sources` are the stored tensors, or the patterns of those, that transformers made these from."""
        if not self._has_begun:
            self._has_begun = True
            yield from self.experts.read()
            if self.stored:
                yield from self._keep(self.stored.read(self.plan, self.placement))
        for name, given in arrived.items():
            if name not in self.expected or given.shape != self.expected[name].shape:
                raise self._error(name, f"gets the wrong shape from the checkpoint, {tuple(given.shape)}")
            values = self._remapped(name, given, sources)
            if self.fresh and (layer := self._layer_of(name)):
                yield from self._keep(self.fresh.take(layer, values, self.plan, self.placement))
                if self.placement.to_quantize(name) == CPU:
                    heap.trim_after(values.nbytes)
            elif self.experts.takes(name):
                yield from self.experts.take(name, values)
            else:
                yield name, self._plain(name, values, is_as_stored=values is not given)
                yield from ((twin, values) for twin in self._twins_on_disk(name))

    def _is_whole(self) -> bool:
        """Whether the model is the one that was saved, and not its body under another head."""
        saved = self.model.config.architectures
        return self.request.is_strict or not saved or architecture_of(self.model) in saved

    def _check_missing(self, missing: set[str]) -> None:
        for name in checks.absent(self.model, missing):
            layer = self._layer_of(name) or ""
            if (self.fresh and self.fresh.is_held(layer)) or self.experts.is_held(name):
                continue
            if self._is_whole() or not checks.is_in_head(self.model, name):
                raise self._error(name, "is missing")
            if self.fresh:
                self.fresh.leave(layer)

    def after_reading(self, report: Any) -> None:
        """`report` is transformers' LoadStateDictInfo."""
        for name, trace in report.conversion_errors.items():
            raise self._error(name, f"cannot be made from the stored tensors: {trace.splitlines()[-2]}")
        for name in self._new:
            report.missing_keys -= {f"{name}.weight", f"{name}.{PACKED}"}
            self.model.get_submodule(name)._parameters.pop(PACKED, None)
        self.experts.after_reading(report)
        self._check_missing(report.missing_keys)
        if self.stored:
            self.stored.without_scale += self.experts.without_scale
            self._kv_scales = self.stored.read_kv_scales(self.plan, self.placement)
        if self.tensors and (self.stored or self.request.is_strict):
            checks.check_all_used(self.model, self.tensors, self.expected, self._is_whole())
            report.unexpected_keys.clear()
        for name, tensor in self.model.state_dict().items():
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and name not in self._placed:
                owner, _, own = name.rpartition(".")
                placed: Any = self._plain(name, tensor)
                placed._is_hf_initialized = True  # or transformers fills it with random numbers
                setattr(self.model.get_submodule(owner), own, placed)

    def finish(self) -> None:
        if self.request.device is not None:
            self.model.to(self.request.device)  # the buffers that transformers has computed
        for name, layer in self._new.items():
            layer.bias = getattr(self.model.get_submodule(name), "bias", None)
        swap_layers(self.model, self._new)
        swap_layers(self.model, self.experts.new)
        for name, scales in self._kv_scales.items():
            self.model.get_submodule(name).kv_scales = scales
        if self.fresh:
            self.fresh.selection.report(self.model, "LowprecConfig")
        if self.tensors:
            setattr(self.model, READ_FROM, str(self.tensors.listing.parent))
        self.plan.wrap_layers()
        self.is_finished = True
