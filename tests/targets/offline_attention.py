"""The attention kernels that `offline` compiles."""

import torch

from lowprec.backends.triton.attention.backend import TritonAttention, TritonKVWriter
from lowprec.interfaces import Cache, Sequences
from lowprec.ops.attention_problems import Options, attention_problem, write_problem
from tests.helpers.support import triton_version

FP8_ATTENTION = ("gfx942", "gfx950", "gfx1201")
KV_HEADS = 4
TOKENS = 64


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def cache_of(dtype, head_size, value_size):
    pages = (empty(1024, 16, KV_HEADS, size, dtype=dtype) for size in (head_size, value_size))
    return Cache(*pages, *[empty(KV_HEADS, dtype=torch.float32)] * 2)


def attention(target, name, cache, group, window=None, fp8_products=False, return_lse=False, **extras):
    """A mixed batch launches every kernel."""
    head_size = cache.keys.shape[3]
    query = empty(TOKENS, KV_HEADS * group, head_size)
    sequences = Sequences(*(empty(*shape, dtype=torch.int32) for shape in ((2, 1024), (2,), (3,))))
    options = Options(1.0, True, window, return_lse=return_lse, **extras)
    problem = attention_problem(target, query, cache, sequences, options)
    plan = TritonAttention().plan(problem._replace(fp8_products=fp8_products))
    # The test reads the second word as a GEMM's rows. The widest heads' tiles have too few for WGMMA.
    label = f"attention{'_w8a8' * fp8_products} {16 if head_size > 256 else TOKENS} {head_size} {name}"
    return label, lambda: plan(query, cache, sequences, 1.0, **extras), ()


def write(target, name, cache, grows_scales=False):
    plan = TritonKVWriter().plan(write_problem(target, cache, grows_scales))
    new = (empty(TOKENS, *pages.shape[2:]) for pages in cache[:2])
    return f"quantize kv {name}", plan, (*new, cache, empty(TOKENS, dtype=torch.int64))


def attention_cases(target):
    """The widest heads need the most registers and shared memory."""
    fp8 = target.fp8_dtype
    usual, unequal = cache_of(fp8, 128, 128), cache_of(fp8, 192, 128)
    yield attention(target, "fp8", usual, group=4)
    yield attention(target, "fp8 softcap", cache_of(fp8, 256, 256), group=2, window=4096, softcap=50.0)
    yield attention(target, "bf16", cache_of(torch.bfloat16, 256, 256), group=4)
    yield attention(target, "fp8 sinks lse", unequal, group=1, sinks=empty(KV_HEADS), return_lse=True)
    if target.sm == 90:
        narrow = cache_of(fp8, 64, 32)
        yield attention(target, "fp8 narrow values", narrow, group=2, softcap=1.5)
    # On RDNA such queries take half of a wave's registers, and Triton 3.6 spills with any tile.
    if target.chip.mma != "wmma" or triton_version() >= (3, 8):
        yield attention(target, "fp8", cache_of(fp8, 512, 512), group=8)
    if target.arch in FP8_ATTENTION:
        yield attention(target, "fp8", usual, group=4, fp8_products=True)
    yield write(target, "plain", usual)
    yield write(target, "growing", unequal, grows_scales=True)
