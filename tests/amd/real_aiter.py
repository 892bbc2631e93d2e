"""Runs the adapter on AITER's own Triton kernels, in the interpreter, and prints each product's error.

It is a program of its own, because it changes Triton for the whole process.
"""

import ast
import importlib
import json
import sys
import types
from pathlib import Path

import numpy
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

import lowprec
from lowprec import compat
from tests.amd.support import quantized, with_poisoned_gaps
from tests.helpers.support import BF16, FN, FNUZ, FP16, exact_product, float64, gaussian, operands, uneven


def adapt_triton(chip):
    triton.runtime.driver.set_active(
        types.SimpleNamespace(get_current_target=lambda: GPUTarget("hip", chip, 64))
    )
    builder, cast = interpreter.InterpreterBuilder, interpreter._convert_float
    # The batched kernel assumes a positive stride for a bias that it does not have.
    builder.create_assume = lambda self, condition: None
    narrow = {
        tl.float8e4nv: (FN, torch.uint8),
        tl.float8e4b8: (FNUZ, torch.uint8),
        tl.bfloat16: (BF16, torch.uint16),
    }

    def rounded(values, source, result, rounding):
        """The interpreter's own casts to these types are wrong."""
        if source != tl.float32 or result not in narrow:
            return cast(values, source, result, rounding)
        dtype, bits = narrow[result]
        return torch.from_numpy(numpy.array(values)).to(dtype).view(bits).numpy()

    interpreter._convert_float = rounded


def expose_entry_points():
    """Without ROCm their module cannot be imported, so they are run alone, told that there is no CK."""
    aiter = importlib.import_module("aiter")
    source = ast.parse((Path(aiter.__file__).parent / "ops" / "gemm_op_a8w8.py").read_text())
    scope = {
        "__package__": "aiter.ops",
        "torch": torch,
        "Tensor": torch.Tensor,
        "dtypes": types.SimpleNamespace(bf16=BF16, fp16=FP16),
        "_ck_a8w8_supported": lambda: False,
        "_hip_blockscale_supported": lambda: False,
    }
    for node in source.body:
        if getattr(node, "name", None) in ("gemm_a8w8", "gemm_a8w8_blockscale"):
            node.decorator_list = []
            exec(compile(ast.Module([node], []), node.name, "exec"), scope)
            setattr(aiter, node.name, scope[node.name])


def worst_row(actual, expected):
    return ((float64(actual) - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def by_groups(x, fp8_dtype):
    """x's values once AITER has quantized them, over the type's whole range."""
    top, groups = torch.finfo(fp8_dtype).max, x.float().split(128, -1)
    scales = [group.abs().amax(-1, keepdim=True) * (1 / top) for group in groups]
    parts = [
        (group * (1 / s)).clamp(-top, top).to(fp8_dtype).double() * s
        for group, s in zip(groups, scales, strict=True)
    ]
    return torch.cat(parts, -1)


def errors(chip):
    for k in (512, 2880) if chip == "gfx950" else ():
        a, w = operands("mxfp4_w4a4", uneven(5, k, dtype=FP16), uneven(40, k))
        yield f"mxfp4_w4a4, K = {k}", worst_row(lowprec.scaled_mm(a, w), exact_product(a, w))
    for recipe in ("fp8_w8a8", "fp8_w8a8_tensor", "fp8_w8a8_block"):
        a, w = operands(recipe, uneven(5, 512, dtype=FP16), uneven(144, 512))
        bias, ready = 30 * gaussian(144, dtype=FP16), with_poisoned_gaps(w, 768) if "block" in recipe else w
        yield recipe, worst_row(lowprec.scaled_mm(a, ready, bias), exact_product(a, w, bias))
    x, w = uneven(3, 5, 160, dtype=FP16), quantized(uneven(3, 40, 160), "fp8_tensor")
    values, bias = by_groups(x, w.data.dtype), 30 * gaussian(3, 1, 40)
    yield "batched", worst_row(lowprec.linear(x, w, None, "fp8_group"), exact_product(values, w))
    token_first = {"transpose_bm": True, "transpose_bm_in": True}
    out = compat.triton_fp8_bmm(
        x.transpose(0, 1).contiguous(), w.data, w.scale, 128, bias, FP16, **token_first
    )
    yield "batched, token first, with bias", worst_row(out.transpose(0, 1), exact_product(values, w, bias))


def main(chip):
    torch.manual_seed(0)
    adapt_triton(chip)
    expose_entry_points()
    lowprec.platform.detected[torch.device("cpu")] = lowprec.platform.parse_target(chip)
    flags = {"lowprec_backend": "scaled_mm=aiter", "lowprec_disabled_backends": "triton"}
    with lowprec.override(vllm_rocm_use_aiter=True, **flags):
        print(json.dumps(dict(errors(chip))))


if __name__ == "__main__":
    main(sys.argv[1])
