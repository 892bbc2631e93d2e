"""Where a loading model's quantized experts come from: a quantized checkpoint, or 16-bit weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowprec.checkpoints import layers, renaming
from lowprec.checkpoints.dialects.base import Dialect, Scheme
from lowprec.checkpoints.experts import StoredExperts, find_experts
from lowprec.checkpoints.files import Tensors
from lowprec.checkpoints.pretrained.placement import Placement
from lowprec.checkpoints.tensor_parallel import Plan
from lowprec.formats import FLOAT_DTYPES, Format
from lowprec.nn.experts import Experts, experts_for
from lowprec.nn.experts_form import BIAS_SUFFIX, DOWN, ExpertsForm, Origin
from lowprec.nn.recognition import Unrecognised, holds_experts, recognise
from lowprec.nn.selection import LayerSelection
from lowprec.ptq.weights import check_weight, quantize_weight

NewExperts = Iterator[tuple[str, Experts]]


class PackedExperts:
    """Those that a checkpoint holds quantized. None of their tensors passes through transformers."""

    def __init__(
        self, model: Any, tensors: Tensors, dialect: Dialect, stored: Callable[[str], str], weight_only: bool
    ) -> None:
        self.origins: dict[str, Origin] = {}
        self.without_scale: list[str] = []
        self._found: dict[str, tuple[StoredExperts, Scheme, torch.dtype]] = {}
        for name, module in model.named_modules():
            if not holds_experts(module):
                continue
            # The sizes play no part in telling whether they are quantized.
            count = len(module.get_parameter(DOWN))
            if not find_experts(tensors, dialect, stored(name), ExpertsForm(count, 0, 0)).is_quantized():
                continue
            try:
                form = recognise(module, model.get_submodule(name.rpartition(".")[0]))
            except Unrecognised as reason:
                raise tensors.error(
                    stored(name), f"is quantized, and lowprec cannot run it: {reason}"
                ) from None
            experts = find_experts(tensors, dialect, stored(name), form)
            scheme = experts.scheme([name], [type(module).__name__])
            scheme = scheme._replace(activations=None, static=False) if weight_only else scheme
            self._found[name] = experts, scheme, module.get_parameter(DOWN).dtype
            self.origins[name] = Origin.of(module, form)
        self.formats: dict[str, Format] = {name: found[1].weights for name, found in self._found.items()}

    def read(self, plan: Plan, placement: Placement) -> NewExperts:
        while self._found:
            # A fused module keeps its file mapped, so it is dropped once it is read.
            stored, scheme, dtype = self._found.pop(name := next(iter(self._found)))
            experts = stored.build(scheme, dtype, placement.of(f"{name}.{DOWN}"), plan.share)
            if scheme.static and experts.down.static_scale is None:
                self.without_scale.append(stored.prefix)
            yield name, experts


class FreshExperts:
    """Those quantized on the way, an expert at a time.

    transformers would join experts that are stored apart into a 16-bit copy, so those in `apart` are read
    here. It hands over the other modules' tensors.
    """

    def __init__(
        self,
        model: Any,
        selection: LayerSelection,
        method: str,
        tensors: Tensors | None,
        stored: Callable[[str], str],
    ) -> None:
        self.method = method
        self.tensors = tensors
        self.selected = selection.experts
        self.formats: dict[str, Format] = {name: each.recipe.weights for name, each in self.selected.items()}
        self.origins = {
            name: Origin.of(model.get_submodule(name), each.form) for name, each in self.selected.items()
        }
        self.apart: dict[str, tuple[str, tuple[str, ...]]] = {}
        for name, spelling in renaming.expert_spellings(model, self.selected).items():
            projections = spelling[not self.selected[name].form.is_gated :]
            if tensors and f"{stored(name)}.0.{projections[-1]}.weight" in tensors:
                self.apart[name] = stored(name), projections
        self._held: dict[str, dict[str, Any]] = {name: {} for name in self.selected}

    def _quantized(
        self, name: str, own: str, matrix: Callable[[int], torch.Tensor], plan: Plan, placement: Placement
    ) -> Any:
        (format, _), form = self.selected[name]
        experts = []
        for expert in plan.share.experts(form.num_experts):
            values = matrix(expert).to(placement.to_quantize(f"{name}.{own}"))
            check_weight(f"{name}.{own}", values)
            experts.append(quantize_weight(values, format, self.method, None))
        if own == DOWN:
            return plan.share.down(experts).to(placement.of(f"{name}.{own}"))
        return plan.share.gate_up([[each] for each in experts], form.is_gated).to(
            placement.of(f"{name}.{own}")
        )

    def _built(self, name: str, plan: Plan) -> Experts:
        (_, activations), form = self.selected[name]
        held = self._held.pop(name)
        weights = [held[own] for own in form.weight_names]
        biases = plan.share.biases([held.get(own + BIAS_SUFFIX) for own in form.weight_names], form.is_gated)
        return experts_for(form, weights, biases, activations, [None, None])

    def read(self, dtype: torch.dtype, plan: Plan, placement: Placement) -> NewExperts:
        for name, (prefix, projections) in self.apart.items():
            assert self.tensors is not None
            form = self.selected[name].form
            groups = (projections[:-1], projections[-1:])
            for own, group, shape in zip(form.weight_names, groups, form.matrix_shapes, strict=True):
                names = [[f"{prefix}.{at}.{each}.weight" for each in group] for at in range(form.num_experts)]
                matrix = _joined_reader(self.tensors, names, shape, dtype)
                self._held[name][own] = self._quantized(name, own, matrix, plan, placement)
                self.tensors.pass_over(each for expert in names for each in expert)
            yield name, self._built(name, plan)

    def take(self, name: str, own: str, values: torch.Tensor, plan: Plan, placement: Placement) -> NewExperts:
        form = self.selected[name].form
        held = self._held[name]
        if own in form.weight_names:
            held[own] = self._quantized(name, own, lambda at: form.matrix(own, values, at), plan, placement)
        else:
            experts = plan.share.experts(form.num_experts)
            bias = form.bias(own.removesuffix(BIAS_SUFFIX), values)[experts.start : experts.stop]
            held[own] = bias.to(placement.of(f"{name}.{own}"), copy=True)
        if len(held) == len(form.parameter_shapes):
            yield name, self._built(name, plan)

    def is_held(self, parameter: str) -> bool:
        """Whether this tensor has come, and waits for another."""
        name, _, own = parameter.rpartition(".")
        return own in self._held.get(name, ())


def _joined_reader(
    tensors: Tensors, names: list[list[str]], shape: tuple[int, int], dtype: torch.dtype
) -> Callable[[int], torch.Tensor]:
    """`names` has, for each expert, the stored matrices whose rows make one of `shape`."""
    for name in (each for expert in names for each in expert if each not in tensors):
        raise tensors.error(name, "is missing")
    part = (shape[0] // len(names[0]), shape[1])
    floats = (*FLOAT_DTYPES, torch.float64)
    return lambda at: torch.cat([layers.read_checked(tensors, name, floats, part) for name in names[at]]).to(
        dtype
    )
