"""Compile our kernels for a chip that is not here: `python -m tests.targets.offline gfx942 [PATTERN...]`.

The real plans run on meta tensors, with each launch replaced by a compile. It prints JSON. Patterns,
such as 'fp8_w8a8 *', choose among the cases. It is a process of its own because Triton cannot compile once
it has been imported as an interpreter.
"""

import itertools
import json
import re
import sys
from fnmatch import fnmatchcase

import torch
import triton
from triton.backends.compiler import GPUTarget

import lowprec
from lowprec.backends.common.operands import Activations
from lowprec.backends.triton import (
    TritonDequantizer,
    TritonMM,
    TritonQuantizer,
)
from lowprec.backends.triton.gemm.redo import bind_redo
from lowprec.formats.layouts import AITER_TILES
from lowprec.formats.recipes import RECIPES
from lowprec.ops import dequantization, gemm_problems, quantization
from lowprec.tensor import rearranged
from tests.helpers.support import prepared
from tests.targets.chips import OWN_TILES
from tests.targets.hazards import disassemble, hazards_in
from tests.targets.offline_attention import attention_cases
from tests.targets.offline_experts import experts_cases
from tests.targets.offline_fused import fused_quantize_cases
from tests.targets.offline_tiles import table_cases
from tests.targets.operands import SIDE, empty
from tests.targets.resources import spilled_registers

INSTRUCTIONS = re.compile(
    r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma|v_wmma|cvt\.rn\.satfinite)[\w.:]*"
)
PRODUCTS = [
    *(
        (recipe, m, torch.bfloat16)
        for recipe in ("nvfp4_w4a16", "fp8_w8a8", "fp8_w8a8_block")
        for m in (1, 16, 64)
    ),
    *((recipe, 4096, torch.float16) for recipe in ("nvfp4_w4a16", "fp8_w8a16", "fp8_w8a8", "fp8_w8a8_block")),
    *((recipe, m, torch.float32) for recipe in ("nvfp4_w4a16", "fp8_w8a16") for m in (8, 256)),
    *(("nvfp4_w4a4", m, torch.bfloat16) for m in (1, 4096)),
    ("fp8_w8a16", 16, torch.bfloat16),
    *((recipe, m, torch.bfloat16) for recipe in ("mxfp4_w4a16", "mxfp8_w8a16") for m in (1, 64)),
    *((recipe, 4096, torch.float16) for recipe in ("mxfp4_w4a16", "mxfp8_w8a16")),
    *((recipe, 4096, torch.bfloat16) for recipe in ("mxfp4_w4a8", "mxfp4_w4a4", "mxfp8_w8a8")),
]


class Driver:
    def __init__(self, target):
        kind, arch = ("cuda", target.sm) if target.sm else ("hip", target.arch)
        self.get_current_target = lambda: GPUTarget(kind, arch, target.warp_size)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def quantizer(target, x, format, **options):
    request = quantization.checked_request(x, format, **options)
    return TritonQuantizer().plan(quantization.quantize_problem(target, x, request))


def cases(target):
    x = empty(SIDE)
    yield (
        "silu_mul_quantize nvfp4",
        quantizer(target, x, "nvfp4", gated=True, layout="128x4_shuffled"),
        (x, None),
    )
    yield "quantize nvfp4 search", quantizer(target, x, "nvfp4", method="search"), (x, None)
    yield "quantize mxfp4 search", quantizer(target, x, "mxfp4", method="search"), (x, None)
    yield "silu_mul_quantize mxfp8", quantizer(target, x, "mxfp8", gated=True, layout="128x4"), (x, None)
    yield "silu_mul_quantize fp8_group", quantizer(target, x, "fp8_group", gated=True), (x, None)
    for format in lowprec.Format:
        yield f"quantize {format}", quantizer(target, x, format), (x, None)
        q = lowprec.quantize(x, format)
        yield (
            f"dequantize {format}",
            TritonDequantizer().plan(dequantization.dequantize_problem(target, q, x.dtype)),
            (q,),
        )
    for recipe, m, dtype in PRODUCTS:
        weights, activations = RECIPES[recipe]
        a = empty(m, dtype) if activations is None else lowprec.quantize(empty(m, dtype), activations)
        w = lowprec.quantize(empty(SIDE), weights)
        # A weight that was prepared for Hopper may be moved to any chip.
        for each in {
            each.layout: each for each in (w, lowprec.prepare(w), prepared(w) if m == 64 else w)
        }.values():
            plan = TritonMM().plan(gemm_problems.mm_problem(target, a, each, None, dtype))
            yield f"{recipe} {m} {dtype} {each.layout}", plan, (a, each, None)


def fused_cases(target):
    for activations, weights, x, w in (
        *(
            ("fp8_group", "fp8_tensor", empty(m).view(8, m, -1), empty(128).view(8, 128, -1))
            for m in (1, 256)
        ),
        ("nvfp4", "nvfp4", empty(16), empty(SIDE)),
        ("fp8_token", "mxfp4", empty(16), empty(SIDE)),
    ):
        w = lowprec.quantize(w, weights)
        request = gemm_problems.activation_request(x, w, activations, None, None)
        problem = gemm_problems.linear_problem(target, x, request, w, None, x.dtype)
        if TritonMM().fuses_quantize(problem):
            kind = {"nvfp4": "w4a4", "mxfp4": "w4a16"}.get(weights, "w8a8")
            name = f"fused_{kind} {x.shape[-2]}"
            yield (
                name,
                TritonMM().plan(problem),
                (x, None, w, None, x.new_empty(*x.shape[:-1], w.shape[-2])),
            )
    if target.sm == 90:
        a, w = lowprec.quantize(empty(4096), "fp8_token"), prepared(lowprec.quantize(empty(SIDE), "mxfp4"))
        redo = bind_redo(gemm_problems.mm_problem(target, a, w, None, a.dtype), Activations(a.data, a.scale))
        inexact = empty(1, torch.int32)
        yield "redone_w4a16 4096", redo, (a.data, a.scale, w.data, w.scale, inexact, None, empty(4096))
    a, w = (lowprec.quantize(empty(rows), "fp8_token") for rows in (64, SIDE))
    w = rearranged(w, AITER_TILES)
    yield (
        "tiled_w8a8 64",
        TritonMM().plan(gemm_problems.mm_problem(target, a, w, None, a.dtype)),
        (a, w, None),
    )


def every_case(target):
    groups = [cases, table_cases, fused_cases, attention_cases]
    # To save time: the other chips share their tiles with one of these.
    if target.arch in ("sm_90", *OWN_TILES):
        groups += [experts_cases, fused_quantize_cases]
    return itertools.chain.from_iterable(group(target) for group in groups)


def waits_if_launched_early(kernel):
    """Before its first access to memory. Attention's merge may read the lengths first."""
    access = r"st\.global" if kernel.name == "merge_kernel" else r"\.global"
    body = kernel.asm.get("ptx", "").partition(".entry")[2].partition("{")[2]
    first = re.search(rf"(griddepcontrol\.wait)|{access}", body)
    return getattr(kernel.metadata, "launch_pdl", False) == bool(first and first[1])


def main(arch, *patterns):
    report, kernels = {}, []

    def compile_only(kernel, grid):
        return lambda *arguments, **options: kernels.append(kernel.warmup(*arguments, grid=grid, **options))

    triton.JITFunction.__getitem__ = compile_only
    with lowprec.testing.pretend(arch) as target:
        triton.runtime.driver.set_active(Driver(target))
        for name, plan, arguments in every_case(target):
            if not any(fnmatchcase(name, pattern) for pattern in patterns or "*"):
                continue
            plan(*arguments)
            code = "\n".join(kernel.asm["ptx" if target.sm else "amdgcn"] for kernel in kernels)
            shared = max(kernel.metadata.shared for kernel in kernels)
            assert all(map(waits_if_launched_early, kernels)), name
            assemblies = [
                disassemble(kernel.asm["cubin"]) for kernel in kernels if "wgmma" in kernel.asm.get("ptx", "")
            ]
            hazards = [each for assembly in assemblies for each in hazards_in(assembly)]
            report[name] = {
                "shared": shared,
                "spills": max(map(spilled_registers, kernels)),
                "hazards": hazards,
                "stages_values": any("local_alloc %" in kernel.asm["ttgir"] for kernel in kernels),
                "instructions": sorted(set(INSTRUCTIONS.findall(code))),
            }
            kernels.clear()
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
