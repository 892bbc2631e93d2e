"""How a GEMM is cut into programs. Chosen by rule from the problem, never by timing.

The rules here were fitted on an H100. Ampere and Ada get them too, within their shared memory, and so do
Blackwell's GEMMs of a few rows. The other tiles are in chip_tiles.py.
"""

import math
from typing import NamedTuple

import torch

from lowprec.backends.triton.gemm.chip_tiles import ChipTiles, Kind, tiles_of
from lowprec.formats import Format, ceil_div
from lowprec.formats.layouts import PREPARED
from lowprec.interfaces import MMProblem, in_last_bucket
from lowprec.platform import Target

SMALLEST_BLOCK_K = 32
_BLOCK_K = 128
BLOCK_KS = (SMALLEST_BLOCK_K, 64, _BLOCK_K)
_DEEPEST_STEP = 512
_FEWEST_ROWS = 16
# The share of the SMs that a large tile must keep busy.
_FULL_ENOUGH = 0.8
_SLICES = 4
_MOST_SPLITS = 8
_FEWEST_STEPS = 4
_MOST_ROWS_SLICED = {"nvfp4": 8, "mx": 8, "fp8": 16}


class Tile(NamedTuple):
    block_m: int  # rows of a
    block_n: int  # rows of w
    block_k: int  # columns of one slice in one step
    slices: int  # parts of K that the warps of one program sum side by side
    split_k: int  # parts of K that go to different programs
    warps: int
    stages: int
    fp8_mma: bool = False


def _count(problem: MMProblem, tokens: int, channels: int) -> int:
    return problem.batch_bucket * ceil_div(problem.row_bucket, tokens) * ceil_div(problem.n, channels)


def _scales_each_step(problem: MMProblem) -> bool:
    """FP8's group scales are applied to each step's sum. NVFP4's and MX's are decoded with the weight."""
    return problem.w.family == "fp8" and bool(problem.a.group_size or problem.w.group_size)


def _sliced(problem: MMProblem, depth: int) -> Tile:
    """For a few rows: programs thin enough to fill the chip in one launch, with no partial sums in memory."""
    tokens = problem.row_bucket
    channels = 32 if tokens == 16 and problem.a.format is None else 16
    on_each_sm = _count(problem, tokens, channels) / problem.target.num_sms
    if tokens > 2:
        crowded = on_each_sm > 2
    else:
        # MXFP8 has the most to decode, which more resident programs hide.
        crowded = on_each_sm > 8 and problem.w.format is Format.MXFP8
    return Tile(tokens, channels, depth, _SLICES, 1, _SLICES, 3 if crowded else 4)


def _split(problem: MMProblem, tile: Tile, resident: int) -> Tile:
    """Split K for as long as all the programs run at once, `resident` on each SM."""
    # The parts are indexed in 32 bits, which the last bucket could pass.
    if problem.batched or in_last_bucket(problem.row_bucket):
        return tile
    room = resident * problem.target.num_sms // _count(problem, tile.block_m, tile.block_n)
    limit = max(min(room, problem.k // (_FEWEST_STEPS * tile.block_k), _MOST_SPLITS), 1)
    return tile._replace(split_k=1 << (limit.bit_length() - 1))


def _from_table(problem: MMProblem, table: ChipTiles, kind: Kind, least_rows: int = _FEWEST_ROWS) -> Tile:
    *large, last = table.shapes[kind]
    rows = max(problem.row_bucket, least_rows)
    fills = (
        shape
        for shape in large
        if shape.block_m <= rows and _count(problem, *shape[:2]) >= _FULL_ENOUGH * problem.target.num_sms
    )
    tokens, channels, depth, warps, stages = shape = next(fills, last)
    depth = min(depth, deepest_step(problem))
    tile = Tile(min(tokens, rows), channels, depth, 1, 1, warps, stages, kind in (Kind.FP8, Kind.FP8_GROUPS))
    return _split(problem, tile, table.resident) if shape is last else tile


def fewest_block_scaled_rows(target: Target) -> int:
    """On either side of a tile."""
    return 32 if target.vendor == "amd" else 128


def block_scaled_tile(problem: MMProblem) -> Tile:
    table = tiles_of(problem.target)
    assert table is not None
    return _from_table(problem, table, Kind.BLOCK_SCALED, fewest_block_scaled_rows(problem.target))


def _for_fp8_mma(problem: MMProblem, depth: int) -> Tile:
    tokens = min(max(problem.row_bucket, 16), 64)
    grouped = _scales_each_step(problem)
    if problem.row_bucket > 256 and not grouped:
        return Tile(128, 128, depth, 1, 1, 8, 4, fp8_mma=True)
    stages = 4 if grouped or problem.row_bucket > 64 else 6
    return _split(problem, Tile(tokens, 64, depth, 1, 1, 4, stages, fp8_mma=True), resident=1)


def _for_16_bit_mma(problem: MMProblem, depth: int) -> Tile:
    # Only Hopper's large tiles were measured. Extra parts of an operand or of a sum need the registers.
    most_tokens = 256 if problem.target.sm == 90 else 128
    if _scales_each_step(problem) or problem.a.dtype.itemsize != 2:
        most_tokens = 64
    tokens = min(max(problem.row_bucket, 16), most_tokens)
    if _count(problem, tokens, 128) >= (0.7 if tokens == 256 else 1.4) * problem.target.num_sms:
        return Tile(tokens, 128, depth, 1, 1, 4 if tokens == 16 else 8, 4 if tokens <= 32 else 3)
    tile = Tile(min(tokens, 128), 64, depth, 1, 1, 4, 4 if tokens <= 32 else 3)
    return _split(problem, tile, resident=3 if tokens <= 64 else 2)


def _quantizing(problem: MMProblem, depth: int, fp8_mma: bool) -> Tile:
    """For a batch of short GEMMs that quantize their input: the largest tile that fills the chip."""
    rows = problem.row_bucket
    one_step = problem.k <= depth
    stages = 1 if one_step else 3
    if problem.target.vendor != "amd" and rows <= 8:
        if rows <= 2 and problem.k >= _SLICES * depth:
            return Tile(rows, 32, depth, _SLICES, 1, _SLICES, 2)
        return Tile(8, 64, depth, 1, 1, 4, stages, fp8_mma)
    sizes = [(64, 128, 8), (32, 128, 4), (16, 128, 4)] if one_step else [(64, 128, 4), (32, 128, 4)]
    fits = (
        size
        for size in sizes
        if size[0] <= max(rows, 16) and _count(problem, *size[:2]) >= 0.9 * problem.target.num_sms
    )
    tokens, channels, warps = next(fits, (16, 32, 2) if one_step else (16, 64, 4))
    if problem.target.vendor == "amd":
        # Its compiler pipelines through registers, and a CDNA wave is two warps wide.
        stages = 2
        warps = 4 if problem.target.warp_size == 64 else 8
    return Tile(tokens, channels, depth, 1, 1, warps, stages, fp8_mma)


def _shared_bytes(problem: MMProblem, tile: Tile) -> float:
    span = tile.slices * tile.block_k
    a_bytes = problem.a.dtype.itemsize
    if problem.quantize and problem.a.format is Format.FP8_GROUP:
        a_bytes = problem.quantize.dtype.itemsize
    w_bytes = problem.w.spec.packed_bytes_per_value
    loads = tile.stages * span * (tile.block_m * a_bytes + tile.block_n * w_bytes)
    if tile.fp8_mma:
        return loads + (span * tile.block_m if problem.quantize else 0)
    if problem.target.sm == 90 and problem.w.layout == PREPARED and a_bytes == 2:
        return loads
    # Decoded operands may pass through shared memory too; float32 does so in three parts.
    return loads + 2 * span * (tile.block_n + tile.block_m * {1: 1, 2: 0, 4: 3}[a_bytes])


def _fitted(problem: MMProblem, tile: Tile, least_depth: int) -> Tile:
    while _shared_bytes(problem, tile) > problem.target.shared_memory:
        if tile.stages > 3 or (tile.stages > 2 and tile.block_k <= least_depth):
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.block_k > least_depth:
            tile = tile._replace(block_k=tile.block_k // 2)
        elif tile.block_m == 1 or (tile.block_m <= 16 and tile.block_n > 32):
            tile = tile._replace(block_n=tile.block_n // 2)
        else:
            tile = tile._replace(block_m=tile.block_m // 2)
    return tile


def deepest_step(problem: MMProblem) -> int:
    """A step must not cross from one scale group into the next."""
    if not _scales_each_step(problem):
        return _DEEPEST_STEP
    return math.gcd(_BLOCK_K, problem.a.group_size or 0, problem.w.group_size or 0)


def uses_fp8_mma(problem: MMProblem) -> bool:
    precise_enough = problem.out_dtype.itemsize == 2 or not problem.target.fp8_sums_are_coarse
    return problem.a.dtype == problem.w.dtype == problem.target.fp8_mma_dtype and precise_enough


def _kind(problem: MMProblem) -> Kind:
    if uses_fp8_mma(problem):
        return Kind.FP8_GROUPS if _scales_each_step(problem) else Kind.FP8
    in_parts = _scales_each_step(problem) or problem.a.dtype.itemsize != 2
    return Kind.DECODED_IN_PARTS if in_parts else Kind.DECODED


def choose_tile(problem: MMProblem) -> Tile:
    return tile_by_rules(problem, tiles_of(problem.target))


def tile_by_rules(problem: MMProblem, table: ChipTiles | None) -> Tile:
    """From a chip's table or, with none, by Hopper's rules."""
    target = problem.target
    if problem.w.family == "mx" and problem.a.dtype == torch.float16:
        # Beside bfloat16 weights it is cut into parts, as float32 is.
        problem = problem._replace(a=problem.a._replace(dtype=torch.float32))
    depth = min(deepest_step(problem), _BLOCK_K)
    fp8_mma = uses_fp8_mma(problem)
    if problem.quantize is not None and problem.a.format is Format.FP8_GROUP:
        # A step that quantizes must stay one whole group deep.
        return _fitted(problem, _quantizing(problem, depth, fp8_mma), least_depth=depth)
    if target.vendor != "amd" and problem.row_bucket <= _MOST_ROWS_SLICED[str(problem.w.family)]:
        tile = _sliced(problem, depth)
    elif table is not None:
        return _from_table(problem, table, _kind(problem))
    elif fp8_mma:
        tile = _for_fp8_mma(problem, depth)
    else:
        tile = _for_16_bit_mma(problem, depth)
    return _fitted(problem, tile, least_depth=64)
