"""The public operations. Each runs a cached plan, or emits one operator if it is traced or differentiated."""

from lowprec.ops.attention import paged_attention, write_kv
from lowprec.ops.experts.grouped import grouped_mm
from lowprec.ops.experts.layer import moe
from lowprec.ops.explanation import explain
from lowprec.ops.gemm import gated_linear, linear, scaled_mm
from lowprec.ops.norm import rms_norm_quantize
from lowprec.ops.preparation import prepare
from lowprec.ops.quantization import gelu_mul_quantize, quantize, silu_mul_quantize
from lowprec.ops.table import OPERATIONS

__all__ = [
    "OPERATIONS",
    "explain",
    "gated_linear",
    "gelu_mul_quantize",
    "grouped_mm",
    "linear",
    "moe",
    "paged_attention",
    "prepare",
    "quantize",
    "rms_norm_quantize",
    "scaled_mm",
    "silu_mul_quantize",
    "write_kv",
]
