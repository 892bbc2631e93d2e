"""Quantized layers."""

from lowprec.nn.conversion import prepare_qat
from lowprec.nn.linear import Linear
from lowprec.nn.parallel import ColumnParallelLinear, RowParallelLinear
from lowprec.nn.qat import QATLinear

__all__ = ["ColumnParallelLinear", "Linear", "QATLinear", "RowParallelLinear", "prepare_qat"]
