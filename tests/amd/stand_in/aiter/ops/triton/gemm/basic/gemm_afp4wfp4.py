import torch

from aiter.jit.core import HALVES, recorded, require
from lowprec.platform import real_target
from tests.nvidia.stand_ins import e2m1


def _values(codes, scales):
    require(codes.dtype == scales.dtype == torch.uint8, "codes and scales as bytes")
    require(scales.shape == (len(codes), codes.shape[1] // 16), "plain scales, one for 32 values")
    require(0 not in codes.stride() + scales.stride(), "positive strides")
    return e2m1(codes).double() * torch.exp2(scales.double() - 127).repeat_interleave(32, 1)


@recorded
def gemm_afp4wfp4(x, w, x_scales, w_scales, dtype=torch.bfloat16, y=None):
    require(real_target(x.device).arch == "gfx950", "FP4 matrix cores")
    require(dtype in HALVES, "16-bit output")
    y = x.new_empty(len(x), len(w), dtype=dtype) if y is None else y
    return y.copy_(_values(x, x_scales) @ _values(w, w_scales).T)
