"""The GEMM kernels and their tiles."""
