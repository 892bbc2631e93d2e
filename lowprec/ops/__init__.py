"""The public operations. Each checks its arguments, then runs a plan, or emits one operator if traced."""

from lowprec.ops.attention import paged_attention, write_kv
from lowprec.ops.explanation import explain
from lowprec.ops.gemm import linear, scaled_mm
from lowprec.ops.preparation import prepare
from lowprec.ops.quantization import quantize, silu_mul_quantize

__all__ = [
    "explain",
    "linear",
    "paged_attention",
    "prepare",
    "quantize",
    "scaled_mm",
    "silu_mul_quantize",
    "write_kv",
]
