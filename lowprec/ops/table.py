"""Every operation. A new one is a file beside this, and a line here."""

from lowprec.ops import attention, dequantization, gemm, norm, quantization
from lowprec.ops.experts import grouped, layer

OPERATIONS = (
    quantization.QUANTIZE,
    quantization.SILU_MUL_QUANTIZE,
    quantization.GELU_MUL_QUANTIZE,
    norm.RMS_NORM_QUANTIZE,
    dequantization.DEQUANTIZE,
    gemm.LINEAR_OPERATION,
    gemm.GATED_LINEAR,
    gemm.SCALED_MM,
    grouped.GROUPED_MM,
    layer.MOE,
    attention.WRITE_KV,
    attention.PAGED_ATTENTION,
)
