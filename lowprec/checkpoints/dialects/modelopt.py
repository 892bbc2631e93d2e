"""NVIDIA ModelOpt: its `quantization_config`, or the `quantization` of hf_quant_config.json."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationInfo, model_validator

from lowprec.checkpoints.dialects.base import Dialect, Layer, Names, Patterns, Scheme
from lowprec.formats import Format

_SCHEMES = {
    "NVFP4": Scheme(Format.NVFP4, Format.NVFP4, static=True),
    "W4A16_NVFP4": Scheme(Format.NVFP4),
    "FP8": Scheme(Format.FP8_TENSOR, Format.FP8_TENSOR, static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Format.FP8_TOKEN, Format.FP8_TOKEN),
}
_Algorithm = Literal["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"]


def _unless_fp8(size: Any, info: ValidationInfo) -> Any:
    """FP8 has no groups, so a size beside it says nothing."""
    return None if str(info.data.get("quant_algo")).startswith("FP8") else size


_GroupSize = Annotated[Literal[16] | None, BeforeValidator(_unless_fp8)]


class _OneLayer(BaseModel):
    quant_algo: _Algorithm
    group_size: _GroupSize = None


class _Cache(BaseModel):
    type: Literal["float"]
    num_bits: Literal[8]


class ModelOpt(Dialect):
    title = "modelopt"
    names = Names(
        global_scale="weight_scale_2", input_global_scale="input_scale", global_scales_multiply=True
    )

    quant_algo: Literal[_Algorithm, "MIXED_PRECISION", None]
    group_size: _GroupSize = None
    quantized_layers: dict[str, _OneLayer] = {}
    ignore: Patterns = Field([], validation_alias=AliasChoices("ignore", "exclude_modules"))
    kv_cache_scheme: _Cache | Literal["FP8"] | None = None
    kv_cache_quant_algo: Literal["FP8"] | None = None

    @model_validator(mode="after")
    def _lists_mixed_layers(self) -> "ModelOpt":
        if self.quant_algo == "MIXED_PRECISION" and not self.quantized_layers:
            raise ValueError("its quant_algo is MIXED_PRECISION, and it has no quantized_layers")
        return self

    def exemptions(self) -> list[str]:
        return self.ignore

    def scheme_of(self, layer: Layer) -> Scheme | None:
        if self.quant_algo is None or self.exempts(layer):
            return None
        if self.quant_algo != "MIXED_PRECISION":
            return _SCHEMES[self.quant_algo]
        listed = (self.quantized_layers[name] for name in layer.names if name in self.quantized_layers)
        return next((_SCHEMES[each.quant_algo] for each in listed), None)

    def has_fp8_cache(self) -> bool:
        return bool(self.kv_cache_scheme or self.kv_cache_quant_algo)
