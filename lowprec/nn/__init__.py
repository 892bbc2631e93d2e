"""Quantized layers."""

from lowprec.nn.conversion import prepare_qat
from lowprec.nn.linear import Linear
from lowprec.nn.qat import QATLinear

__all__ = ["Linear", "QATLinear", "prepare_qat"]
