"""The experts' part of one call of `from_pretrained`. `Loader` says how such a call goes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lowprec.checkpoints import renaming
from lowprec.checkpoints.dialects.base import Dialect
from lowprec.checkpoints.files import Tensors
from lowprec.checkpoints.pretrained.experts_sources import FreshExperts, NewExperts, PackedExperts
from lowprec.checkpoints.pretrained.placement import PACKED, Placement, hide, to_meta
from lowprec.checkpoints.tensor_parallel import Plan
from lowprec.formats import Format
from lowprec.nn.experts import Experts
from lowprec.nn.experts_form import DOWN, Origin
from lowprec.nn.selection import LayerSelection

NamedTensors = Iterator[tuple[str, torch.Tensor]]


class ExpertsLoader:
    """Until `quantize` or `read_from` is called, it leaves all experts to transformers."""

    def __init__(self, model: Any, dtype: torch.dtype, plan: Plan, placement: Placement) -> None:
        self.model = model
        self.dtype = dtype
        self.plan = plan
        self.placement = placement
        self.formats: dict[str, Format] = {}
        self.new: dict[str, Experts] = {}
        self.without_scale: list[str] = []
        self.origins: dict[str, Origin] = {}
        self._packed: PackedExperts | None = None
        self._fresh: FreshExperts | None = None

    def quantize(
        self, selection: LayerSelection, method: str, tensors: Tensors | None, stored: Callable[[str], str]
    ) -> None:
        self._fresh = FreshExperts(self.model, selection, method, tensors, stored)
        self.formats = self._fresh.formats
        self.origins = self._fresh.origins
        self._set_apart(self._fresh.apart)

    def read_from(
        self, tensors: Tensors, dialect: Dialect, stored: Callable[[str], str], weight_only: bool
    ) -> None:
        self._packed = PackedExperts(self.model, tensors, dialect, stored, weight_only)
        self.formats = self._packed.formats
        self.origins = self._packed.origins
        self.without_scale = self._packed.without_scale
        self._set_apart(self.formats)

    def _hide(self, name: str) -> None:
        for own in self.origins[name].form.parameter_shapes:
            hide(self.model.get_submodule(name), own)

    def _set_apart(self, names: Iterable[str]) -> None:
        """transformers then has no place for their tensors, and reads none."""
        for name in names:
            module = self.model.get_submodule(name)
            values = torch.empty(
                sum(each.numel() for each in module.parameters()), dtype=self.dtype, device="meta"
            )
            self._hide(name)
            module.register_parameter(PACKED, torch.nn.Parameter(values))

    def format_of(self, parameter: str) -> Format | None:
        name, _, own = parameter.rpartition(".")
        is_weight = name in self.formats and own in (PACKED, *self.origins[name].form.weight_names)
        return self.formats[name] if is_weight else None

    def _keep(self, modules: NewExperts) -> NamedTensors:
        """Yields the tensors of those that go to the disk, for transformers to write."""
        for name, experts in modules:
            experts.origin = self.origins[name]
            self.new[name] = experts
            self._hide(name)
            for parameter in experts.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
            if self.placement.is_on_disk(f"{name}.{DOWN}"):
                yield from experts.state_dict(prefix=f"{name}.").items()
                to_meta(experts.gate_up.qweight)
                to_meta(experts.down.qweight)

    def read(self) -> NamedTensors:
        if self._packed:
            yield from self._keep(self._packed.read(self.plan, self.placement))
        if self._fresh:
            yield from self._keep(self._fresh.read(self.dtype, self.plan, self.placement))

    def takes(self, parameter: str) -> bool:
        return self._fresh is not None and parameter.rpartition(".")[0] in self.formats

    def take(self, parameter: str, values: torch.Tensor) -> NamedTensors:
        assert self._fresh is not None
        name, _, own = parameter.rpartition(".")
        yield from self._keep(self._fresh.take(name, own, values, self.plan, self.placement))

    def is_held(self, parameter: str) -> bool:
        return self._fresh is not None and self._fresh.is_held(parameter)

    def after_reading(self, report: Any) -> None:
        for name in self.new:
            self.model.get_submodule(name)._parameters.pop(PACKED, None)
        for keys in (report.missing_keys, report.unexpected_keys):
            keys -= {key for key in keys if renaming.experts_module(key) in self.new}
