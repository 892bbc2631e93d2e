"""The `mxfp4` method, of gpt-oss: MXFP4 experts with 16-bit inputs, and nothing else quantized."""

from typing import Any

from lowprec.checkpoints.dialects.base import EXPERTS_CLASS, Dialect, Layer, Patterns, Scheme
from lowprec.checkpoints.dialects.compressed_tensors import PRODUCER
from lowprec.formats import Format

SCHEME = Scheme(Format.MXFP4)
_OTHER_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


class Mxfp4(Dialect):
    title = "mxfp4"

    modules_to_not_convert: Patterns = []

    def exemptions(self) -> list[str]:
        return self.modules_to_not_convert

    def scheme_of(self, layer: Layer) -> Scheme | None:
        return SCHEME if EXPERTS_CLASS in layer.classes and not self.exempts(layer) else None


def describe() -> dict[str, Any]:
    return {"quant_method": Mxfp4.title, "producer": PRODUCER, "modules_to_not_convert": _OTHER_MODULES}
