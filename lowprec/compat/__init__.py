"""vLLM's, SGLang's and FastVideo's names and signatures, on every device."""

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

__all__ = [
    "SfLayout",
    "convert_sf_layout_sm100_to_sm103",
    "convert_sf_layout_sm103_to_sm100",
    "create_fp4_output_tensors",
    "cutlass_scaled_fp4_mm",
    "nvfp4_global_scale",
    "nvfp4_quantize_fenced",
    "scaled_fp4_quant",
    "scaled_fp4_quant_sm103",
    "silu_and_mul_nvfp4_quant",
]
