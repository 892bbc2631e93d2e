"""What stands in a transformers config's `quantization_config`: a recipe, or what a checkpoint says."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from lowprec.errors import ArgumentError
from lowprec.formats.recipes import parse_recipe
from lowprec.nn.selection import DEFAULT_SKIP
from lowprec.ptq.convert import check_method

METHOD = "lowprec"


@register_quantization_config(METHOD)
class LowprecConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Quantize a model while it loads. The arguments are those of `lowprec.quantize_model`."""

    def __init__(
        self, recipe: str | Mapping[str, str], skip: Iterable[str] = DEFAULT_SKIP, method: str = "search"
    ) -> None:
        for name in recipe.values() if isinstance(recipe, Mapping) else [recipe]:
            parse_recipe(name)
        check_method(method, is_calibrated=False)
        if not isinstance(skip, Iterable):
            raise ArgumentError(f"skip must hold layer names or patterns, not {skip!r:.60}.")
        self.quant_method = METHOD
        self.recipe = dict(recipe) if isinstance(recipe, Mapping) else recipe
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.method = method

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> "LowprecConfig":
        fields = {name: config_dict[name] for name in ("skip", "method") if name in config_dict}
        return cls(config_dict.get("recipe", ""), **fields)


class StoredConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """A checkpoint's own description, in any dialect."""

    def __init__(self, section: dict[str, Any]) -> None:
        self.quant_method = METHOD
        self.section = section

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.section)
