"""What a backend implements, and the problems that it is asked about."""

from lowprec.interfaces.attention import (
    AttentionPlan,
    AttentionProblem,
    Cache,
    KVWriter,
    PagedAttention,
    Sequences,
    WriteKVPlan,
    WriteKVProblem,
)
from lowprec.interfaces.base import Implementation, Operand, VendorKernel, unmet
from lowprec.interfaces.gemm import FusedPlan, MMPlan, MMProblem, ScaledMM, in_last_bucket, row_bucket
from lowprec.interfaces.quantize import (
    DequantizePlan,
    DequantizeProblem,
    Dequantizer,
    QuantizePlan,
    QuantizeProblem,
    Quantizer,
    SiluMulQuantizer,
)

__all__ = [
    "OPERATIONS",
    "AttentionPlan",
    "AttentionProblem",
    "Cache",
    "DequantizePlan",
    "DequantizeProblem",
    "Dequantizer",
    "FusedPlan",
    "Implementation",
    "KVWriter",
    "MMPlan",
    "MMProblem",
    "Operand",
    "PagedAttention",
    "Problem",
    "QuantizePlan",
    "QuantizeProblem",
    "Quantizer",
    "ScaledMM",
    "Sequences",
    "SiluMulQuantizer",
    "VendorKernel",
    "WriteKVPlan",
    "WriteKVProblem",
    "in_last_bucket",
    "row_bucket",
    "unmet",
]

Problem = QuantizeProblem | DequantizeProblem | MMProblem | WriteKVProblem | AttentionProblem
_KINDS = (Quantizer, SiluMulQuantizer, Dequantizer, ScaledMM, KVWriter, PagedAttention)
OPERATIONS = tuple(kind.operation for kind in _KINDS)
