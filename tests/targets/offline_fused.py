"""The fused norm, GELU and gate that `offline` compiles."""

import torch

import lowprec
from lowprec.backends.triton import TritonGeluMulQuantizer, TritonMM, TritonNormQuantizer
from lowprec.backends.triton.quantize.wide_rows import bind_gelu_quantize
from lowprec.ops.gemm import GATED_LINEAR
from lowprec.ops.norm import RMS_NORM_QUANTIZE
from lowprec.ops.quantization import GELU_MUL_QUANTIZE
from tests.targets.operands import SIDE, empty


def fused_quantize_cases(target):
    x = empty(SIDE)
    for format, options in (
        ("nvfp4", {"global_scale": 1.0, "layout": "128x4"}),
        ("mxfp4", {}),
        ("fp8_token", {}),
    ):
        problem = RMS_NORM_QUANTIZE.describe(x, x[0], format, eps=1e-6, residual=x, **options)
        scale = x.new_empty((), dtype=torch.float32) if options else None
        yield f"rms_norm_quantize {format}", TritonNormQuantizer().plan(problem), (x, x[0], x, scale, 1e-6)
    problem = GELU_MUL_QUANTIZE.describe(x, "fp8_group")
    yield "gelu_mul_quantize fp8_group", TritonGeluMulQuantizer().plan(problem), (x, None)
    w = lowprec.prepare(lowprec.quantize(x, "nvfp4"))
    yield "gated_w4a16 1", TritonMM().plan(GATED_LINEAR.describe(x[:1], w)), (x[:1], w, None)
    if target.sm == 90:
        results = (x.new_empty(SIDE, 2 * SIDE, dtype=torch.uint8), x.new_empty(SIDE, dtype=torch.float32))
        yield "gelu_quantize fp8_token", bind_gelu_quantize(target, "gelu_tanh", x, x), (x, x, *results)
