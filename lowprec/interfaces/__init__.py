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
from lowprec.interfaces.experts import (
    GroupedMM,
    GroupedPlan,
    GroupedProblem,
    MoE,
    MoEPlan,
    MoEProblem,
    Projection,
    Routing,
)
from lowprec.interfaces.gemm import FusedPlan, MMPlan, MMProblem, ScaledMM, in_last_bucket, row_bucket
from lowprec.interfaces.quantize import (
    DequantizePlan,
    DequantizeProblem,
    Dequantizer,
    GeluMulQuantizer,
    NormPlan,
    NormProblem,
    NormQuantizer,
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
    "GeluMulQuantizer",
    "GroupedMM",
    "GroupedPlan",
    "GroupedProblem",
    "Implementation",
    "KVWriter",
    "MMPlan",
    "MMProblem",
    "MoE",
    "MoEPlan",
    "MoEProblem",
    "NormPlan",
    "NormProblem",
    "NormQuantizer",
    "Operand",
    "PagedAttention",
    "Problem",
    "Projection",
    "QuantizePlan",
    "QuantizeProblem",
    "Quantizer",
    "Routing",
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

Problem = (
    QuantizeProblem
    | DequantizeProblem
    | NormProblem
    | MMProblem
    | GroupedProblem
    | MoEProblem
    | WriteKVProblem
    | AttentionProblem
)
_KINDS = (
    Quantizer,
    SiluMulQuantizer,
    Dequantizer,
    ScaledMM,
    KVWriter,
    PagedAttention,
    GroupedMM,
    MoE,
    GeluMulQuantizer,
    NormQuantizer,
)
OPERATIONS = tuple(kind.operation for kind in _KINDS)
