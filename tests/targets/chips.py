"""The chips that every kernel is compiled for."""

KIB = 1024
MMA_16, MMA_8 = r"mma\.sync.*f32\.b?f16\.b?f16", r"mma\.sync.*e4m3\.e4m3"
TCGEN_16, TCGEN_8 = r"tcgen05\.mma.*kind::f16", r"tcgen05\.mma.*kind::f8f6f4"
MFMA_16 = r"v_mfma_f32_\w+?_?b?f16"
WMMA_16, WMMA_8 = r"v_wmma_f32_\w+_b?f16", r"v_wmma_f32_\w+_fp8_fp8"
# A block's shared memory, then the instructions of a 16-bit and of an FP8 product.
TARGETS = {
    "sm_80": (163 * KIB, MMA_16, MMA_16),
    "sm_86": (99 * KIB, MMA_16, MMA_16),
    "sm_89": (99 * KIB, MMA_16, MMA_8),
    "sm_90": (227 * KIB, r"wgmma.*f32\.b?f16\.b?f16", r"wgmma.*e4m3\.e4m3"),
    "sm_100": (227 * KIB, TCGEN_16, TCGEN_8),
    "sm_103": (227 * KIB, TCGEN_16, TCGEN_8),
    "sm_120": (99 * KIB, MMA_16, MMA_8),
    "sm_121": (99 * KIB, MMA_16, MMA_8),
    "gfx90a": (64 * KIB, MFMA_16, MFMA_16),
    "gfx942": (64 * KIB, MFMA_16, r"v_mfma_f32_\w+_fp8_fp8"),
    "gfx950": (160 * KIB, MFMA_16, r"v_mfma_(scale_)?f32_\w+_(f8f6f4|fp8_fp8)"),
    "gfx1201": (64 * KIB, WMMA_16, WMMA_8),
}
# These take the tiles of a chip above, so a kernel of each kind is enough.
SAMPLED = {
    "sm_107": TARGETS["sm_100"],
    "sm_110": TARGETS["sm_100"],
    "gfx1100": (64 * KIB, WMMA_16, WMMA_16),
    "gfx1151": (64 * KIB, WMMA_16, WMMA_16),
    "gfx1250": (320 * KIB, WMMA_16, WMMA_8),
}
SAMPLE = (
    "*quantize nvfp4",
    "quantize fp8_token",
    "fp8_w8a8 64 *",
    "nvfp4_w4a4 1 *linear",
    "mxfp4_w4a4 *linear",
)
# The chips whose tiles are their own, and were chosen so that nothing spills.
OWN_TILES = ("sm_100", "sm_120", "gfx942", "gfx950", "gfx1201")
