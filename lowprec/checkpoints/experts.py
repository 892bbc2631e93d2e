"""Stored experts, described apart from any host.

Each projection of each expert is a layer of `layers.py`, whether it is stored apart or in a fused tensor.
`find_experts` tells how a module's are spelled, and `StoredExperts` gives their scheme and reads them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from lowprec.checkpoints import layers
from lowprec.checkpoints.dialects.base import EXPERTS_CLASS, Dialect, Layer, Scheme
from lowprec.checkpoints.files import CONFIG, TensorSource
from lowprec.checkpoints.fused_experts import FusedExperts
from lowprec.formats import FLOAT_DTYPES, FN, FP8_DTYPES, rescaled
from lowprec.nn.experts import Experts, experts_for
from lowprec.nn.experts_form import DOWN, GATE_UP, ExpertsForm
from lowprec.nn.parallel_experts import Share
from lowprec.nn.stacking import gate_and_up
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor
from lowprec.threads import one_thread

# The names of an expert's gate, up and down. Experts with no gate have the last two.
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))
_WHOLE = Share()


class StoredExpert(NamedTuple):
    """The matrices are [out, in], and may be mapped from their file."""

    gate_up: list[QuantizedTensor]  # the gate and the up, or one matrix that has the gate's rows first
    down: QuantizedTensor
    biases: list[torch.Tensor] | None  # gate_up's, with the gate's first, and down's


class StoredExperts:
    """`tensors` has each as `{prefix}.{expert}.{projection}.*`. The last projection is down."""

    def __init__(
        self,
        tensors: TensorSource,
        dialect: Dialect,
        prefix: str,
        projections: Sequence[str],
        form: ExpertsForm,
    ) -> None:
        self.tensors = tensors
        self.dialect = dialect
        self.prefix = prefix
        self.projections = projections
        self.form = form
        (n, k), down = form.matrix_shapes
        parts = len(projections) - 1
        self.shapes = [*[(n // parts, k)] * parts, down]

    def layer_names(self, expert: int) -> list[str]:
        return [f"{self.prefix}.{expert}.{projection}" for projection in self.projections]

    def is_quantized(self) -> bool:
        """Whatever the config says."""
        names = self.layer_names(0) + self.layer_names(self.form.num_experts - 1)
        return any(self.dialect.is_stored_quantized(self.tensors, name) for name in names)

    def scheme(self, other_names: Sequence[str] = (), classes: Sequence[str] = ()) -> Scheme:
        """That of the first expert, as in vLLM. A host may have `other_names` for the module."""
        modules = (self.prefix, *other_names)
        classes = (*classes, EXPERTS_CLASS, "Linear")
        schemes = {
            self.dialect.scheme_of(
                Layer((*(f"{module}.0.{projection}" for module in modules), *modules), classes)
            )
            for projection in self.projections
        }
        first = layers.first_of(
            self.tensors, self.layer_names(0)[0], (self.dialect.names.packed_codes, "weight")
        )
        if len(schemes) > 1:
            raise self.tensors.error(
                first, f"is in experts whose projections {CONFIG} gives different schemes"
            )
        if (scheme := schemes.pop()) is None:
            raise self.tensors.error(first, f"is quantized, but {CONFIG} does not say how")
        return scheme

    def read_expert(self, scheme: Scheme, expert: int) -> StoredExpert:
        names = self.layer_names(expert)
        *gate_up, down = (
            layers.read_layer(self.tensors, name, self.dialect.names, scheme, shape).weight
            for name, shape in zip(names, self.shapes, strict=True)
        )
        is_interleaved = self.form.is_interleaved and len(gate_up) == 1
        if is_interleaved:
            gate_up = gate_and_up(gate_up[0], is_interleaved)
        if not self.form.has_bias:
            return StoredExpert(gate_up, down, None)
        *first, last = (
            layers.read_checked(self.tensors, f"{name}.bias", FLOAT_DTYPES, shape[:1])
            for name, shape in zip(names, self.shapes, strict=True)
        )
        first = [first[0][::2], first[0][1::2]] if is_interleaved else first
        return StoredExpert(gate_up, down, [torch.cat(first), last])

    def pass_over(self, scheme: Scheme, expert: int) -> None:
        """For another rank's expert. A missing tensor still raises, so that no rank waits for another."""
        for name, shape in zip(self.layer_names(expert), self.shapes, strict=True):
            layers.pass_over_layer(self.tensors, name, self.dialect.names, scheme, shape)
            self.tensors.pass_over([f"{name}.bias"] * self.form.has_bias)

    def input_scales(self, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor] | None:
        """One for gate_up, which covers every expert's, and one for each down. None if any is missing."""
        found = [
            [layers.read_input_scale(self.tensors, name, self.dialect.names, scheme) for name in names]
            for names in map(self.layer_names, range(self.form.num_experts))
        ]
        flat = [scale for scales in found for scale in scales if scale is not None]
        if scheme.activations is None or len(flat) < len(found) * len(self.projections):
            return None
        scales = torch.stack(flat).view(len(found), -1)
        # A global scale divides, so the smallest covers the most.
        return scales[:, :-1].min() if scheme.activations.spec.has_global_scale else scales[
            :, :-1
        ].max(), scales[:, -1]

    @one_thread()
    def build(
        self, scheme: Scheme, dtype: torch.dtype, device: torch.device, share: Share = _WHOLE
    ) -> Experts:
        """Only this rank's share is read. `dtype` is the model's."""
        form = self.form
        own = share.experts(form.num_experts)
        experts = [self.read_expert(scheme, expert) for expert in own]
        for other in (*range(own.start), *range(own.stop, form.num_experts)):
            self.pass_over(scheme, other)
        stored = [share.gate_up([each.gate_up for each in experts], form.is_gated)]
        stored.append(share.down([each.down for each in experts]))
        weights = [replace(weight, dtype=dtype).to(device) for weight in stored]
        pairs = [each.biases for each in experts if each.biases]
        biases: list[torch.Tensor | None]
        biases = [torch.stack(each).to(device, dtype) for each in zip(*pairs, strict=True)] or [None, None]
        scales: list[torch.Tensor | None] = [None, None]
        if found := self.input_scales(scheme):
            scales = [scale.to(device) for scale in (found[0], found[1][own.start : own.stop])]
            if scheme.activations and not scheme.activations.spec.has_global_scale:
                follows_chip = scheme.weights.spec.follows_chip
                written_for = stored[0].data.dtype if stored[0].data.dtype in FP8_DTYPES else FN
                fp8_dtype = weights[0].data.dtype if follows_chip else target_of(device).fp8_dtype
                scales = [None if each is None else rescaled(each, written_for, fp8_dtype) for each in scales]
        return experts_for(form, weights, share.biases(biases, form.is_gated), scheme.activations, scales)


def find_experts(tensors: TensorSource, dialect: Dialect, prefix: str, form: ExpertsForm) -> StoredExperts:
    """It looks only at the tensors' names. `prefix` is the module's name in the checkpoint."""
    owns = {"weight", dialect.names.packed_codes, *dialect.names.scale}

    def has(projection: str) -> bool:
        ends = (0, form.num_experts - 1)
        return any(f"{prefix}.{expert}.{projection}.{own}" in tensors for expert in ends for own in owns)

    if form.is_gated and has(GATE_UP):
        return StoredExperts(tensors, dialect, prefix, (GATE_UP, DOWN), form)
    for spelling in SPELLINGS:
        if any(map(has, spelling)):
            return StoredExperts(tensors, dialect, prefix, spelling[not form.is_gated :], form)
    fused = FusedExperts(tensors, form.num_experts, form.is_transposed)
    return StoredExperts(fused, dialect, prefix, form.weight_names, form)
