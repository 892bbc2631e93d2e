"""The `fp8` method: DeepSeek's and Qwen's blocks, and AutoFP8's scale for each tensor."""

from typing import Literal

from lowprec.checkpoints.dialects.base import Dialect, Extent, Layer, Names, Patterns, Scheme
from lowprec.formats import Format


class Fp8(Dialect):
    title = "fp8"
    # weight_scale_inv multiplies, whatever its name says.
    names = Names(scale=("weight_scale_inv", "weight_scale"), input_scale=("input_scale", "activation_scale"))

    fmt: Literal["e4m3", "e4m3fn", "float8_e4m3fn"] = "e4m3"
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[Extent, Extent] | None = None
    modules_to_not_convert: Patterns = []
    ignored_layers: Patterns = []
    scale_fmt: Literal["float", "ue8m0"] | None = None
    expert_dtype: Literal["fp8"] | None = None
    kv_cache_scheme: Literal["static"] | None = None

    def exemptions(self) -> list[str]:
        return self.modules_to_not_convert + self.ignored_layers

    def scheme_of(self, layer: Layer) -> Scheme | None:
        if self.exempts(layer):
            return None
        static = self.activation_scheme == "static"
        block = self.weight_block_size
        activations = Format.FP8_TENSOR if static or block is None else Format.FP8_GROUP
        return Scheme(Format.FP8_BLOCK if block else Format.FP8_TENSOR, activations, static, block)

    def cache_bits(self) -> int | None:
        return 8 if self.kv_cache_scheme else None
