"""The paged attention and KV write kernels."""
