"""What a dialect says: each layer's scheme, and what its tensors are called."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from lowprec.formats import FP8_BLOCK, Format
from lowprec.nn.selection import matches
from lowprec.ops.limits import LONGEST


class Scheme(NamedTuple):
    weights: Format
    activations: Format | None = None
    static: bool = False  # the checkpoint has a scale for the input
    block: tuple[int, int] | None = None  # the rows and columns of a scale, for FP8 blocks and groups

    def __str__(self) -> str:
        block = "" if self.block in (None, (FP8_BLOCK, FP8_BLOCK)) else " {}x{}".format(*self.block or ())
        kind = "static" if self.static else "dynamic"
        return (
            f"{self.weights}{block} weights, "
            + (f"{kind} {self.activations}" if self.activations else "16-bit")
            + " input"
        )


class Layer(NamedTuple):
    names: Sequence[str]  # in the checkpoint, and in the model if transformers renames it
    classes: Sequence[str] = ("Linear",)


class Names(NamedTuple):
    """A layer's tensors. Where there are several, the first that exists counts."""

    nvfp4_codes: str = "weight"
    scale: tuple[str, ...] = ("weight_scale",)
    global_scale: str = "weight_global_scale"
    input_scale: tuple[str, ...] = ("input_scale",)
    input_global_scale: str = "input_global_scale"
    global_scales_multiply: bool = False  # they are amax / 2688, and ours are the inverse


class Dialect(BaseModel):
    """The fields are those of `quantization_config` that decide what the tensors mean."""

    title: ClassVar[str]
    names: ClassVar[Names] = Names()
    # Whether a layer that the config does not exempt may be stored unquantized.
    omits_exemptions: ClassVar[bool] = False

    def scheme_of(self, layer: Layer) -> Scheme | None:
        raise NotImplementedError

    def has_fp8_cache(self) -> bool:
        return False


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


def _checked_pattern(pattern: str) -> str:
    try:
        re.compile(pattern.removeprefix("re:") if pattern.startswith("re:") else "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.80} is not a regular expression ({error})") from None
    return pattern


Extent = Annotated[int, Field(gt=0, le=LONGEST)]  # of a block or a group
Pattern = Annotated[str, AfterValidator(_checked_pattern)]
Patterns = Annotated[list[Pattern], BeforeValidator(lambda value: [] if value is None else value)]


def matches_exactly(pattern: str, name: str) -> bool:
    """A name, or a regular expression after `re:`."""
    return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else pattern == name


def matches_within(patterns: Sequence[str], layer: Layer) -> bool:
    """Whether a name, glob or `re:` pattern fits the layer, or a module that holds it."""
    return any(
        matches_exactly(pattern, name) or matches(name, [pattern])
        for pattern in patterns
        for name in layer.names
    )
