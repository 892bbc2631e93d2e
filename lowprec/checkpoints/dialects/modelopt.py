"""NVIDIA ModelOpt: its `quantization_config`, or the `quantization` of hf_quant_config.json."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationInfo, model_validator

from lowprec.checkpoints.dialects.base import Dialect, Layer, Names, Patterns, Scheme
from lowprec.formats import FP8_BLOCK, Format

_SCHEMES = {
    "NVFP4": Scheme(Format.NVFP4, Format.NVFP4, static=True),
    "W4A16_NVFP4": Scheme(Format.NVFP4),
    "FP8": Scheme(Format.FP8_TENSOR, Format.FP8_TENSOR, static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Format.FP8_TOKEN, Format.FP8_TOKEN),
    # Its name says weight-only, but vLLM quantizes the inputs by groups.
    "FP8_PB_WO": Scheme(Format.FP8_BLOCK, Format.FP8_GROUP, block=(FP8_BLOCK, FP8_BLOCK)),
    "MXFP4": Scheme(Format.MXFP4, Format.MXFP4),
    "W4A16_MXFP4": Scheme(Format.MXFP4),
    "MXFP8": Scheme(Format.MXFP8, Format.MXFP8),
}
_Algorithm = Literal[
    "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP4", "W4A16_MXFP4", "MXFP8"
]
_CACHE_BITS = {"FP8": 8, "NVFP4": 4}


def _in_capitals(word: Any) -> Any:
    if not isinstance(word, str):
        return word
    return None if word.upper() in ("NONE", "") else word.upper()


def _cache_word(scheme: Any) -> Any:
    """A cache is named by a word, or by its numbers as in compressed-tensors."""
    if isinstance(scheme, dict) and scheme.get("type") == "float":
        return next((word for word, bits in _CACHE_BITS.items() if bits == scheme.get("num_bits")), scheme)
    return _in_capitals(scheme)


def _of_its_format(size: Any, info: ValidationInfo) -> int | None:
    """FP8 has no groups, and mixed layers have their own, so a size beside those says nothing."""
    scheme = _SCHEMES.get(str(info.data.get("quant_algo")))
    if scheme is None or not scheme.weights.spec.needs_whole_blocks:
        return None
    expected = scheme.weights.spec.block_columns
    if size not in (None, expected):
        raise ValueError(f"its group_size is {size!r}, and {scheme.weights} has {expected}")
    return expected


_GroupSize = Annotated[int | None, BeforeValidator(_of_its_format)]


class _OneLayer(BaseModel):
    quant_algo: Annotated[_Algorithm, BeforeValidator(_in_capitals)]
    group_size: _GroupSize = None


_Cache = Annotated[Literal["FP8", "NVFP4", None], BeforeValidator(_cache_word)]


class ModelOpt(Dialect):
    title = "modelopt"
    names = Names(
        global_scale="weight_scale_2", input_global_scale="input_scale", global_scales_multiply=True
    )

    quant_algo: Annotated[Literal[_Algorithm, "MIXED_PRECISION", None], BeforeValidator(_in_capitals)]
    group_size: _GroupSize = None
    quantized_layers: dict[str, _OneLayer] = {}
    ignore: Patterns = Field([], validation_alias=AliasChoices("ignore", "exclude_modules"))
    kv_cache_scheme: _Cache = None
    kv_cache_quant_algo: _Cache = None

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

    def cache_bits(self) -> int | None:
        return _CACHE_BITS.get(self.kv_cache_scheme or self.kv_cache_quant_algo or "")
