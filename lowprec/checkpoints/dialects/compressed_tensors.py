"""compressed-tensors, as llm-compressor writes it and as we do."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, model_validator

from lowprec.checkpoints.dialects.base import (
    Dialect,
    Extent,
    Layer,
    Names,
    Patterns,
    Scheme,
    absent,
    stored_scale_dtype,
)
from lowprec.checkpoints.dialects.patterns import REGEX_PREFIX, PatternList
from lowprec.formats import FP8_BLOCK, NVFP4_BLOCK, Format
from lowprec.formats.mx import MX_BLOCK

_Packing = Literal[
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
]
_WEIGHTS = {
    "tensor": Format.FP8_TENSOR,
    "channel": Format.FP8_TOKEN,
    "group": Format.FP8_GROUP,
    "block": Format.FP8_BLOCK,
}
# The type of numbers in a checkpoint that other readers would misread. They refuse a type that they lack.
OURS_ALONE = "float; import lowprec.integrations.transformers"
# The status of a checkpoint whose experts transformers would misread. It refuses this; vLLM does not look.
NOT_FOR_TRANSFORMERS = "import lowprec.integrations.transformers"
PRODUCER = {"name": "lowprec"}
_INPUTS = {"tensor": Format.FP8_TENSOR, "token": Format.FP8_TOKEN, "group": Format.FP8_GROUP}
_PRESETS = {
    "FP8": Scheme(Format.FP8_TENSOR, Format.FP8_TENSOR, static=True),
    "FP8_DYNAMIC": Scheme(Format.FP8_TOKEN, Format.FP8_TOKEN),
    "FP8_BLOCK": Scheme(Format.FP8_BLOCK, Format.FP8_GROUP, block=(FP8_BLOCK, FP8_BLOCK)),
    "NVFP4": Scheme(Format.NVFP4, Format.NVFP4, static=True),
    "NVFP4A16": Scheme(Format.NVFP4),
    "MXFP4": Scheme(Format.MXFP4, Format.MXFP4),
    "MXFP4A16": Scheme(Format.MXFP4),
    "MXFP8": Scheme(Format.MXFP8, Format.MXFP8),
    "MXFP8A16": Scheme(Format.MXFP8),
}
_PACKINGS = {
    Format.NVFP4: "nvfp4-pack-quantized",
    Format.MXFP4: "mxfp4-pack-quantized",
    Format.MXFP8: "mxfp8-quantized",
}
_E8M0_NAMES = ("uint8", "float8_e8m0fnu")


class _Numbers(BaseModel):
    type: Annotated[Literal["float"], BeforeValidator(lambda kind: "float" if kind == OURS_ALONE else kind)]
    num_bits: Literal[4, 8]
    strategy: str
    symmetric: Literal[True] = True
    dynamic: Literal[True, False, "local"] = False
    group_size: Extent | None = None
    scale_dtype: str | None = None
    block_structure: Annotated[
        tuple[Extent, Extent] | None,
        BeforeValidator(lambda value: value.split("x") if isinstance(value, str) else value),
    ] = None
    actorder: Literal["weight", "static", False] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_implied_strategy(cls, fields: Any) -> Any:
        """With no strategy the group size tells it, and a size of -1 is a whole channel."""
        if not isinstance(fields, dict):
            return fields
        size = fields.get("group_size")
        implied = "channel" if size == -1 else "group" if size else "tensor"
        return fields | {
            "strategy": fields.get("strategy") or implied,
            "group_size": None if size == -1 else size,
        }

    def format(self, strategies: Mapping[str, Format]) -> Format:
        if self.num_bits == 4 and (self.strategy, self.group_size) == ("tensor_group", NVFP4_BLOCK):
            return Format.NVFP4
        # Only the type of its scales tells MXFP8 from FP8 in groups of 32.
        has_e8m0 = str(self.scale_dtype).removeprefix("torch.") in _E8M0_NAMES
        if has_e8m0 and (self.strategy, self.group_size) == ("group", MX_BLOCK):
            return Format.MXFP4 if self.num_bits == 4 else Format.MXFP8
        if self.num_bits == 4 or self.strategy not in strategies:
            raise ValueError(
                f"it has {self.num_bits} bits with strategy {self.strategy!r} and group_size "
                f"{self.group_size} (scale_dtype {self.scale_dtype})"
            )
        return strategies[self.strategy]


class _Group(BaseModel):
    targets: list[str]  # checked together with the other groups'
    weights: _Numbers
    input_activations: _Numbers | None = None
    output_activations: Annotated[Any, absent("quantized outputs")] = None
    format: _Packing | None = None

    @model_validator(mode="after")
    def _has_a_scheme(self) -> "_Group":
        self.scheme()
        return self

    def scheme(self) -> Scheme:
        weights, inputs = self.weights.format(_WEIGHTS), self.input_activations
        block = {
            Format.FP8_BLOCK: self.weights.block_structure,
            Format.FP8_GROUP: (1, self.weights.group_size or 0),
        }.get(weights)
        if weights in (Format.FP8_BLOCK, Format.FP8_GROUP) and not (block and block[1]):
            raise ValueError("its weights lack their block_structure or group_size")
        if inputs is None:
            return Scheme(weights, block=block)
        activations, static = inputs.format(_INPUTS), inputs.dynamic is not True
        if static and not activations.spec.has_tensor_scale:
            raise ValueError(f"its input_activations are static with strategy {inputs.strategy!r}")
        if activations is Format.FP8_GROUP and inputs.group_size != (block[1] if block else FP8_BLOCK):
            raise ValueError(f"its input_activations have group_size {inputs.group_size}, unlike its weights")
        return Scheme(weights, activations, static, block)


class _Cache(BaseModel):
    type: Literal["float"]
    num_bits: Literal[4, 8]
    strategy: Literal["tensor", "attn_head", "tensor_group"] = "tensor"
    symmetric: Literal[True] = True
    dynamic: Literal[True, False, "local"] = False


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


def _is_for_attention(group: Any) -> bool:
    """Such a group has no weights. Its scales are judged by their names."""
    if not isinstance(group, dict) or group.get("weights") or not isinstance(group.get("targets"), list):
        return False
    return all(re.search(r"(Attention|attn)\$?$", str(target)) for target in group["targets"])


def _linear_groups(groups: Any) -> Any:
    """With the name of a preset, a group may be just its targets."""
    if not isinstance(groups, dict):
        return {} if groups is None else groups
    return {
        name: describe_group(_PRESETS[name], group) if name in _PRESETS and isinstance(group, list) else group
        for name, group in groups.items()
        if not _is_for_attention(group)
    }


def _best_entry(entries: PatternList, layer: Layer) -> str | None:
    """A layer's own name goes before a regular expression, and that before its class. There are no globs."""
    names = [name for name in layer.names if name in entries]
    expressions = [each for each in entries.fitting(layer.names) if each.startswith(REGEX_PREFIX)]
    classes = [name for name in layer.classes if name in entries]
    return min(names or expressions or classes, default=None)


class CompressedTensors(Dialect):
    title = "compressed-tensors"
    names = Names(packed_codes="weight_packed")

    config_groups: Annotated[dict[str, _Group], BeforeValidator(_linear_groups)]
    ignore: Patterns = []
    kv_cache_scheme: _Cache | None = None
    transform_config: Annotated[Any, absent("rotations")] = None
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: Annotated[Any, absent("sparse experts")] = None
    format: _Packing | Literal["dense"] | None = None

    _groups: dict[str, _Group]
    _targets: PatternList

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._groups = {target: group for group in self.config_groups.values() for target in group.targets}
        self._targets = PatternList(self._groups)

    def exemptions(self) -> list[str]:
        return self.ignore

    def scheme_of(self, layer: Layer) -> Scheme | None:
        # The format has no Conv1D, so one that is stored quantized was taken for a Linear.
        layer = layer._replace(classes=(*layer.classes, "Linear"))
        if _best_entry(self._exempt, layer) or not (target := _best_entry(self._targets, layer)):
            return None
        return self._groups[target].scheme()

    def cache_bits(self) -> int | None:
        cache = self.kv_cache_scheme
        return cache.num_bits if cache and cache.dynamic is not True else None


def _numbers(
    format: Format, strategies: Mapping[str, Format], dynamic: bool | str, block: tuple[int, int] | None
) -> dict[str, Any]:
    spec = format.spec
    extents: dict[str, Any]
    if spec.needs_whole_blocks:
        strategy = "tensor_group" if spec.has_global_scale else "group"
        extents = {"group_size": spec.block_columns, "scale_dtype": str(stored_scale_dtype(format))}
    else:
        strategy = {each: name for name, each in strategies.items()}[format]
        by_strategy: dict[str, dict[str, Any]] = {
            "group": {"group_size": block[1] if block else FP8_BLOCK},
            "block": {"block_structure": block},
        }
        extents = by_strategy.get(strategy, {})
    return {
        "type": "float",
        "num_bits": spec.element.bits,
        "strategy": strategy,
        "symmetric": True,
        "dynamic": dynamic,
    } | extents


def _packing(scheme: Scheme) -> str:
    if scheme.weights.spec.family != "fp8":
        return _PACKINGS[scheme.weights]
    has_fp8_inputs = scheme.activations is not None and scheme.activations.spec.family == "fp8"
    return "float-quantized" if has_fp8_inputs else "naive-quantized"


def describe_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    weights, activations, static, block = scheme
    inputs = None
    if activations:
        # "local" is a static global scale over dynamic block scales.
        dynamic = "local" if static and activations.spec.has_global_scale else not static
        inputs = _numbers(activations, _INPUTS, dynamic, block)
    return {
        "targets": targets,
        "format": _packing(scheme),
        # Without a scale_dtype, readers round FP8's scales to the model's type.
        "weights": _numbers(weights, _WEIGHTS, False, block)
        | {"scale_dtype": str(stored_scale_dtype(weights))},
        "input_activations": inputs,
        "output_activations": None,
    }


def describe(
    targets: Mapping[Scheme, list[str]], ignore: list[str], cache_strategy: str | None
) -> dict[str, Any]:
    """The `quantization_config` for these layers."""
    groups = [describe_group(scheme, names) for scheme, names in targets.items()]
    formats = {group["format"] for group in groups}
    cache = {"type": "float", "num_bits": 8, "strategy": cache_strategy, "symmetric": True, "dynamic": False}
    return {
        "quant_method": CompressedTensors.title,
        "producer": PRODUCER,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
        "kv_cache_scheme": cache if cache_strategy else None,
    }
