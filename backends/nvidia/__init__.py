"""What only NVIDIA has: the `hopper` and `flashinfer` backends, and the DGX Spark fence."""
