"""How a product is cut into blocks: by a model of its time, whose constants were fitted on an H100."""

import itertools
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

from lowprec.formats import NVFP4_BLOCK, Format, ceil_div
from lowprec.interfaces import MMProblem

DEPTH = 128
LARGEST_CLUSTER = 4
_TOKENS = (256, 128, 64, 32, 16)  # the first of two equal tiles wins
_UNIT_ROWS = 64
_FEWEST_TOKENS_SHARED = {1: 0, 2: 32, 4: 128}
# For all slices together. With more, shared memory would hold just two stages for each.
_MOST_TOKENS_BY_FP8_WEIGHTS = 128
_WIDTHS = range(32, 129, 16)
# As (splits, token sharers, weight sharers).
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

# Microseconds.
_PER_CACHE_BYTE, _PER_MEMORY_BYTE, _PER_SHARER = 1.25e-7, 3.3e-7, 0.03
_PER_START, _PER_TURN, _PER_SUM, _PER_SPLIT_SUM = 3.2, 1.5, 2.5e-5, 1e-4


class Source(Enum):
    """The kernels, by their files."""

    FP8 = "mm_fp8.cu"
    FP8_WEIGHTS = "mm_fp8_weights.cu"
    NVFP4 = "mm_nvfp4.cu"

    @classmethod
    def of(cls, problem: MMProblem) -> "Source":
        if problem.format is Format.NVFP4:
            return cls.NVFP4
        return cls.FP8_WEIGHTS if problem.a.format is None else cls.FP8


class Tile(NamedTuple):
    """block.cuh says what the fields mean."""

    tokens: int
    channels: int
    down: int
    across: int
    slices: int
    splits: int = 1
    token_sharers: int = 1
    weight_sharers: int = 1
    persists: bool = False

    @property
    def cluster(self) -> int:
        return self.splits * self.token_sharers * self.weight_sharers

    def _clusters_down(self, m: int) -> int:
        return ceil_div(m, self.tokens * self.weight_sharers)

    def blocks(self, m: int, n: int) -> int:
        return self._clusters_down(m) * ceil_div(n, self.channels * self.token_sharers) * self.cluster

    def tokens_copied(self, m: int) -> int:
        """By each block, when the rows are divided evenly."""
        return ceil_div(m, self._clusters_down(m) * self.weight_sharers * self.token_sharers)


def _fp8_shapes(tokens: int) -> Iterator[tuple[int, int, int, int]]:
    """Two warpgroups divide the steps or the tokens, or else the channels."""
    for width in _WIDTHS:
        yield (width, 1, 1, 2) if tokens <= _UNIT_ROWS else (width, 2, 1, 1)
        if tokens <= 2 * _UNIT_ROWS and width >= _UNIT_ROWS:
            yield 2 * width, 1, 2, 1


def _decoded_shapes(tokens: int) -> Iterator[tuple[int, int, int, int]]:
    """A warpgroup has 64 channels. Only two have the registers for 256 tokens."""
    if tokens < max(_TOKENS):
        yield _UNIT_ROWS, 1, 1, 2
    for across in (2,) if tokens == max(_TOKENS) else (2, 3, 4):
        yield _UNIT_ROWS * across, 1, across, 1


def _is_worthwhile(tile: Tile, source: Source, rows: int) -> bool:
    if tile.tokens < _FEWEST_TOKENS_SHARED[tile.token_sharers]:
        return False
    if tile.weight_sharers > 1 and (source is Source.NVFP4 or rows <= tile.tokens):
        return False
    if source is Source.FP8:
        return tile.tokens + tile.channels >= _UNIT_ROWS
    return source is Source.NVFP4 or tile.tokens * tile.slices <= _MOST_TOKENS_BY_FP8_WEIGHTS


def candidates(source: Source, rows: int) -> Iterator[Tile]:
    shapes = _fp8_shapes if source is Source.FP8 else _decoded_shapes
    for tokens in _TOKENS:
        if not min(rows, _UNIT_ROWS) <= tokens <= max(rows, min(_TOKENS)):
            continue
        for shape, cluster in itertools.product(shapes(tokens), _CLUSTERS):
            tile = Tile(tokens, *shape, *cluster)
            if _is_worthwhile(tile, source, rows):
                # Parts of K are added where the stages were, so they leave no ring to run on.
                yield tile._replace(persists=source is not Source.FP8 and tile.splits == tile.slices == 1)


def _arithmetic(source: Source, tile: Tile) -> float:
    """Of one step."""
    if source is Source.FP8:
        rows = max(tile.tokens, _UNIT_ROWS)
        return 0.014 + 2e-5 * rows * tile.channels + 1.4e-4 * rows * tile.across
    return 0.065 + 2.7e-5 * tile.tokens * tile.channels + 1.3e-3 * tile.channels


def _microseconds(problem: MMProblem, tile: Tile, at_once: int) -> float:
    m, source = problem.row_bucket, Source.of(problem)
    token_bytes = DEPTH * tile.tokens * (1 if source is Source.FP8 else 2)
    weight_bytes = DEPTH * tile.channels * (0.5 + 1 / NVFP4_BLOCK if source is Source.NVFP4 else 1)
    blocks = tile.blocks(m, problem.n)
    waves = ceil_div(blocks, at_once)
    loaded = token_bytes / tile.token_sharers + weight_bytes / tile.weight_sharers
    cache = blocks / waves * loaded * _PER_CACHE_BYTE
    memory = blocks / waves * weight_bytes / ceil_div(m, tile.tokens) * _PER_MEMORY_BYTE
    loader = _PER_SHARER * tile.token_sharers * tile.weight_sharers
    # The slowest sets the pace, and one that comes close slows it further.
    step = sum(time**4 for time in (_arithmetic(source, tile), loader, cache, memory)) ** 0.25
    ending = tile.tokens * tile.channels * (_PER_SUM * tile.slices + _PER_SPLIT_SUM * (tile.splits > 1))
    starts = _PER_START + (waves - 1) * (_PER_TURN if tile.persists else _PER_START)
    return starts + waves * (ceil_div(problem.k, DEPTH * tile.splits) * step + ending)


def choose_tile(problem: MMProblem, blocks_at_once: Mapping[int, int]) -> Tile:
    """`blocks_at_once` has the count that the device runs side by side, for each size of cluster."""
    tiles = candidates(Source.of(problem), problem.row_bucket)
    return min(
        (tile for tile in tiles if blocks_at_once[tile.cluster]),
        key=lambda tile: _microseconds(problem, tile, blocks_at_once[tile.cluster]),
    )
