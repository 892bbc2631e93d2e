"""AMD Quark's FP8, NVFP4 and MXFP4."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, model_validator

from lowprec.checkpoints.dialects.base import Dialect, Extent, Layer, Names, Patterns, Scheme, absent
from lowprec.checkpoints.dialects.patterns import PatternList
from lowprec.formats import FP8_BLOCK, Format

# By the dtype and qscheme of each step. NVFP4's second step quantizes the first one's scales.
_FORMATS = {
    "fp8_e4m3 per_tensor": Format.FP8_TENSOR,
    "fp8_e4m3 per_channel": Format.FP8_TOKEN,
    "fp8_e4m3 per_group": Format.FP8_GROUP,
    "fp8_e4m3 per_block": Format.FP8_BLOCK,
    "fp4 per_group, fp8_e4m3 per_tensor": Format.NVFP4,
    "fp4 per_group": Format.MXFP4,
}
# These change the weights alone. A rotation may also need a step at run time.
_OFFLINE_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")


class _Numbers(BaseModel):
    dtype: Literal["fp8_e4m3", "fp4"]
    qscheme: Literal["per_tensor", "per_channel", "per_group", "per_block"]
    is_dynamic: bool = False
    ch_axis: int | None = None
    group_size: int | None = None
    block_size: tuple[Extent, Extent] | None = None
    scale_format: str | None = None
    scale_calculation_mode: str | None = None


def _as_list(steps: Any) -> Any:
    return [steps] if isinstance(steps, dict) else steps or []


_Steps = Annotated[list[_Numbers], BeforeValidator(_as_list)]


def _format(steps: list[_Numbers]) -> Format:
    spelling = ", ".join(f"{step.dtype} {step.qscheme}" for step in steps)
    first = steps[0]
    format = _FORMATS.get(spelling)
    if format is None or (format.spec.needs_whole_blocks and first.group_size != format.spec.block_columns):
        raise ValueError(f"it has {spelling} with group_size {first.group_size}")
    if format.spec.family == "mx" and (first.scale_format != "e8m0" or first.ch_axis not in (-1, 1, None)):
        raise ValueError(
            f"it has {spelling} with scale_format {first.scale_format!r} and ch_axis {first.ch_axis}"
        )
    return format


class _OneLayer(BaseModel):
    weight: _Steps = []
    input_tensors: _Steps = []
    output_tensors: _Steps = []
    bias: Annotated[Any, absent("a quantized bias")] = None

    @model_validator(mode="after")
    def _has_a_scheme(self) -> "_OneLayer":
        self.scheme()
        return self

    def scheme(self) -> Scheme | None:
        if not self.weight:
            if self.input_tensors:
                raise ValueError("it has input_tensors, and its weight is not quantized")
            return None
        weights = _format(self.weight)
        first = self.weight[0]
        if weights is Format.FP8_TOKEN and first.ch_axis not in (0, -2, None):
            raise ValueError(f"its weight has scales along ch_axis {first.ch_axis}, and not for each output")
        block = first.block_size if weights is Format.FP8_BLOCK else None
        if weights in (Format.FP8_BLOCK, Format.FP8_GROUP) and block is None:
            raise ValueError("its weight is in groups, or in blocks with no block_size")
        if not self.input_tensors:
            return Scheme(weights, block=block)
        activations = _format(self.input_tensors)
        last = self.input_tensors[-1]
        if activations is Format.FP8_BLOCK or not (last.is_dynamic or activations.spec.has_tensor_scale):
            raise ValueError(f"its input_tensors have a static scale or a block, with qscheme {last.qscheme}")
        if activations is Format.FP8_GROUP and last.group_size != (block[1] if block else FP8_BLOCK):
            raise ValueError(f"its input_tensors have group_size {last.group_size}, unlike its weight")
        if activations.spec.scale_rule and last.scale_calculation_mode not in (
            None,
            activations.spec.scale_rule,
        ):
            raise ValueError(f"its input_tensors have scale_calculation_mode {last.scale_calculation_mode!r}")
        return Scheme(weights, activations, not last.is_dynamic, block)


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
    names = Names(
        global_scale="weight_scale_2", input_global_scale="input_scale_2", global_scales_multiply=True
    )

    global_quant_config: _OneLayer
    layer_quant_config: _Layers = {}
    layer_type_quant_config: _Layers = {}
    kv_cache_quant_config: _Layers = {}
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
        return config.scheme()

    def cache_bits(self) -> int | None:
        outputs = [step for each in self.kv_cache_quant_config.values() for step in each.output_tensors]
        if any(step.dtype == "fp4" for step in outputs):
            return 4
        return 8 if self.export.kv_cache_group or self.kv_cache_quant_config else None
