"""What each flag is when it is not set."""

DEFAULTS = {
    "lowprec_backend": "auto",
    "lowprec_cuda_graphs": False,
    "lowprec_disabled_backends": (),
    "lowprec_spark_fence": "auto",
    "lowprec_tuning": "auto",
    "vllm_rocm_use_aiter": False,
    "vllm_rocm_use_aiter_linear": True,
    "vllm_rocm_use_aiter_mha": True,
    "vllm_rocm_use_aiter_fp8bmm": True,
    "vllm_rocm_use_aiter_moe": True,
    "vllm_rocm_fp8_padding": True,
    "vllm_rocm_moe_padding": True,
    "vllm_rocm_fp8_mfma_page_attn": False,
}
