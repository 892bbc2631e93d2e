"""How attention is cut into programs. The rules were fitted on Hopper, and read no length from the device."""

from typing import NamedTuple

from lowprec.formats import next_power_of_2
from lowprec.interfaces import AttentionProblem

LARGEST_HEAD_SIZE = 256


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int  # that each processor should get; contexts are split until it does
    least_chunk: int
    paired: bool = False


def width(problem: AttentionProblem) -> int:
    return max(next_power_of_2(problem.head_size), 32)


def _key_bytes(problem: AttentionProblem) -> int:
    return width(problem) * problem.cache_dtype.itemsize


def thin_tile(problem: AttentionProblem) -> Tile:
    """For sequences with a token or a few, where reading the cache is all that counts."""
    rows = min(max(next_power_of_2(problem.heads // problem.kv_heads), 16), 64)
    if problem.target.vendor == "amd":
        return Tile(rows, 32, rows // 16, 2, 8, 128)
    paired = problem.cache_dtype.itemsize == 1 and not problem.fp8_products
    return Tile(rows, 32, rows // 16, 5 if _key_bytes(problem) <= 256 else 3, 8, 128, paired)


def wide_tile(problem: AttentionProblem) -> Tile:
    """A step's keys and values, fetched ahead and decoded, must fit in shared memory beside the queries."""
    target = problem.target
    keys = 128 if target.sm == 90 else 64
    keys //= 2 if _key_bytes(problem) > 128 else 1
    return Tile(64, keys, 4, 3 if target.sm == 90 else 2, 2, 1024)


def gluon_tile(problem: AttentionProblem) -> Tile:
    """Two programs share a processor, and one's softmax hides behind the other's products."""
    return Tile(64, 128 if width(problem) <= 128 else 64, 4, 1, 2, 1024)
