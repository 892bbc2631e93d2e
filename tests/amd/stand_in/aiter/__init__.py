"""A strict double of AITER. It computes real results, and refuses or misreads what the real one does.

Memory that a real kernel would leave unwritten holds NaN. Options that lowprec never passes are left out.
"""

import enum

from aiter.jit.core import calls
from aiter.ops.attention import flash_attn_varlen_func, paged_attention_v1
from aiter.ops.gemm import gemm_a8w8, gemm_a8w8_blockscale, gemm_a8w8_bpreshuffle
from aiter.ops.quant import per_group_quant_hip, per_tensor_quant_hip, per_token_quant_hip

QuantType = enum.Enum("QuantType", {"per_Token": 2, "per_128x128": 5})

__all__ = [
    "QuantType",
    "calls",
    "flash_attn_varlen_func",
    "gemm_a8w8",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_bpreshuffle",
    "paged_attention_v1",
    "per_group_quant_hip",
    "per_tensor_quant_hip",
    "per_token_quant_hip",
]
