"""The `fbgemm_fp8` method, of Llama 3.1 405B: a scale for each channel and each token."""

from lowprec.checkpoints.dialects.base import Dialect, Layer, Patterns, Scheme
from lowprec.formats import Format


class Fbgemm(Dialect):
    title = "fbgemm_fp8"

    modules_to_not_convert: Patterns = []

    def exemptions(self) -> list[str]:
        return self.modules_to_not_convert

    def scheme_of(self, layer: Layer) -> Scheme | None:
        return None if self.exempts(layer) else Scheme(Format.FP8_TOKEN, Format.FP8_TOKEN)
