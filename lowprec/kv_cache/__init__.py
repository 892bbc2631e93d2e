"""An FP8 KV cache for transformers' `generate`."""
