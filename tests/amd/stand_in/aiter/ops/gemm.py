import torch

from aiter.jit.core import HALVES, fp8_of, memory, recorded, require, require_alignment

_BLOCK = 128


def _sizes(XQ, WQ, x_scale, w_scale, dtype):
    require(XQ.ndim == WQ.ndim == 2, "matrices")
    require(XQ.dtype == WQ.dtype == fp8_of(XQ), "both operands in the chip's FP8 type")
    require(x_scale.dtype == w_scale.dtype == torch.float32, "float32 scales")
    require(dtype in HALVES, "16-bit output")
    require(len(WQ) % 16 == XQ.shape[1] % 16 == 0, "N and K in whole vectors")
    require_alignment(XQ, WQ)
    return len(XQ), len(WQ), XQ.shape[1]


def _by_rows_and_columns(XQ, weights, x_scale, w_scale):
    sums = memory(XQ, *XQ.shape).double() @ weights.T
    return sums * memory(x_scale, len(XQ), 1) * memory(w_scale, len(weights))


@recorded
def gemm_a8w8(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16, splitK=None):
    _, n, k = _sizes(XQ, WQ, x_scale, w_scale, dtype)
    require(bias is None or bias.dtype == dtype, "a bias of the output's dtype")
    out = _by_rows_and_columns(XQ, memory(WQ, n, k).double(), x_scale, w_scale)
    if splitK != 0:
        # Atomics add the parts of a tuned split in any order.
        out *= 1 + 1e-3 * torch.randn_like(out)
    return (out if bias is None else out + memory(bias, n)).to(dtype)


@recorded
def gemm_a8w8_bpreshuffle(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    _, n, k = _sizes(XQ, WQ, x_scale, w_scale, dtype)
    require(bias is None, "no bias")
    require(k >= 512 or (k >= 192 and k % 64 == 0), "a K that one of its kernels takes")
    row, column = torch.arange(n, device=WQ.device)[:, None], torch.arange(k, device=WQ.device)
    places = row // 16 * 16 * k + column // 16 * 256 + row % 16 * 16 + column % 16
    return _by_rows_and_columns(XQ, memory(WQ, n * k).double()[places], x_scale, w_scale).to(dtype)


@recorded
def gemm_a8w8_blockscale(XQ, WQ, x_scale, w_scale, dtype=torch.bfloat16):
    m, n, k = _sizes(XQ, WQ, x_scale, w_scale, dtype)
    down, across = -(-n // _BLOCK), -(-k // _BLOCK)
    # The operands' row strides are honoured, and no other stride.
    inputs, weights = (part.as_strided(part.shape, (part.stride(0), 1)).double() for part in (XQ, WQ))
    band, group = (torch.arange(size, device=XQ.device) // _BLOCK for size in (n, k))
    inputs *= memory(x_scale, m, across)[:, group]
    weights *= memory(w_scale, down, across)[band[:, None], group]
    return (inputs @ weights.T).to(dtype)
