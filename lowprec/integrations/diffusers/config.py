"""The two configs that diffusers may hand the quantizer: a recipe, or a description of stored layers.

They are those of transformers too, so that one config serves a pipeline's text encoders.
"""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from diffusers.quantizers import PipelineQuantizationConfig

from lowprec.checkpoints.pretrained import config as shared
from lowprec.errors import ArgumentError
from lowprec.nn.selection import DEFAULT_SKIP

# These cost little memory, and their errors go straight into the result.
_LEFT_ALONE = ("vae", "vq", "vocoder", "safety_checker")
_EVERYTHING = "*"


class Method(str, enum.Enum):
    """diffusers asks a `quant_method` for its `value`."""

    LOWPREC = shared.METHOD


class StoredConfig(shared.StoredConfig):
    """The `quantization_config` of a quantized folder. It is empty for a single file."""

    def __init__(self, section: dict[str, Any]) -> None:
        super().__init__(section)
        self.quant_method = Method.LOWPREC


def _within(component: str, pattern: str) -> str | None:
    """A pipeline's pattern as one of its components sees it."""
    first, _, rest = pattern.partition(".")
    if first != component:
        return None
    return rest or _EVERYTHING


class LowprecConfig(shared.LowprecConfig, PipelineQuantizationConfig):  # type: ignore[misc]
    """Quantize a model or a pipeline while it loads. The arguments are those of `lowprec.quantize_model`.

    In a pipeline, each pattern begins with a component's name. Its VAE is quantized only if one names it.
    """

    def __init__(
        self, recipe: str | Mapping[str, str], skip: Iterable[str] = DEFAULT_SKIP, method: str = "search"
    ) -> None:
        super().__init__(recipe, skip, method)
        self.quant_method = Method.LOWPREC

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> Any:
        """A saved folder has the same `quant_method`, and describes what it stores."""
        return super().from_dict(config_dict) if "recipe" in config_dict else StoredConfig(config_dict)

    def _recipes(self) -> dict[str, str]:
        return self.recipe if isinstance(self.recipe, dict) else {_EVERYTHING: self.recipe}

    def check_components(self, names: Iterable[str]) -> None:
        known = list(names)
        for pattern in (*self._recipes(), *self.skip):
            if pattern not in (_EVERYTHING, *DEFAULT_SKIP) and str(pattern).partition(".")[0] not in known:
                raise ArgumentError(
                    f"{pattern!r} must begin with the name of a pipeline's component: {', '.join(known)}."
                )

    def for_component(self, name: str) -> "LowprecConfig | None":
        """None leaves the component as it is."""
        recipes: dict[str, str] = {}
        for pattern, recipe in self._recipes().items():
            if pattern == _EVERYTHING and not any(word in name for word in _LEFT_ALONE):
                recipes.setdefault(pattern, recipe)
            elif own := _within(name, pattern):
                recipes.setdefault(own, recipe)
        skip = [own for each in self.skip if (own := each if each in DEFAULT_SKIP else _within(name, each))]
        return LowprecConfig(recipes, skip, self.method) if recipes and _EVERYTHING not in skip else None

    def _resolve_quant_config(self, is_diffusers: bool = True, module_name: str = "") -> Any:
        return self.for_component(module_name)
