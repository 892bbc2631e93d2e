"""How attention is cut into programs. No rule reads a length from the device.

Hopper's rules were fitted by timing, and serve the older NVIDIA chips too. The other chips' tiles are
reasoned from their matrix instruction and their registers, and spill none when compiled.
"""

from typing import NamedTuple

from lowprec.formats import next_power_of_2
from lowprec.interfaces import AttentionProblem

LARGEST_HEAD_SIZE = 512
WIDEST_TUNED_HEAD = 256
_DECODE_ROWS = 16
_DECODE_CHUNK = 128
PREFILL_CHUNK = 1024
# The shortest K of an FP8 matrix instruction.
_FEWEST_FP8_KEYS = 32
_WIDEST_SWIZZLE = 64  # in 16-bit values


class Tile(NamedTuple):
    block_m: int  # query rows
    block_n: int  # keys of one step
    warps: int
    stages: int
    programs_per_sm: int  # contexts are split until each SM has this many
    min_chunk: int
    paired: bool = False


def _decode(keys: int, warps: int, stages: int, programs: int, paired: bool = False) -> Tile:
    return Tile(_DECODE_ROWS, keys, warps, stages, programs, _DECODE_CHUNK, paired)


def _prefill(rows: int, keys: int, warps: int, stages: int, programs: int) -> Tile:
    return Tile(rows, keys, warps, stages, programs, PREFILL_CHUNK)


# Each has a decode and a prefill tile, for heads up to a size. Wider heads get more warps for the same
# keys, since a lane holds its share of a step's keys and values in registers, dequantized.
Tiles = dict[int, tuple[Tile, Tile]]

# mma.sync keeps the accumulator in 255 registers, and a CTA has 99 KiB of shared memory.
_MMA_SYNC: Tiles = {
    128: (_decode(32, warps=1, stages=5, programs=4, paired=True), _prefill(128, 32, 8, 2, programs=1)),
    256: (_decode(32, warps=4, stages=3, programs=2, paired=True), _prefill(64, 32, 8, 2, programs=1)),
    512: (_decode(16, warps=4, stages=3, programs=2), _prefill(16, 16, 8, 2, programs=1)),
}
# tcgen05 runs at its full rate on 128 rows. Decode has too few for it, and uses mma.sync.
_TCGEN05: Tiles = _MMA_SYNC | {
    128: (_decode(32, warps=1, stages=5, programs=8, paired=True), _prefill(128, 64, 8, 2, programs=1)),
    256: (_MMA_SYNC[256][0], _prefill(64, 64, 8, 2, programs=1)),
}
# Each of 4 waves takes 32 rows, the side of an MFMA, as in AITER. A SIMD holds two waves of 256 registers.
_CDNA3: Tiles = {
    128: (_decode(32, warps=2, stages=2, programs=4), _prefill(128, 32, 4, 1, programs=2)),
    256: (_decode(32, warps=4, stages=2, programs=2), _prefill(128, 32, 4, 1, programs=1)),
    512: (_decode(16, warps=4, stages=1, programs=2), _prefill(32, 16, 4, 1, programs=1)),
}
# The same tiles take fewer registers here, which leaves room for longer steps and for prefetching.
_CDNA4: Tiles = _CDNA3 | {
    128: (_decode(64, warps=4, stages=2, programs=3), _prefill(128, 32, 4, 2, programs=2)),
}
# A wave has half the lanes and half the registers, and WMMA's side is 16.
_RDNA: Tiles = {
    128: (_decode(32, warps=4, stages=1, programs=8), _prefill(64, 16, 4, 2, programs=4)),
    256: (_decode(32, warps=8, stages=1, programs=3), _prefill(32, 32, 8, 1, programs=2)),
    512: (_decode(16, warps=16, stages=1, programs=1), _prefill(16, 16, 16, 1, programs=1)),
}
_BY_INSTRUCTION = {"tcgen05": _TCGEN05, "mfma": _CDNA3, "wmma": _RDNA}


def padded(head_size: int) -> int:
    return max(next_power_of_2(head_size), 32)


def padded_sizes(problem: AttentionProblem) -> tuple[int, int]:
    """Of the keys and of the values."""
    keys, values = padded(problem.head_size), padded(problem.value_head_size)
    # They take turns in one buffer. If their swizzles differ, Triton 3.6's ptxas loses a WGMMA's descriptor.
    # That holds for any chip's tiles when Hopper runs them.
    least = _WIDEST_SWIZZLE if keys != values else 0
    return max(keys, least), max(values, least)


def padded_head_size(problem: AttentionProblem) -> int:
    return padded(max(problem.head_size, problem.value_head_size))


def _key_bytes(problem: AttentionProblem) -> int:
    return padded_head_size(problem) * problem.cache_dtype.itemsize


def _reasoned_tiles(problem: AttentionProblem) -> tuple[Tile, Tile] | None:
    """None where Hopper's rules apply."""
    target = problem.target
    mma = target.chip.mma if target.vendor else "mma.sync"
    size = max(padded_head_size(problem), 128)
    # Hopper's widest tiles spill, and were timed without the features.
    if (
        target.vendor != "amd"
        and target.sm <= 90
        and size <= (128 if problem.features else WIDEST_TUNED_HEAD)
    ):
        return None
    tiles = _CDNA4 if target.arch == "gfx950" else _BY_INSTRUCTION.get(mma, _MMA_SYNC)
    decode, prefill = tiles[size]
    # These would spill: 16-bit pages are twice as many bytes, and a cap's tanh needs registers of its own.
    if problem.cache_dtype.itemsize == 2 and decode.warps == 1:
        decode = decode._replace(warps=2, stages=3)
    if (problem.cache_dtype.itemsize == 2 or problem.has_softcap) and mma == "mfma" and size == 256:
        prefill = prefill._replace(block_m=64, block_n=16)
    if problem.fp8_products:
        decode, prefill = (
            tile if tile.block_n >= _FEWEST_FP8_KEYS else tile._replace(block_n=_FEWEST_FP8_KEYS, stages=1)
            for tile in (decode, prefill)
        )
    return decode, prefill


def decode_tile(problem: AttentionProblem) -> Tile:
    """For sequences with a token or a few, where reading the cache is all that counts."""
    block_m = min(max(next_power_of_2(problem.heads // problem.kv_heads), _DECODE_ROWS), 64)
    can_pair = problem.cache_dtype.itemsize == 1 and not problem.fp8_products
    if reasoned := _reasoned_tiles(problem):
        decode, prefill = reasoned
        if block_m == _DECODE_ROWS:
            return decode._replace(paired=decode.paired and can_pair)
        return prefill._replace(block_m=min(block_m, prefill.block_m), min_chunk=_DECODE_CHUNK)
    stages = 5 if _key_bytes(problem) <= 256 else 3
    return _decode(32, block_m // 16, stages, programs=8, paired=can_pair)._replace(block_m=block_m)


def prefill_tile(problem: AttentionProblem) -> Tile:
    """A step's keys and values, prefetched and dequantized, must fit in shared memory beside the queries."""
    if reasoned := _reasoned_tiles(problem):
        return reasoned[1]
    is_hopper = problem.target.sm == 90
    block_n = 128 if is_hopper else 64
    if _key_bytes(problem) > 128:
        block_n //= 2
    return _prefill(64, block_n, warps=4, stages=3 if is_hopper else 2, programs=2)
