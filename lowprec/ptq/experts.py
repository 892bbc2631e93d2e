"""Quantizing a model's experts, one expert at a time."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch

from lowprec.formats import Format, fp8
from lowprec.formats.nvfp4 import global_scale_for
from lowprec.joining import stack
from lowprec.log import log
from lowprec.nn.experts import experts_for
from lowprec.nn.experts_form import Origin
from lowprec.nn.selection import LayerSelection, swap_layers
from lowprec.platform import target_of
from lowprec.ptq import gptq
from lowprec.ptq.calibration import InputStatistics, Watcher
from lowprec.ptq.experts_calibration import ExpertsStatistics, Routed, watching_experts
from lowprec.ptq.weights import check_weight, quantize_weight
from lowprec.tensor import QuantizedTensor


def _by_gptq(values: torch.Tensor, format: Format, rows: torch.Tensor) -> QuantizedTensor:
    seen = InputStatistics()
    seen.add(rows)
    if not seen.rows:
        return quantize_weight(values, format, "search", None)
    hessian = gptq.hessian_of(rows.to(values.device), seen.typical_norm)
    return gptq.refine(values, quantize_weight(values, format, "nearest", None), hessian)


def _static_scale(amax: torch.Tensor, activations: Format | None, weight: QuantizedTensor) -> torch.Tensor:
    amax = amax.to(weight.device)
    if activations is not None and activations.spec.has_global_scale:
        return torch.stack([global_scale_for(each) for each in amax.flatten()]).view(amax.shape)
    follows_chip = weight.format.spec.follows_chip
    return fp8.scale_for(amax, weight.data.dtype if follows_chip else target_of(weight.device).fp8_dtype)


class ExpertsConversion:
    """The experts' part of one call of `quantize_model`. A module goes by the first of its names.

    An expert's gate and up are quantized as one matrix, since engines give the two one global scale.
    """

    def __init__(self, model: torch.nn.Module, selection: LayerSelection, method: str) -> None:
        self.model = model
        self.method = method
        by_module = defaultdict(list)
        for name in selection.experts:
            by_module[model.get_submodule(name)].append(name)
        self._aliases = {names[0]: names for names in by_module.values()}
        self.selected = {name: selection.experts[name] for name in self._aliases}
        for name, (_, form) in self.selected.items():
            for own in form.weight_names:
                check_weight(f"{name}.{own}", model.get_parameter(f"{name}.{own}"))
        self.statistics: dict[str, ExpertsStatistics] = {}
        # GPTQ keeps a block's tokens. A Hessian for each expert would take many times the experts' memory.
        self._tokens: dict[str, list[Routed]] = defaultdict(list)

    def _note(self, name: str, routed: Routed) -> None:
        (_, activations), form = self.selected[name]
        if name not in self.statistics:
            is_static = activations is not None and activations.spec.has_tensor_scale
            self.statistics[name] = ExpertsStatistics(name, form, is_static)
        self.statistics[name].add(self.model.get_submodule(name), routed)

    def _keep(self, name: str, routed: Routed) -> None:
        self._tokens[name].append(Routed(routed.x.clone(), routed.ids.clone()))

    def observer(self) -> Watcher:
        forms = {name: each.form for name, each in self.selected.items()}
        return partial(watching_experts, self.model, forms, self._note)

    def recorder(self, names: Iterable[str]) -> Watcher:
        """It keeps the tokens of these modules, and `replace` then runs GPTQ on them."""
        forms = {name: self.selected[name].form for name in names}
        return partial(watching_experts, self.model, forms, self._keep)

    def report_calibration(self) -> None:
        for name in self.selected:
            seen = self.statistics.get(name)
            if seen is None:
                log.warning("No calibration batch reached %s, so it is quantized without.", name)
            elif seen.hidden and not seen.input.gives_scale:
                log.warning(
                    "Calibration gave %s only zeros or a single token, so its scales stay dynamic.", name
                )
            elif seen.unreached:
                log.warning(
                    "No calibration token reached these experts of %s: %s. They are rounded without, and any "
                    "static scales come from the other experts' tokens.",
                    name,
                    ", ".join(map(str, seen.unreached)),
                )

    def _quantize(self, name: str, expert: int, calls: list[Routed]) -> list[QuantizedTensor]:
        (format, _), form = self.selected[name]
        module = self.model.get_submodule(name)
        gate_up, down = form.matrices(module, expert)
        if not calls:
            return [quantize_weight(values, format, self.method, None) for values in (gate_up, down)]
        rows = torch.cat([routed.rows_of(expert) for routed in calls])
        return [_by_gptq(gate_up, format, rows), _by_gptq(down, format, form.hidden(module, expert, rows))]

    def replace(self, name: str) -> None:
        (_, activations), form = self.selected[name]
        module = self.model.get_submodule(name)
        calls = self._tokens.pop(name, [])
        quantized = [self._quantize(name, expert, calls) for expert in range(form.num_experts)]
        weights = [stack(each) for each in zip(*quantized, strict=True)]
        del quantized
        amax = self.statistics.pop(name).amax(module) if name in self.statistics else None
        scales = [_static_scale(each, activations, weights[0]) for each in amax] if amax else [None, None]
        new = experts_for(form, weights, form.biases(module), activations, scales)
        new.origin = Origin.of(module, form)
        swap_layers(self.model, dict.fromkeys(self._aliases[name], new))
