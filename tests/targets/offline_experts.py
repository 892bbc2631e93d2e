"""The experts' kernels that `offline` compiles, at Qwen3-30B's shape."""

import torch

import lowprec
from lowprec.backends.triton.experts.backend import TritonGroupedMM, TritonMoE
from lowprec.formats.recipes import RECIPES
from lowprec.interfaces import Projection, Routing
from lowprec.ops.experts.grouped import GROUPED_MM
from lowprec.ops.experts.layer import MOE

EXPERTS, TOP_K, HIDDEN, INNER = 128, 8, 2048, 768
GPT_OSS = lowprec.SwiGLU(1.702, 7.0, 1.0)
# A recipe, tokens and an activation: one slot a tile, sliced tiles, and the largest.
LAYERS = [
    ("nvfp4_w4a16", 1, "silu"),
    ("nvfp4_w4a16", 4096, "relu2"),
    ("mxfp4_w4a16", 256, GPT_OSS),
    ("fp8_w8a8_block", 4096, "gelu"),
    ("mxfp4_w4a4", 4096, "silu"),
]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def stack(format, n, k):
    return lowprec.prepare(lowprec.quantize(empty(EXPERTS, n, k), format))


def experts_cases(target, layers=LAYERS):
    """A name has the recipe and the rows of a usual group, as a dense GEMM's has."""
    for recipe, tokens, act_fn in layers:
        weights, activations = RECIPES[recipe]
        gate_up = stack(weights, INNER if act_fn == "relu2" else 2 * INNER, HIDDEN)
        down = stack(weights, HIDDEN, INNER)
        x, routing = (
            empty(tokens, HIDDEN),
            Routing(empty(tokens, TOP_K, dtype=torch.int64), empty(tokens, TOP_K)),
        )
        problem = MOE.describe(x, gate_up, down, *routing, act_fn=act_fn, activations=activations)
        projections = (Projection(w, None, None) for w in (gate_up, down))
        yield (
            f"{recipe} {problem.down.group_bucket} moe",
            TritonMoE().plan(problem),
            (x, routing, *projections),
        )
    w, offsets = stack("nvfp4", HIDDEN, INNER), empty(EXPERTS, dtype=torch.int32)
    problem = GROUPED_MM.describe(empty(4096, INNER), w, offsets)._replace(transposed=True)
    yield "nvfp4_w4a16 64 gradient", TritonGroupedMM().plan(problem), (empty(4096, HIDDEN), w, offsets, None)
