"""What a checkpoint's layers are to become, decided from its headers as `lowprec.load` decides it."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowprec.checkpoints import attention_scales, layers, renaming
from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.dialects.base import Dialect, Scheme, Unquantized
from lowprec.checkpoints.experts import find_experts
from lowprec.checkpoints.files import LoadedTensors, Tensors, TensorSource, read_config
from lowprec.checkpoints.layers import StoredLayer
from lowprec.checkpoints.pretrained import checks
from lowprec.checkpoints.pretrained.config import LowprecConfig
from lowprec.checkpoints.pretrained.loader import Loader, Request
from lowprec.checkpoints.skeleton import skeleton
from lowprec.errors import ArgumentError, LowprecWarning, UnsupportedError
from lowprec.formats import FP8_BLOCK, Format
from lowprec.formats.recipes import Recipe
from lowprec.integrations.vllm.experts_sources import FLOATS, ExpertsSource, FreshExperts, stored_source
from lowprec.nn.kv_scales import attention_layers
from lowprec.nn.selection import DEFAULT_SKIP, conv1d_class, is_linear, matrix
from lowprec.ptq.weights import quantize_group, weight_groups

SKIP_OPTION = "lowprec_skip"


class Unit(NamedTuple):
    """Stored tensors that are read together. `read` gives what each of the modules gets, by its name."""

    modules: list[str]
    tensors: list[str]
    read: Callable[[TensorSource], Iterable[tuple[str, Any]]]


def checked_dialect(folder: Path, config: dict[str, Any], recipe: str | None) -> Dialect:
    dialect = dialect_of(folder, config)
    if recipe is None and isinstance(dialect, Unquantized):
        raise ArgumentError(
            f"{folder} is not quantized. To quantize it as it loads, name a recipe, as in "
            "--quantization lowprec_nvfp4_w4a16."
        )
    if recipe is not None and not isinstance(dialect, Unquantized):
        raise ArgumentError(f"{folder} is already quantized; serve it with --quantization lowprec.")
    return dialect


def _scheme_of(recipe: Recipe) -> Scheme:
    block = (FP8_BLOCK, FP8_BLOCK) if recipe.weights is Format.FP8_BLOCK else None
    return Scheme(recipe.weights, recipe.activations, block=block)


def read_unit(unit: Unit, arrived: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, Any]]:
    tensors = LoadedTensors(arrived)
    yield from unit.read(tensors)
    if tensors.unread:
        raise tensors.error(min(tensors.unread), "may belong to a feature that lowprec lacks")


class Checkpoint:
    """Modules go by their names in the files. `schemes` has the linear layers that are quantized."""

    def __init__(
        self,
        folder: Path,
        overrides: Any,
        recipe: str | None,
        skip: Any,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        config = read_config(folder)
        # vLLM's other overrides do not change what is stored.
        if isinstance(overrides, dict) and "quantization_config" in overrides:
            config["quantization_config"] = overrides["quantization_config"]
        self.dialect = checked_dialect(folder, config, recipe)
        if recipe is None and skip is not None:
            raise ArgumentError(f"{SKIP_OPTION} is for a recipe, and {folder} is already quantized.")
        self.dtype = dtype
        self.device = device
        self.tensors = Tensors(folder)
        self.units: list[Unit] = []
        self.schemes: dict[str, Scheme] = {}
        self.attention: list[str] = []  # the modules that have KV scales
        self.has_head_scales = False
        self.model_names: dict[str, str] = {}  # what transformers calls each of these modules
        self.experts: dict[str, ExpertsSource] = {}
        self.owned: dict[str, list[str]] = defaultdict(list)  # each module's tensors
        self.sharers: set[str] = set()  # the layers that are tied to a quantized embedding
        self._unscaled: list[str] = []
        for name in sorted(self.tensors.unread):
            self.owned[renaming.experts_module(name)].append(name)

        with torch.device("cpu"):
            self._model = skeleton(folder, config, dtype, len(self.tensors.entries))
            self._names = renaming.stored_names(self._model, self.tensors.unread)
            quantizing = recipe and LowprecConfig(recipe, DEFAULT_SKIP if skip is None else skip)
            loader = Loader(self._model, dtype, Request(self.tensors, self.dialect, quantizing or None))
            self._forms = {name: origin.form for name, origin in loader.experts.origins.items()}
            self._check_none_is_missing(loader)
            for name, module in self._model.named_modules():
                if is_linear(module):
                    self._stored(name)
            if loader.stored:
                self._add_stored(loader.stored.schemes)
                self.sharers = set(map(self._stored, loader.formats.keys() - loader.stored.schemes.keys()))
            if loader.fresh:
                self._add_fresh_layers(loader.fresh.selection)

    def is_of_a_quantized_module(self, tensor: str) -> bool:
        module = renaming.experts_module(tensor)
        return module in self.experts or (module in self.schemes and tensor != f"{module}.bias")

    def _add_stored(self, schemes: Mapping[str, Scheme]) -> None:
        self._add_kv_scales()
        taken = {name for unit in self.units for name in unit.tensors}
        for name, scheme in schemes.items():
            self._add_stored_layer(name, scheme, taken)
        for name in self._forms:
            self._add_stored_experts(name)
        if self._unscaled:
            warnings.warn(
                f"{self.tensors.listing} lacks {len(self._unscaled)} static input scales, such as that of "
                f"{self._unscaled[0]}; those are scaled dynamically.",
                LowprecWarning,
                stacklevel=2,
            )

    def _stored(self, name: str) -> str:
        stored = self._names.get(name, name)
        self.model_names[stored] = name
        return stored

    def _check_none_is_missing(self, loader: Loader) -> None:
        """Under any quantization, vLLM would leave such a tensor as it found the memory."""
        present = set(renaming.model_names(self._model, self.tensors.entries).values())
        quantized = loader.formats | loader.experts.formats
        plain = [name for name in loader.expected if name.rpartition(".")[0] not in quantized]
        for name in checks.absent(self._model, set(plain) - present):
            raise self.tensors.error(name, "is missing")

    def _add_kv_scales(self) -> None:
        config = self._model.config.get_text_config()
        self.heads = getattr(config, "num_attention_heads", 1)
        self.kv_heads = getattr(config, "num_key_value_heads", None) or self.heads
        for name in attention_layers(self._model):
            prefix = self._stored(name)
            names = attention_scales.cache_scales(self.tensors, prefix)
            names += attention_scales.query_scales(self.tensors, prefix)
            if names:
                self.attention.append(prefix)
                self.units.append(Unit([prefix], names, partial(self._read_kv_scales, prefix, names)))
                self.has_head_scales |= any(self.tensors.entries[each].values > 1 for each in names)

    def _read_kv_scales(self, prefix: str, names: list[str], tensors: TensorSource) -> list[tuple[str, Any]]:
        cache = attention_scales.read_kv_scales(tensors, prefix, self.kv_heads) or []
        scales = dict(zip(("k_scale", "v_scale"), cache, strict=False))
        layers.check_zero_point(tensors, prefix, "q")
        for name in attention_scales.query_scales(tensors, prefix):
            if not name.endswith("zero_point"):
                own = "prob_scale" if name.startswith(f"{prefix}.prob") else "q_scale"
                scales[own] = layers.read_scale(tensors, name, (1,), (self.heads,))
        tensors.pass_over(names)
        return [(prefix, scales)]

    def _add_stored_layer(self, name: str, scheme: Scheme, taken: Collection[str]) -> None:
        prefix = self._stored(name)
        n, k = matrix(self._model.get_submodule(name)).shape
        layers.pass_over_layer(self.tensors, prefix, self.dialect.names, scheme, (n, k))
        self.schemes[prefix] = scheme
        if scheme.static and self.input_scale(prefix) is None:
            self._unscaled.append(prefix)
            self.schemes[prefix] = scheme._replace(static=False)
        own = [each for each in self.owned[prefix] if each not in taken and each != f"{prefix}.bias"]
        self.units.append(Unit([prefix], own, partial(self._read_layer, prefix, (n, k))))

    def input_scale(self, prefix: str) -> float | None:
        scale = layers.read_input_scale(self.tensors, prefix, self.dialect.names, self.schemes[prefix])
        return None if scale is None else float(scale)

    def _add_experts(self, prefix: str, source: ExpertsSource) -> None:
        self.experts[prefix] = source
        self.units.append(
            Unit([prefix], self.owned[prefix], lambda tensors: [(prefix, source.open(tensors))])
        )

    def _add_stored_experts(self, name: str) -> None:
        prefix = self._stored(name)
        module = self._model.get_submodule(name)
        found = find_experts(self.tensors, self.dialect, prefix, self._forms[name])
        scheme = found.scheme([name], [type(module).__name__])
        for expert in range(found.form.num_experts):
            found.pass_over(scheme, expert)
        if scheme.static and found.input_scales(scheme) is None:
            self._unscaled.append(prefix)
            scheme = scheme._replace(static=False)
        self._add_experts(prefix, stored_source(found, scheme))

    def _add_fresh_experts(self, name: str, recipe: Recipe) -> None:
        prefix = self._stored(name)
        form = self._forms[name]
        projections = renaming.expert_spellings(self._model, [name]).get(name, ("",))[not form.is_gated :]
        is_apart = bool(projections) and f"{prefix}.0.{projections[-1]}.weight" in self.tensors
        fused = {own: self._names.get(f"{name}.{own}", f"{prefix}.{own}") for own in form.parameter_shapes}
        if not is_apart:
            self._check_is_stored_as_held(name, fused.values())
            self.owned[prefix] = list(fused.values())
        apart = (prefix, projections) if is_apart else None
        fresh = FreshExperts(form, _scheme_of(recipe), apart, fused, self.dtype, self.device)
        self._add_experts(prefix, fresh.source())

    def _check_is_stored_as_held(self, module: str, stored: Collection[str]) -> None:
        if any(name not in self.tensors or name in self._rearranged for name in stored):
            raise UnsupportedError(
                f"transformers ties or rearranges the weights of {module}, so they cannot be quantized as "
                f"vLLM loads them. Run lowprec quantize first, or name it in {SKIP_OPTION}."
            )

    def _read_layer(self, prefix: str, shape: tuple[int, int], tensors: TensorSource) -> list[Any]:
        return [(prefix, layers.read_layer(tensors, prefix, self.dialect.names, self.schemes[prefix], shape))]

    def _add_fresh_layers(self, selection: Any) -> None:
        self._rearranged = renaming.rearranged(self._model, self.tensors.entries)
        for names in selection.tied:
            weights = [f"{self._stored(name)}.weight" for name in names]
            self._check_is_stored_as_held(names[0], [""] if names[1:] else weights)
        for name, selected in selection.experts.items():
            self._add_fresh_experts(name, selected.recipe)
        for group in weight_groups(selection):
            recipe = selection.recipes[group[0]]
            prefixes = [self._stored(name) for name in group]
            self.schemes |= dict.fromkeys(prefixes, _scheme_of(recipe))
            weights = [f"{prefix}.weight" for prefix in prefixes]
            self.units.append(Unit(prefixes, weights, partial(self._quantize, prefixes, recipe)))

    def _quantize(self, prefixes: list[str], recipe: Recipe, tensors: TensorSource) -> Iterator[Any]:
        """Each rank quantizes the whole weights, so that no scale depends on how they are cut."""
        weights = {}
        for prefix in prefixes:
            layer = self._model.get_submodule(self.model_names[prefix])
            values = layers.read_checked(tensors, f"{prefix}.weight", FLOATS, tuple(layer.weight.shape))
            weights[prefix] = (values.t() if conv1d_class(layer) else values).to(self.device, self.dtype)
        for prefix, weight in quantize_group(weights, recipe.weights):
            yield prefix, StoredLayer(weight, recipe.activations, None)
