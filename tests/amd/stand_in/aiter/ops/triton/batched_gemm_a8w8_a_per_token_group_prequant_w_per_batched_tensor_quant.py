import torch

from aiter.jit.core import HALVES, encode, memory, recorded, require, scale_for


@recorded
def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    X, WQ, w_scale, group_size=128, bias=None, dtype=torch.bfloat16, YQ=None
):
    (batches, m, k), n = X.shape, WQ.shape[1]
    require((len(WQ), WQ.shape[2]) == (batches, k), "operands of one B and one K")
    require(group_size.bit_count() == 1 and dtype in HALVES, "a power of two for a group, and 16-bit output")
    YQ = X.new_empty(batches, m, n, dtype=dtype) if YQ is None else YQ
    require(YQ.shape == (batches, m, n), "an output of [B, M, N]")
    require(0 not in X.stride() + WQ.stride() + YQ.stride(), "positive strides")
    sums = 0
    for inputs, weights in zip(X.float().split(group_size, 2), WQ.double().split(group_size, 2), strict=True):
        scale = scale_for(inputs, WQ.dtype, 1e-10)
        sums = sums + encode(inputs, scale, WQ.dtype).double() @ weights.mT * scale
    sums = sums * memory(w_scale, 1)
    if bias is not None:
        require(bias.stride(0) > 0, "positive strides")
        sums = sums.to(bias.dtype) + bias.as_strided((batches, 1, n), (bias.stride(0), 0, 1))
    return YQ.copy_(sums)
