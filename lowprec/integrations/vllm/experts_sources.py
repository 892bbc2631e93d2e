"""Where a module's quantized experts come from: stored ones, or 16-bit ones and a recipe."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch

from lowprec.checkpoints import layers
from lowprec.checkpoints.dialects.base import Scheme
from lowprec.checkpoints.experts import StoredExpert, StoredExperts
from lowprec.checkpoints.files import TensorSource
from lowprec.checkpoints.fused_experts import FusedExperts
from lowprec.formats import FLOAT_DTYPES
from lowprec.nn.experts_form import BIAS_SUFFIX, ExpertsForm
from lowprec.ptq.weights import check_weight, quantize_weight

FLOATS = (*FLOAT_DTYPES, torch.float64)


class ExpertsReader(NamedTuple):
    expert: Callable[[int], StoredExpert]
    input_scales: tuple[torch.Tensor, torch.Tensor] | None = None  # gate_up's, and one for each down


class ExpertsSource(NamedTuple):
    form: ExpertsForm
    scheme: Scheme
    open: Callable[[TensorSource], ExpertsReader]


def of_other_experts(prefix: str, names: Collection[str], own: Collection[int]) -> list[str]:
    """The tensors that a rank does not need. It needs every input scale, since gate_up has one for all."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.[^.]+\.(weight|bias)")
    return [name for name in names if (match := pattern.match(name)) and int(match[1]) not in own]


def _open_stored(found: StoredExperts, scheme: Scheme, tensors: TensorSource) -> ExpertsReader:
    form = found.form
    if isinstance(found.tensors, FusedExperts):
        tensors = FusedExperts(tensors, form.num_experts, form.is_transposed)
    stored = StoredExperts(tensors, found.dialect, found.prefix, found.projections, form)
    return ExpertsReader(partial(stored.read_expert, scheme), stored.input_scales(scheme))


def stored_source(found: StoredExperts, scheme: Scheme) -> ExpertsSource:
    return ExpertsSource(found.form, scheme, partial(_open_stored, found, scheme))


class FreshExperts(NamedTuple):
    """`apart` has the prefix and the projections of experts that are stored one by one.

    Otherwise `fused` has the stored name of each of the module's parameters.
    """

    form: ExpertsForm
    scheme: Scheme
    apart: tuple[str, tuple[str, ...]] | None
    fused: Mapping[str, str]
    dtype: torch.dtype
    device: torch.device

    def _whole(self, tensors: TensorSource, own: str) -> torch.Tensor:
        return layers.read_checked(tensors, self.fused[own], FLOATS, self.form.parameter_shapes[own])

    def _matrices(self, tensors: TensorSource, expert: int) -> dict[str, torch.Tensor]:
        form = self.form
        if self.apart is None:
            return {
                self.fused[own]: form.matrix(own, self._whole(tensors, own), expert)
                for own in form.weight_names
            }
        prefix, projections = self.apart
        *gate_up, down = (f"{prefix}.{expert}.{each}.weight" for each in projections)
        shape = (form.intermediate_size, form.hidden_size)
        return {
            gate_up[0]: torch.cat([layers.read_checked(tensors, name, FLOATS, shape) for name in gate_up]),
            down: layers.read_checked(tensors, down, FLOATS, shape[::-1]),
        }

    def _expert(self, tensors: TensorSource, expert: int) -> StoredExpert:
        quantized = []
        for name, values in self._matrices(tensors, expert).items():
            values = values.to(self.device, self.dtype)
            check_weight(name, values)
            quantized.append(quantize_weight(values, self.scheme.weights, "search", None))
        names = self.form.weight_names if self.form.has_bias else ()
        biases = [self.form.bias(own, self._whole(tensors, own + BIAS_SUFFIX))[expert] for own in names]
        return StoredExpert(quantized[:1], quantized[1], biases or None)

    def source(self) -> ExpertsSource:
        return ExpertsSource(
            self.form, self.scheme, lambda tensors: ExpertsReader(partial(self._expert, tensors))
        )
