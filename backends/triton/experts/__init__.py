"""The grouped GEMM, and a layer of experts around two of them."""
