"""What a dialect says: each layer's scheme, and what its tensors are called."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PrivateAttr

from lowprec.checkpoints.dialects.patterns import PatternList
from lowprec.checkpoints.files import TensorSource
from lowprec.formats import FP8_BLOCK, Format
from lowprec.formats.mx import E8M0
from lowprec.ops.limits import LONGEST

# Among the classes of a projection of an expert. It is vLLM's name.
EXPERTS_CLASS = "RoutedExperts"


class Scheme(NamedTuple):
    weights: Format
    activations: Format | None = None
    static: bool = False  # the checkpoint has a scale for the input
    block: tuple[int, int] | None = None  # the rows and columns of a scale, for FP8 blocks and groups

    def __str__(self) -> str:
        weights = str(self.weights)
        if self.block and self.block != (FP8_BLOCK, FP8_BLOCK):
            weights += f" {self.block[0]}x{self.block[1]}"
        kind = "static" if self.static else "dynamic"
        inputs = f"{kind} {self.activations}" if self.activations else "16-bit"
        return f"{weights} weights, {inputs} input"


def stored_scale_dtype(format: Format) -> torch.dtype:
    """Every dialect stores E8M0 as plain bytes."""
    return torch.uint8 if format.spec.scale_dtype == E8M0 else format.spec.scale_dtype


class Layer(NamedTuple):
    names: Sequence[str]  # in the checkpoint, and in the model if transformers renames it
    classes: Sequence[str] = ("Linear",)


class Names(NamedTuple):
    """A layer's tensors. Where there are several, the first that exists counts."""

    packed_codes: str = "weight"  # two to a byte; other codes are always called `weight`
    scale: tuple[str, ...] = ("weight_scale",)
    global_scale: str = "weight_global_scale"
    input_scale: tuple[str, ...] = ("input_scale",)
    input_global_scale: str = "input_global_scale"
    global_scales_multiply: bool = False  # they are amax / 2688, and ours are the inverse

    def codes(self, format: Format) -> str:
        return self.packed_codes if format.spec.values_per_byte > 1 else "weight"


class Dialect(BaseModel):
    """The fields are those of `quantization_config` that decide what the tensors mean."""

    title: ClassVar[str]
    names: ClassVar[Names] = Names()

    _exempt: PatternList = PrivateAttr()

    def model_post_init(self, context: Any) -> None:
        self._exempt = PatternList(self.exemptions())

    def exemptions(self) -> list[str]:
        """The names and patterns of the layers that are not quantized."""
        return []

    def exempts(self, layer: Layer) -> bool:
        return "Linear" not in layer.classes or any(self._exempt.covers(name) for name in layer.names)

    def scheme_of(self, layer: Layer) -> Scheme | None:
        raise NotImplementedError

    def cache_bits(self) -> int | None:
        """Of the KV cache, if the config asks for a quantized one with static scales."""
        return None

    def is_stored_quantized(self, tensors: TensorSource, prefix: str) -> bool:
        """Whether the layer has codes or a scale, whatever the config says."""
        has_scale = any(f"{prefix}.{own}" in tensors for own in self.names.scale)
        codes = (self.names.packed_codes, "weight")
        return has_scale or any(tensors.is_quantized(f"{prefix}.{own}") for own in codes)


class Unquantized(Dialect):
    title = "unquantized"

    def scheme_of(self, layer: Layer) -> Scheme | None:
        return None


def absent(feature: str) -> AfterValidator:
    """For a field that must be empty, because ignoring it would give wrong numbers."""

    def check(value: Any) -> Any:
        if value:
            raise ValueError(f"it asks for {feature}")
        return value

    return AfterValidator(check)


def _checked_patterns(entries: list[str]) -> list[str]:
    PatternList(entries)
    return entries


Extent = Annotated[int, Field(gt=0, le=LONGEST)]  # of a block or a group
Patterns = Annotated[
    list[str],
    BeforeValidator(lambda value: [] if value is None else value),
    AfterValidator(_checked_patterns),
]
