"""How far a result may be from the exact one. A bound is relative to a row's norm, unless it says so."""

import torch

# On data in which no few terms dominate or cancel. Rounding to bfloat16 alone costs up to 2^-8.
GEMM_ERROR = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 5e-4}
# Times GEMM_ERROR, for a vendor's kernel that rounds before and after its bias.
TWO_ROUNDINGS = 1.6
# On any data: of each element, relative to the summed magnitudes of its terms.
GEMM_TERMS_ERROR = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-3}
# Added where FP8 tensor cores sum coarsely: each of 127 terms can lose 2^-13 of the largest beside it.
COARSE_FP8_ERROR = 1.6e-2
# Times GEMM_ERROR, for a layer of experts or a gated GEMM, whose three roundings may each fall the other way.
EXPERTS_ROUNDINGS = 2
# Such a rounding can move a quantized activation to its next code. That is the error of a usual row,
USUAL_RECODED_ERROR = 1.5e-2
# and of any row, by the activations' bits: a whole step, in a value that outweighs the rest.
RECODED_ERROR = {8: 1 / 8, 4: 1 / 2}
ATTENTION_ERROR = 1e-2
# Queries and probabilities each lose up to 1/16.
FP8_ATTENTION_ERROR = 0.12
# What an inexact quantizer may add to the reference's own error.
QUANTIZE_ERROR = 5e-2
# A quantizer that reaches 240 in fnuz rounds every value differently, and the two errors add up.
REQUANTIZED_ERROR = 6e-2
# A known answer rules out a broken kernel and must never rule out a sound one, so it has room to spare.
KNOWN_ANSWER_ERROR = 2e-2
# No error, but the share of a fused SiLU's bytes that may differ, because exp does between devices.
SILU_BYTES = 2e-3
# A float32 scale of a fused SiLU follows a largest value that may be one bfloat16 step off.
SILU_SCALE_ERROR = 2**-7
