import itertools

import pytest
import torch

import lowprec
from lowprec.backends.triton.gemm.tiles import choose_tile
from lowprec.ops import gemm_problems
from lowprec.platform import parse_target
from tests.targets.chips import TARGETS


def fused_problems(target):
    sizes = itertools.product((2, 512), (1, 8, 16, 256), (128, 512), (torch.bfloat16, torch.float32))
    for batches, rows, k, dtype in sizes:
        x = torch.empty(batches, rows, k, dtype=dtype, device="meta")
        w = lowprec.quantize(x.new_empty(batches, 512, k), "fp8_tensor", fp8_dtype=target.fp8_dtype)
        request = gemm_problems.activation_request(x, w, "fp8_group", None, None)
        yield gemm_problems.linear_problem(target, x, request, w, None, dtype)


@pytest.mark.parametrize("arch", ["cpu", *TARGETS])
def test_a_quantizing_tile_keeps_its_rows_however_little_shared_memory_there_is(arch):
    for problem in fused_problems(parse_target(arch)):
        tile = choose_tile(problem)
        assert tile.block_m >= min(problem.row_bucket, 16) and tile.block_n >= 16 and tile.block_k == 128


def test_the_last_bucket_is_never_split_because_its_parts_could_pass_32_bits():
    w = lowprec.quantize(torch.empty(256, 1024, device="meta"), "fp8_token")
    x = torch.empty(2**22 + 8, 1024, dtype=torch.float16, device="meta")
    splits = [
        choose_tile(gemm_problems.mm_problem(parse_target("sm_90"), a, w, None, x.dtype)).split_k
        for a in (x[:64], x)
    ]
    assert splits[0] > 1 == splits[1]
