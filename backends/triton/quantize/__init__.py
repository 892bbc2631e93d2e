"""The quantize and dequantize kernels."""
