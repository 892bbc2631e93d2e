"""What a checkpoint holds and what is wrong with it, with no model built."""

import math
import os
from collections import defaultdict
from dataclasses import dataclass, field

from lowprec.checkpoints import layers, renaming
from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.dialects.base import EXPERTS_CLASS, Dialect, Layer, Scheme
from lowprec.checkpoints.experts import find_experts
from lowprec.checkpoints.files import CONFIG, Tensors, read_config, unchanged
from lowprec.checkpoints.fused_experts import BLOCKS
from lowprec.checkpoints.hub import folder_of
from lowprec.errors import ArgumentError
from lowprec.nn.experts_form import BIAS_SUFFIX, DOWN, GATE_UP, UP, ExpertsForm
from lowprec.ptq import shared_scales
from lowprec.threads import one_thread

_PLAIN = "not quantized"
_CACHE = "KV scales"
_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "q_scale", "output_scale", "prob_output_scale")


@dataclass
class Part:
    format: str
    layers: list[str] = field(default_factory=list)
    values: int = 0
    nbytes: int = 0


@dataclass
class Inspection:
    dialect: str
    parts: list[Part]
    faults: list[str]  # `load` refuses these
    notes: list[str]


def _scheme(dialect: Dialect, tensors: Tensors, prefix: str) -> Scheme | None:
    if not dialect.is_stored_quantized(tensors, prefix):
        return None
    # A config may name a whole module of experts.
    experts = renaming.experts_module(f"{prefix}.weight")
    layer = Layer((prefix,)) if experts == prefix else Layer((prefix, experts), ("Linear", EXPERTS_CLASS))
    if scheme := dialect.scheme_of(layer):
        return scheme
    name = layers.first_of(tensors, prefix, (dialect.names.packed_codes, "weight", *dialect.names.scale))
    raise tensors.error(name, f"is quantized, but {CONFIG} does not say how")


def _stored_layer(dialect: Dialect, tensors: Tensors, prefix: str, scheme: Scheme) -> layers.StoredLayer:
    codes = f"{prefix}.{dialect.names.codes(scheme.weights)}"
    if (stored := tensors.read(codes)).ndim != 2:
        raise tensors.error(codes, f"has shape {tuple(stored.shape)}, and is no matrix")
    shape = (len(stored), stored.shape[1] * scheme.weights.spec.values_per_byte)
    return layers.read_layer(tensors, prefix, dialect.names, scheme, shape)


def _fused_codes(tensors: Tensors, prefix: str, projection: str) -> str | None:
    names = (f"{prefix}.{projection}{suffix}" for suffix in ("", BLOCKS))
    return next((name for name in names if tensors.is_quantized(name)), None)


def _check_fused_experts(dialect: Dialect, tensors: Tensors, prefix: str, down: str) -> tuple[Scheme, int]:
    """Their scheme, and how many values they have. With no model at hand, the shapes must give their form."""
    shape = tensors.entries[down].shape
    if len(shape) != (4 if down.endswith(BLOCKS) else 3) or 0 in shape:
        raise tensors.error(down, f"has shape {shape}, and is no stack of matrices")
    count, rows, columns = shape[0], shape[1], math.prod(shape[2:])
    act_fn = "relu2" if _fused_codes(tensors, prefix, UP) else "silu"
    form = ExpertsForm(count, 0, 0, act_fn, has_bias=f"{prefix}.{DOWN}{BIAS_SUFFIX}" in tensors)
    scheme = find_experts(tensors, dialect, prefix, form).scheme()
    per_byte = scheme.weights.spec.values_per_byte
    form = form._replace(hidden_size=rows, intermediate_size=columns * per_byte)
    gate_up = tensors.entries.get(f"{prefix}.{GATE_UP}")
    if gate_up and gate_up.shape[1:] == (columns // per_byte, 2 * rows * per_byte):
        form = form._replace(hidden_size=columns, intermediate_size=rows * per_byte, is_transposed=True)
    stored = find_experts(tensors, dialect, prefix, form)
    for expert in range(count):
        stored.read_expert(scheme, expert)
    return scheme, count * sum(map(math.prod, form.matrix_shapes))


def inspect(source: str | os.PathLike[str]) -> Inspection:
    folder = folder_of(source)
    with unchanged(folder), one_thread():
        return _inspect(dialect_of(folder, read_config(folder)), Tensors(folder))


def _inspect(dialect: Dialect, tensors: Tensors) -> Inspection:
    modules = defaultdict(list)
    faults = []
    dynamic = []
    parts: dict[str, Part] = {}
    global_scales: dict[str, float] = {}
    for name in sorted(tensors.entries):
        prefix, _, own = name.rpartition(".")
        modules[name if own in _CACHE_SCALES else prefix].append(name)
    for prefix, names in modules.items():
        kind = _PLAIN
        values = sum(tensors.entries[name].values for name in names)
        try:
            if prefix.endswith(_CACHE_SCALES):
                kind = _CACHE
                layers.read_scale(tensors, prefix, (values,))
            elif down := _fused_codes(tensors, prefix, DOWN):
                fused, values = _check_fused_experts(dialect, tensors, prefix, down)
                kind = str(fused)
            elif scheme := _scheme(dialect, tensors, prefix):
                kind = str(scheme)
                weight, _, input_scale = _stored_layer(dialect, tensors, prefix, scheme)
                values = weight.shape.numel()
                if scheme.static and input_scale is None:
                    dynamic.append(prefix)
                if weight.global_scale is not None:
                    global_scales[prefix] = float(weight.global_scale)
        except ArgumentError as error:
            faults.append(str(error))
        part = parts.setdefault(kind, Part(kind))
        part.layers.append(prefix)
        part.values += values
        part.nbytes += sum(tensors.entries[name].nbytes for name in names)
    notes = [f"{name} has no input scale, so it is scaled dynamically." for name in dynamic]
    notes += [
        f"{', '.join(family)} have different global scales, which vLLM merges wrongly."
        for family in shared_scales.mismatched(global_scales)
    ]
    return Inspection(dialect.title, list(parts.values()), faults, notes)
