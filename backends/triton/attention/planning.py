"""Which launches make up a call of paged attention."""

from typing import Any, NamedTuple

import torch

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.triton.attention import tiles as attention_tiles
from lowprec.backends.triton.attention.kernel import attention_kernel
from lowprec.backends.triton.attention.merge import merge_kernel
from lowprec.backends.triton.attention.pages import Pages, pages_of
from lowprec.backends.triton.attention.scheduler import Shape
from lowprec.backends.triton.attention.steps import Outputs, Query
from lowprec.backends.triton.attention.tiles import Tile
from lowprec.backends.triton.launch import launch
from lowprec.backends.triton.support import prefills_in_gluon
from lowprec.formats import FNUZ, ceil_div, next_power_of_2
from lowprec.interfaces import AttentionProblem, Cache, Sequences

_MERGED_VALUES = 4096
_MOST_MERGED_CHUNKS = 256
# A program reads all the lengths at once. More sequences than this fill the chip unsplit.
_SCANNED = (32, 256, 1024)


class Stage(NamedTuple):
    """The launch that takes one kind of sequence."""

    tile: Tile
    kernel: Any
    leaves: int


def _is_aligned(pages: Pages, size: int) -> bool:
    """Whether each row is made of aligned items of `size` bytes."""
    offsets = pages.codes.data_ptr() | pages.page | pages.slot | pages.head | pages.codes.shape[3]
    return pages.column == 1 and offsets % size == 0


class Attention:
    """Thin tiles take the sequences that fit in one, and wide tiles the rest. Both split long contexts."""

    def __init__(self, problem: AttentionProblem) -> None:
        self.problem, self.group = problem, problem.heads // problem.kv_heads
        self.thin = Stage(attention_tiles.thin_tile(problem), attention_kernel, 0)
        self.wide = Stage(attention_tiles.wide_tile(problem), attention_kernel, self.thin.tile.rows)
        self.aligned_wide = self.wide
        if prefills_in_gluon(problem):
            from lowprec.backends.triton.attention.prefill_sm90 import prefill_kernel

            self.aligned_wide = Stage(attention_tiles.gluon_tile(problem), prefill_kernel, self.wide.leaves)
        self.uses_fp8_unit = problem.fp8_products and problem.cache_dtype == problem.target.fp8_unit

    def __call__(
        self, query: torch.Tensor, cache: Cache, sequences: Sequences, softmax_scale: float
    ) -> torch.Tensor:
        query, (tables, kv_lens, starts) = adjacent(query), sequences
        if starts is None and self.group > self.thin.tile.rows:
            starts = torch.arange(len(query) + 1, device=query.device)
        sequences = Sequences(
            adjacent(tables), kv_lens.contiguous(), starts if starts is None else starts.contiguous()
        )
        inputs = (
            Query._make((query, *query.stride()[:2], softmax_scale)),
            *pages_of(cache, self.uses_fp8_unit),
        )
        # Tokens past the last sequence belong to no tile.
        out = query.new_empty(query.shape) if starts is None else query.new_zeros(query.shape)
        self._launch(self.thin, len(kv_lens), inputs, sequences, out)
        if starts is not None and len(query) * self.group > self.wide.leaves:
            wide = self.aligned_wide if all(_is_aligned(pages, 16) for pages in inputs[1:]) else self.wide
            tiles = len(query) * self.group // wide.tile.rows + len(kv_lens)
            self._launch(wide, tiles, inputs, sequences, out)
        return out

    def _shape(self, stage: Stage, is_decode: bool, scanned: int) -> Shape:
        problem, tile = self.problem, stage.tile
        return Shape(
            kv_heads=problem.kv_heads,
            group=self.group,
            head_size=problem.head_size,
            width=attention_tiles.width(problem),
            page=problem.page_size,
            causal=problem.causal and not is_decode,
            window=problem.window,
            fnuz=problem.cache_dtype == FNUZ,
            fp8_products=problem.fp8_products,
            rows=tile.rows,
            kept=self.group if is_decode else tile.rows,
            keys=tile.keys,
            least_chunk=tile.least_chunk,
            leaves=stage.leaves,
            scanned=scanned,
        )

    def _launch(self, stage: Stage, tiles: int, inputs: Any, sequences: Sequences, out: torch.Tensor) -> None:
        problem, tile, (tables, kv_lens, starts) = self.problem, stage.tile, sequences
        capacity = tables.shape[1] * problem.page_size
        room = max(tile.programs * problem.target.processors // problem.kv_heads, 1)
        most = max(min(capacity, (problem.window or capacity) + tile.rows + 16) // tile.least_chunk, 1)
        scanned = 0 if stage.leaves or most == 1 else next((size for size in _SCANNED if tiles <= size), 0)
        usual = max(min(room // tiles, most), 1)
        splits, slots = (room, min(room + tiles, (most + 1) * tiles)) if scanned else (usual, usual * tiles)
        shape, parts, log_sums = self._shape(stage, starts is None, scanned), None, None
        if slots > tiles:
            log_sums = out.new_empty(slots * problem.kv_heads * shape.kept, dtype=torch.float32)
            parts = log_sums.new_empty(len(log_sums), problem.head_size)
        outputs = Outputs._make((out, parts, log_sums))
        batch = (kv_lens, starts, len(kv_lens), len(out), capacity, splits)
        paired = tile.paired and all(_is_aligned(pages, 2) for pages in inputs[1:])
        launch(
            stage.kernel,
            (slots * problem.kv_heads,),
            problem.target,
            *(tables, tables.stride(0), *inputs, outputs, *batch, shape, paired),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if slots > tiles:
            chunks = min(max(next_power_of_2(usual), 4), _MOST_MERGED_CHUNKS)
            columns, lines = min(shape.width, _MERGED_VALUES // chunks), problem.kv_heads * shape.kept
            height = min(_MERGED_VALUES // (chunks * columns), next_power_of_2(lines))
            grid = (tiles, ceil_div(lines, height) * ceil_div(problem.head_size, columns))
            launch(
                merge_kernel,
                grid,
                problem.target,
                *batch,
                outputs,
                shape,
                chunks,
                height,
                columns,
                num_stages=1,
            )
