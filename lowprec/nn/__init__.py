"""Quantized layers."""

from lowprec.nn.embedding import Embedding
from lowprec.nn.experts import Experts
from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ColumnParallelLinear, RowParallelLinear
from lowprec.nn.parallel_experts import ParallelExperts
from lowprec.nn.qat import QATLinear
from lowprec.nn.qat_conversion import prepare_qat

__all__ = [
    "ColumnParallelLinear",
    "Embedding",
    "Experts",
    "Linear",
    "ParallelExperts",
    "QATLinear",
    "RowParallelLinear",
    "prepare_qat",
]
