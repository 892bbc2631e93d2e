"""Measuring what quantization costs a model."""
