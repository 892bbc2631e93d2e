"""How attention is cut into programs. The rules were fitted on Hopper, and read no length from the device."""

from typing import NamedTuple

from lowprec.formats import next_power_of_2
from lowprec.interfaces import AttentionProblem

LARGEST_HEAD_SIZE = 256


class Tile(NamedTuple):
    block_m: int  # query rows
    block_n: int  # keys of one step
    warps: int
    stages: int
    programs_per_sm: int  # contexts are split until each SM has this many
    min_chunk: int
    paired: bool = False


def padded_head_size(problem: AttentionProblem) -> int:
    return max(next_power_of_2(problem.head_size), 32)


def _key_bytes(problem: AttentionProblem) -> int:
    return padded_head_size(problem) * problem.cache_dtype.itemsize


def decode_tile(problem: AttentionProblem) -> Tile:
    """For sequences with a token or a few, where reading the cache is all that counts."""
    block_m = min(max(next_power_of_2(problem.heads // problem.kv_heads), 16), 64)
    tile = Tile(block_m, block_n=32, warps=block_m // 16, stages=2, programs_per_sm=8, min_chunk=128)
    if problem.target.vendor == "amd":
        return tile
    return tile._replace(
        stages=5 if _key_bytes(problem) <= 256 else 3,
        paired=problem.cache_dtype.itemsize == 1 and not problem.fp8_products,
    )


def prefill_tile(problem: AttentionProblem) -> Tile:
    """A step's keys and values, prefetched and dequantized, must fit in shared memory beside the queries."""
    is_hopper = problem.target.sm == 90
    block_n = 128 if is_hopper else 64
    if _key_bytes(problem) > 128:
        block_n //= 2
    stages = 3 if is_hopper else 2
    return Tile(block_m=64, block_n=block_n, warps=4, stages=stages, programs_per_sm=2, min_chunk=1024)


def gluon_tile(problem: AttentionProblem, rows: int) -> Tile:
    """For a batch with this many rows for each KV head."""
    # Two programs share an SM, and one's softmax hides behind the other's WGMMAs.
    tile = Tile(block_m=64, block_n=128, warps=4, stages=1, programs_per_sm=2, min_chunk=1024)
    if padded_head_size(problem) <= 128:
        return tile
    # With wider heads only one fits. If the SMs stay busy, it gets two warpgroups, which share its keys.
    if rows // 128 * problem.kv_heads >= problem.target.num_sms:
        return tile._replace(block_m=128, block_n=64, warps=8, programs_per_sm=1)
    return tile._replace(block_n=64)
