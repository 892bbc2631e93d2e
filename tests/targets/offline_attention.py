"""The attention kernels that `offline` compiles."""

import torch

from lowprec.backends.triton import (
    TritonAttention,
    TritonKVWriter,
)
from lowprec.interfaces import Cache, Sequences
from lowprec.ops import attention_problems
from tests.targets.operands import SIDE, empty

FP8_ATTENTION = ("gfx942", "gfx950", "gfx1201")


def attention_cases(target):
    """A mixed batch launches every kernel. The widest heads need the most shared memory."""
    indices = torch.empty(SIDE, dtype=torch.int32, device="meta")
    variants = [(128, target.fp8_dtype, False), (256, target.fp8_dtype, False), (256, torch.bfloat16, False)]
    for head_size, dtype, fp8_products in variants + [(128, target.fp8_dtype, True)] * (
        target.arch in FP8_ATTENTION
    ):
        query, pages = empty(64).view(64, -1, head_size), empty(SIDE, dtype).view(-1, 16, 4, head_size)
        cache = Cache(pages, pages, *[query.new_empty(4, dtype=torch.float32)] * 2)
        sequences = Sequences(indices.view(2, -1), indices[:2], indices[:3])
        problem = attention_problems.attention_problem(target, query, cache, sequences, True, None)
        plan = TritonAttention().plan(problem._replace(fp8_products=fp8_products))
        yield f"attention{'_w8a8' * fp8_products} {head_size} {dtype}", plan, (query, cache, sequences, 1.0)
        if head_size == 128 and not fp8_products:
            plan = TritonKVWriter().plan(attention_problems.write_problem(target, cache))
            yield "quantize kv", plan, (query[:, :4], query[:, :4], cache, indices[:64])
