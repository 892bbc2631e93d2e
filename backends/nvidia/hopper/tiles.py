"""How a GEMM is cut into CTAs: by a model of its time, whose constants were fitted on Hopper."""

import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from lowprec.formats import FN, Format, ceil_div
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.interfaces import MMProblem, Operand

BLOCK_K = 128
LARGEST_CLUSTER = 4
TMA_ALIGNMENT = 16  # of a row, and of a box, in bytes
_BLOCK_MS = (256, 128, 64, 32, 16)  # the first of two equal tiles wins
MMA_N = 8  # 4-bit weights multiply so few tokens by mma.sync
_WGMMA_M = 64
_WGMMA_NS = range(32, 129, 16)
_MIN_BLOCK_M_BY_MULTICAST_A = {1: 0, 2: 32, 4: 128}
# For all warpgroups along K together. With more, shared memory would hold just two stages for each.
_MAX_W8A16_TOKENS = 128
_FEWEST_PERSISTENT_W8A8_ROWS = 256
_FEWEST_ROWS_RECODED = 1024
_FULL_ENOUGH = 0.8
# As (split_k, multicast_a, multicast_b).
_CLUSTERS = (
    (1, 1, 1),
    (2, 1, 1),
    (3, 1, 1),
    (4, 1, 1),
    (1, 2, 1),
    (2, 2, 1),
    (1, 4, 1),
    (1, 1, 2),
    (1, 2, 2),
)

# The model's constants are in microseconds. These are for one step of the mainloop.
_PER_SM_BYTE = 6.5e-6
_PER_L2_BYTE = 5.6e-8
_PER_DRAM_BYTE = 3.5e-7
_W8A8_PER_STEP = 0.05
_W8A8_PER_OUTPUT = 2.1e-5
_W8A8_PER_WARPGROUP_ROW = 1.3e-4
_W8A8_PERSISTENT_SHARE = 0.83
_TALL_BLOCK_SCALED_SHARE = 1.044
_WEIGHT_ONLY_WAITS = 0.088
_WEIGHT_ONLY_PER_OUTPUT = 1.7e-5
_PER_FP4_CHANNEL = 1.7e-3
_PER_FP8_CHANNEL = 1.4e-3
# With the most tokens, the tensor cores set the pace.
_TALL_WEIGHT_ONLY_SHARE = 1.17
_W4A8_SHARE = 1.1
# And these for one tile.
_PER_CTA_START = 1.7
_PER_MULTICAST_CTA = 0.38
_PER_SPLIT = 0.32
_PER_PERSISTENT_TILE = 0.19
_EPILOGUE_PER_OUTPUT = 1.6e-5
_SPLIT_K_PER_OUTPUT = 6.4e-5
# The slowest resource sets a step's pace, and one that comes close slows it further: a p-norm.
_OVERLAP_NORM = 4


def _is_w4a8(problem: MMProblem) -> bool:
    a = problem.a
    w = problem.w
    return (a.format, a.dtype, w.format, w.layout) == (Format.FP8_TOKEN, FN, Format.MXFP4, PREPARED)


def recodes_weight(problem: MMProblem) -> bool:
    """With many rows, MXFP4 is recoded as FP8 for the FP8 tensor cores, which are twice as fast."""
    rows = problem.tiled_like[0] if problem.tiled_like else problem.row_bucket
    return _is_w4a8(problem) and rows >= _FEWEST_ROWS_RECODED


def as_multiplied(problem: MMProblem) -> MMProblem:
    return problem._replace(w=Operand(Format.FP8_TOKEN, FN, LINEAR)) if recodes_weight(problem) else problem


class Source(Enum):
    """The kernels, by their files in csrc/."""

    W8A8 = "gemm_fp8_w8a8.cu"
    W8A16 = "gemm_fp8_w8a16.cu"
    NVFP4 = "gemm_nvfp4_w4a16.cu"
    MXFP4 = "gemm_mxfp4.cu"
    MXFP8 = "gemm_mxfp8_w8a16.cu"

    @classmethod
    def of(cls, problem: MMProblem) -> "Source":
        if recodes_weight(problem):
            return cls.W8A8
        fp8 = cls.W8A16 if problem.a.format is None else cls.W8A8
        mx = cls.MXFP4 if problem.w.format is Format.MXFP4 else cls.MXFP8
        by_family: dict[str | None, Source] = {"fp8": fp8, "nvfp4": cls.NVFP4, "mx": mx}
        return by_family[problem.w.family]

    @property
    def is_fp4(self) -> bool:
        return self in (Source.NVFP4, Source.MXFP4)

    @property
    def has_block_scales(self) -> bool:
        """Such a kernel decodes the scales with the codes. Its input is 16-bit, or see `decodes_to_fp8`."""
        return self.is_fp4 or self is Source.MXFP8


class Tile(NamedTuple):
    """In upper case, the fields are the kernels' macros. csrc/cta.cuh says what they mean."""

    block_m: int
    block_n: int
    warpgroups_m: int = 1
    warpgroups_n: int = 1
    warpgroups_k: int = 1
    split_k: int = 1
    multicast_a: int = 1
    multicast_b: int = 1
    persistent: bool = False

    @property
    def cluster(self) -> int:
        return self.split_k * self.multicast_a * self.multicast_b

    def clusters_m(self, m: int) -> int:
        return ceil_div(m, self.block_m * self.multicast_b)

    def ctas(self, m: int, n: int) -> int:
        return self.clusters_m(m) * ceil_div(n, self.block_n * self.multicast_a) * self.cluster

    def tma_rows(self, m: int) -> int:
        """The rows of A that each CTA loads, when they are divided evenly."""
        return ceil_div(m, self.clusters_m(m) * self.multicast_b * self.multicast_a)


def decodes_to_fp8(problem: MMProblem, tile: Tile) -> bool:
    """That takes more instructions than 16 bits do, so only the tallest tile gains. Multicast slows it."""
    return _is_w4a8(problem) and tile.block_m == max(_BLOCK_MS) and tile.multicast_a == 1


def _w8a8_shapes(block_m: int) -> Iterator[Tile]:
    """Two consumer warpgroups divide K or M, or else N."""
    for wgmma_n in _WGMMA_NS:
        if block_m <= _WGMMA_M:
            yield Tile(block_m, wgmma_n, warpgroups_k=2)
        else:
            yield Tile(block_m, wgmma_n, warpgroups_m=2)
        if block_m <= 2 * _WGMMA_M and wgmma_n >= _WGMMA_M:
            yield Tile(block_m, 2 * wgmma_n, warpgroups_n=2)


def _weight_only_shapes(block_m: int) -> Iterator[Tile]:
    """A warpgroup has 64 channels. Only two have the registers for 256 tokens."""
    if block_m == MMA_N:
        # Only other warps hide a warp's waits, so it takes four warpgroups to keep an SM busy.
        yield Tile(block_m, _WGMMA_M, warpgroups_k=4)
        yield Tile(block_m, 2 * _WGMMA_M, warpgroups_n=2, warpgroups_k=2)
    elif block_m < max(_BLOCK_MS):
        yield Tile(block_m, _WGMMA_M, warpgroups_k=2)
    for warpgroups_n in (2,) if block_m == max(_BLOCK_MS) else (2, 3, 4):
        yield Tile(block_m, _WGMMA_M * warpgroups_n, warpgroups_n=warpgroups_n)


def _is_worthwhile(tile: Tile, source: Source, m: int) -> bool:
    if tile.block_m < _MIN_BLOCK_M_BY_MULTICAST_A[tile.multicast_a]:
        return False
    if tile.multicast_b > 1 and (source.has_block_scales or m <= tile.block_m):
        return False
    if source is Source.W8A8:
        return tile.block_m + tile.block_n >= _WGMMA_M
    return source.is_fp4 or tile.block_m * tile.warpgroups_k <= _MAX_W8A16_TOKENS


def _stores_by_tma(tile: Tile, m: int, n: int) -> bool:
    """Whether an FP8 tile also has a persistent form, whose results leave in 16-byte aligned rows."""
    is_fastest = (tile.block_m, tile.block_n, tile.split_k) == (128, 256, 1) and tile.cluster <= 2
    return is_fastest and m >= _FEWEST_PERSISTENT_W8A8_ROWS and n % 8 == 0


def _block_ms(source: Source, m: int) -> list[int]:
    if source.is_fp4 and m <= MMA_N:
        return [MMA_N]
    return [each for each in _BLOCK_MS if min(m, _WGMMA_M) <= each <= max(m, min(_BLOCK_MS))]


def candidates(source: Source, m: int, n: int) -> Iterator[Tile]:
    shapes = _w8a8_shapes if source is Source.W8A8 else _weight_only_shapes
    for block_m in _block_ms(source, m):
        for shape, (split_k, multicast_a, multicast_b) in itertools.product(shapes(block_m), _CLUSTERS):
            # Parts of K are added where the stages were, so they leave no pipeline to run on.
            persistent = source is not Source.W8A8 and split_k == shape.warpgroups_k == 1
            tile = shape._replace(
                split_k=split_k, multicast_a=multicast_a, multicast_b=multicast_b, persistent=persistent
            )
            if _is_worthwhile(tile, source, m):
                yield tile
                if source is Source.W8A8 and _stores_by_tma(tile, m, n):
                    yield tile._replace(persistent=True)


def _compute_time(problem: MMProblem, tile: Tile) -> float:
    """Of one step."""
    source = Source.of(problem)
    if source is Source.W8A8:
        rows = max(tile.block_m, _WGMMA_M)
        wgmma = _W8A8_PER_STEP + _W8A8_PER_OUTPUT * rows * tile.block_n
        step = wgmma + _W8A8_PER_WARPGROUP_ROW * rows * tile.warpgroups_n
        if problem.w.format is Format.FP8_BLOCK and rows == max(_BLOCK_MS):
            step *= _TALL_BLOCK_SCALED_SHARE
        return step * _W8A8_PERSISTENT_SHARE if tile.persistent else step
    # With few warpgroups, a step's waits show.
    waits = _WEIGHT_ONLY_WAITS / tile.warpgroups_k
    per_channel = _PER_FP4_CHANNEL if source.is_fp4 else _PER_FP8_CHANNEL
    return waits + (per_channel + _WEIGHT_ONLY_PER_OUTPUT * tile.block_m) * tile.block_n


def _microseconds(problem: MMProblem, tile: Tile, resident_ctas: int) -> float:
    m = problem.row_bucket
    source = Source.of(problem)
    ctas = tile.ctas(m, problem.n)
    waves = ceil_div(ctas, resident_ctas)

    is_w4a8 = decodes_to_fp8(problem, tile)
    a_bytes = BLOCK_K * tile.block_m * (1 if source is Source.W8A8 or is_w4a8 else 2)
    b_bytes = BLOCK_K * tile.block_n * problem.w.spec.packed_bytes_per_value
    loaded_bytes = a_bytes / tile.multicast_a + b_bytes / tile.multicast_b
    l2 = ctas / waves * loaded_bytes * _PER_L2_BYTE
    # Clusters that read the same weights do not all find them in L2.
    reads = math.sqrt(tile.clusters_m(m))
    dram = ctas / waves * b_bytes / ceil_div(m, tile.block_m) * reads * _PER_DRAM_BYTE
    resources = (_compute_time(problem, tile), (a_bytes + b_bytes) * _PER_SM_BYTE, l2, dram)
    step = sum(time**_OVERLAP_NORM for time in resources) ** (1 / _OVERLAP_NORM)
    if source is not Source.W8A8 and tile.block_m == max(_BLOCK_MS):
        step *= _W4A8_SHARE if is_w4a8 else _TALL_WEIGHT_ONLY_SHARE

    per_output = _EPILOGUE_PER_OUTPUT * tile.warpgroups_k + _SPLIT_K_PER_OUTPUT * (tile.split_k > 1)
    epilogue = tile.block_m * tile.block_n * per_output
    epilogue += _PER_SPLIT * (tile.split_k - 1)
    starts = _PER_CTA_START + (waves - 1) * (_PER_PERSISTENT_TILE if tile.persistent else _PER_CTA_START)
    starts += _PER_MULTICAST_CTA * (tile.multicast_a * tile.multicast_b - 1)
    return starts + waves * (ceil_div(problem.k, BLOCK_K * tile.split_k) * step + epilogue)


def ranked_tiles(problem: MMProblem, resident_ctas: Mapping[int, int]) -> list[Tile]:
    """Fastest first. `resident_ctas` has the count that run side by side, for each size of cluster."""
    tiles = candidates(Source.of(problem), problem.row_bucket, problem.n)
    return sorted(
        (tile for tile in tiles if resident_ctas[tile.cluster]),
        key=lambda tile: _microseconds(problem, tile, resident_ctas[tile.cluster]),
    )


def choose_tile(problem: MMProblem, resident_ctas: Mapping[int, int]) -> Tile:
    return ranked_tiles(problem, resident_ctas)[0]


def fills_chip(problem: MMProblem) -> bool:
    """Whether one wave keeps most SMs busy, and applies any gate. Only the GPU knows of larger clusters."""
    sms = problem.target.num_sms
    tile = choose_tile(problem, {1: sms, 2: sms, 3: 0, 4: 0})
    share = tile.ctas(problem.row_bucket, problem.n) / sms
    return _FULL_ENOUGH <= share <= 1 and (tile.persistent or not problem.gate)
