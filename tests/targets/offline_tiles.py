"""Every shape of a chip's own table of GEMM tiles, for `offline` to compile."""

import torch

import lowprec
from lowprec.backends.triton import TritonMM
from lowprec.backends.triton.gemm.chip_tiles import Kind, tiles_of
from lowprec.backends.triton.gemm.tiles import Tile, uses_fp8_mma
from lowprec.backends.triton.support import uses_block_scaled_mma
from lowprec.formats.recipes import RECIPES
from lowprec.ops import gemm_problems
from tests.targets.chips import OWN_TILES
from tests.targets.operands import SIDE, empty

# The operands of each kind that take the most registers or shared memory.
HUNGRIEST = {
    Kind.FP8: ("fp8_w8a8", torch.bfloat16),
    Kind.FP8_GROUPS: ("fp8_w8a8_block", torch.bfloat16),
    Kind.DECODED: ("fp8_w8a16", torch.float16),
    Kind.DECODED_IN_PARTS: ("nvfp4_w4a16", torch.float32),
    Kind.BLOCK_SCALED: ("mxfp8_w8a8", torch.bfloat16),
}


def table_cases(target):
    if target.arch not in OWN_TILES:
        return
    for kind, shapes in tiles_of(target).shapes.items():
        recipe, dtype = HUNGRIEST[kind]
        weights, activations = RECIPES[recipe]
        a = empty(SIDE, dtype) if activations is None else lowprec.quantize(empty(SIDE, dtype), activations)
        w = lowprec.prepare(lowprec.quantize(empty(SIDE), weights))
        problem = gemm_problems.mm_problem(target, a, w, None, dtype)
        if (kind is Kind.BLOCK_SCALED) == uses_block_scaled_mma(problem):
            for shape in shapes:
                tile = Tile(*shape[:3], 1, 1, *shape[3:], uses_fp8_mma(problem))
                yield f"{recipe} {SIDE} {dtype} {shape}", TritonMM().plan_with(problem, tile), (a, w, None)
