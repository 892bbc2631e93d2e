"""Quantized layers."""

from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ColumnParallelLinear, RowParallelLinear
from lowprec.nn.qat import QATLinear
from lowprec.nn.qat_conversion import prepare_qat

__all__ = ["ColumnParallelLinear", "Linear", "QATLinear", "RowParallelLinear", "prepare_qat"]
