"""AMD Quark's FP8."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, model_validator

from lowprec.checkpoints.dialects.base import Dialect, Layer, Patterns, Scheme, absent
from lowprec.checkpoints.dialects.patterns import PatternList
from lowprec.formats import Format

_FORMATS = {"per_tensor": Format.FP8_TENSOR, "per_channel": Format.FP8_TOKEN}
# These change the weights alone. A rotation may also need a step at run time.
_OFFLINE_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")


class _Numbers(BaseModel):
    dtype: Literal["fp8_e4m3"]
    qscheme: Literal["per_tensor", "per_channel"]
    is_dynamic: bool = False
    ch_axis: int | None = None


class _OneLayer(BaseModel):
    weight: _Numbers | None = None
    input_tensors: _Numbers | None = None
    output_tensors: _Numbers | None = None
    bias: Annotated[Any, absent("a quantized bias")] = None

    @model_validator(mode="after")
    def _has_a_scheme(self) -> "_OneLayer":
        weight, inputs = self.weight, self.input_tensors
        if weight and weight.qscheme == "per_channel" and weight.ch_axis not in (0, -2, None):
            raise ValueError(f"its weight has scales along ch_axis {weight.ch_axis}, and not for each output")
        if inputs and (weight is None or (inputs.qscheme == "per_channel" and not inputs.is_dynamic)):
            raise ValueError(
                "its input_tensors have a static scale for each channel, or its weight is not quantized"
            )
        return self


class _Export(BaseModel):
    weight_format: Literal["real_quantized"] = "real_quantized"
    kv_cache_group: Patterns = []


def _offline_only(algorithms: Any) -> Any:
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms] if algorithms else []:
        name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
        if name not in _OFFLINE_ALGORITHMS:
            raise ValueError(f"it asks for {name!r}")
    return algorithms


_Layers = Annotated[dict[str, _OneLayer], BeforeValidator(lambda value: value or {})]


class Quark(Dialect):
    title = "quark"

    global_quant_config: _OneLayer
    layer_quant_config: _Layers = {}
    layer_type_quant_config: _Layers = {}
    kv_cache_quant_config: _Layers = {}
    softmax_quant_spec: Annotated[Any, absent("quantized attention weights")] = None
    exclude: Patterns = []
    algo_config: Annotated[Any, AfterValidator(_offline_only)] = None
    export: _Export = _Export()

    _listed: PatternList

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self._listed = PatternList(self.layer_quant_config)

    def exemptions(self) -> list[str]:
        return self.exclude

    def scheme_of(self, layer: Layer) -> Scheme | None:
        if self.exempts(layer):
            return None
        by_name = (self.layer_quant_config[pattern] for pattern in self._listed.fitting(layer.names))
        config = next(by_name, None) or self.layer_type_quant_config.get("Linear") or self.global_quant_config
        if config.weight is None:
            return None
        weights, inputs = _FORMATS[config.weight.qscheme], config.input_tensors
        return Scheme(weights, _FORMATS[inputs.qscheme], not inputs.is_dynamic) if inputs else Scheme(weights)

    def has_fp8_cache(self) -> bool:
        return bool(self.export.kv_cache_group or self.kv_cache_quant_config)
