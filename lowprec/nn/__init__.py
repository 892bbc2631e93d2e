"""Quantized layers."""

from lowprec.nn.linear import Linear

__all__ = ["Linear"]
