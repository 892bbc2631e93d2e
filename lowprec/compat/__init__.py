"""vLLM's, SGLang's and FastVideo's names and signatures, on every device."""

from lowprec.compat.flash_attention import flash_attn_varlen_func
from lowprec.compat.fp8 import (
    group_fp8_quant,
    normalize_e4m3fn_to_e4m3fnuz,
    per_token_group_quant_fp8,
    scaled_fp8_quant,
    triton_fp8_bmm,
)
from lowprec.compat.kv_cache import cp_mha_gather_cache, reshape_and_cache_flash
from lowprec.compat.nvfp4 import (
    SfLayout,
    convert_sf_layout_sm100_to_sm103,
    convert_sf_layout_sm103_to_sm100,
    create_fp4_output_tensors,
    cutlass_scaled_fp4_mm,
    nvfp4_global_scale,
    nvfp4_quantize_fenced,
    scaled_fp4_quant,
    scaled_fp4_quant_sm103,
    silu_and_mul_nvfp4_quant,
)
from lowprec.compat.rocm import (
    fp8_dtype,
    is_aiter_found_and_supported,
    is_fp8bmm_enabled,
    maybe_pad_fp8_weight,
    refresh_env_variables,
)

__all__ = [
    "SfLayout",
    "convert_sf_layout_sm100_to_sm103",
    "convert_sf_layout_sm103_to_sm100",
    "cp_mha_gather_cache",
    "create_fp4_output_tensors",
    "cutlass_scaled_fp4_mm",
    "flash_attn_varlen_func",
    "fp8_dtype",
    "group_fp8_quant",
    "is_aiter_found_and_supported",
    "is_fp8bmm_enabled",
    "maybe_pad_fp8_weight",
    "normalize_e4m3fn_to_e4m3fnuz",
    "nvfp4_global_scale",
    "nvfp4_quantize_fenced",
    "per_token_group_quant_fp8",
    "refresh_env_variables",
    "reshape_and_cache_flash",
    "scaled_fp4_quant",
    "scaled_fp4_quant_sm103",
    "scaled_fp8_quant",
    "silu_and_mul_nvfp4_quant",
    "triton_fp8_bmm",
]
