"""Which launches make up a call of paged attention."""

from typing import NamedTuple

import torch

from lowprec.backends.common.contiguity import adjacent
from lowprec.backends.triton.attention.kernel import attention_kernel
from lowprec.backends.triton.attention.launches import KernelCall, Launches, TritonPlan
from lowprec.backends.triton.attention.merge import merge_kernel
from lowprec.backends.triton.attention.pages import Pages, pages_of
from lowprec.backends.triton.attention.scheduler import Batch, Shape
from lowprec.backends.triton.attention.steps import Outputs, Query
from lowprec.backends.triton.attention.tiles import Tile, decode_tile, padded_sizes, prefill_tile
from lowprec.backends.triton.attention.unowned import clearing
from lowprec.formats import FNUZ, ceil_div, next_power_of_2
from lowprec.interfaces import AttentionProblem, Cache, Sequences
from lowprec.interfaces.attention import tensors_of

_MERGED_BY_A_WARP = 1024
# Summing across warps goes through shared memory, which takes several times as long.
_MOST_CHUNKS_FOR_ONE_WARP = 32
_MAX_MERGED_CHUNKS = 256
# A program reads all the lengths at once. More sequences than this fill the chip unsplit.
_BALANCED_SEQUENCES = (32, 256, 1024)


class Phase(NamedTuple):
    """The launch that takes one kind of sequence."""

    tile: Tile
    is_prefill: bool
    call: type[KernelCall] = KernelCall  # a subclass may give the same arguments to a kernel of its own


class Inputs(NamedTuple):
    query: Query
    k_cache: Pages
    v_cache: Pages
    sequences: Sequences

    def is_aligned(self, size: int) -> bool:
        """Whether each row of the caches is made of aligned items of `size` bytes."""
        for pages in (self.k_cache, self.v_cache):
            strides = pages.page_stride | pages.slot_stride | pages.head_stride
            if pages.column_stride != 1 or (pages.codes.data_ptr() | strides | pages.codes.shape[3]) % size:
                return False
        return True


class Split(NamedTuple):
    """How a launch's contexts are cut into chunks."""

    splits: int
    slots: int
    usual_chunks: int  # of a tile, if all are equally long
    max_balanced_sequences: int | None


class Attention(TritonPlan):
    """Decode tiles take the sequences that fit in one, and prefill tiles the rest."""

    def __init__(self, problem: AttentionProblem) -> None:
        super().__init__(problem.target)
        self.problem = problem
        self.group = problem.heads // problem.kv_heads
        self.decode_rows = decode_tile(problem).block_m
        self.has_native_fp8 = problem.fp8_products and problem.cache_dtype == problem.target.fp8_mma_dtype

    def launches(
        self,
        query: torch.Tensor,
        cache: Cache,
        sequences: Sequences,
        softmax_scale: float,
        sinks: torch.Tensor | None = None,
        softcap: float | None = None,
    ) -> Launches:
        query = adjacent(query)
        tables, kv_lens, starts = sequences
        if starts is not None:
            starts = starts.contiguous()
        elif self.group > self.decode_rows:
            starts = torch.arange(len(query) + 1, device=query.device)
        k_cache, v_cache = pages_of(cache, typed=self.has_native_fp8)
        inputs = Inputs(
            Query._make((query, query.stride(0), query.stride(1), softmax_scale, softcap)),
            k_cache,
            v_cache,
            Sequences(adjacent(tables), kv_lens.contiguous(), starts),
        )
        out = query.new_empty(*query.shape[:2], self.problem.value_head_size)
        lse = query.new_empty(query.shape[:2], dtype=torch.float32) if self.problem.returns_lse else None
        outputs = Outputs._make((out, None, None, None if sinks is None else sinks.contiguous(), lse))
        calls = [] if starts is None else [clearing(self.target, starts, out, lse)]
        rows = len(query) * self.group
        has_prefill = starts is not None and rows > self.decode_rows
        if len(kv_lens) > 1 or not has_prefill:
            calls += self._calls(self.decode(inputs), len(kv_lens), inputs, outputs)
        if has_prefill:
            prefill = self.prefill(inputs)
            # Each sequence after the first may start one more tile.
            tiles = ceil_div(rows, prefill.tile.block_m) + len(kv_lens) - 1
            calls += self._calls(prefill, tiles, inputs, outputs)
        read = (
            query,
            k_cache.codes,
            v_cache.codes,
            k_cache.scale,
            v_cache.scale,
            inputs.sequences,
            outputs.sinks,
        )
        result = out if lse is None else (out, lse)
        return Launches(calls, tensors_of(*read), result, is_bindable=starts is None and lse is None)

    def decode(self, inputs: Inputs) -> Phase:
        return Phase(decode_tile(self.problem), is_prefill=False)

    def prefill(self, inputs: Inputs) -> Phase:
        return Phase(prefill_tile(self.problem), is_prefill=True)

    def wave(self, tile: Tile) -> int:
        """How many slots run side by side."""
        return max(tile.programs_per_sm * self.problem.target.num_sms // self.problem.kv_heads, 1)

    def split(self, phase: Phase, tiles: int, capacity: int) -> Split:
        problem = self.problem
        tile = phase.tile
        room = self.wave(tile)
        longest = min(capacity, (problem.window or capacity) + tile.block_m + 16)
        max_chunks = max(longest // tile.min_chunk, 1)
        usual_chunks = max(min(room // tiles, max_chunks), 1)
        if phase.is_prefill or max_chunks == 1 or tiles > _BALANCED_SEQUENCES[-1]:
            return Split(usual_chunks, usual_chunks * tiles, usual_chunks, None)
        slots = min(room + tiles, (max_chunks + 1) * tiles)
        return Split(room, slots, usual_chunks, next(size for size in _BALANCED_SEQUENCES if tiles <= size))

    def _shape(self, phase: Phase, split: Split, has_one_token_each: bool) -> Shape:
        problem = self.problem
        tile = phase.tile
        block_d, block_v = padded_sizes(problem)
        return Shape(
            kv_heads=problem.kv_heads,
            group=self.group,
            head_size=problem.head_size,
            value_size=problem.value_head_size,
            page_size=problem.page_size,
            causal=problem.causal and not has_one_token_each,
            window=problem.window,
            fnuz=problem.cache_dtype == FNUZ,
            fp8_mma=problem.fp8_products,
            block_m=tile.block_m,
            block_n=tile.block_n,
            block_d=block_d,
            block_v=block_v,
            valid_rows=self.group if has_one_token_each else tile.block_m,
            min_chunk=tile.min_chunk,
            is_prefill=phase.is_prefill,
            min_query_rows=self.decode_rows + 1 if phase.is_prefill else 1,
            max_balanced_sequences=split.max_balanced_sequences,
        )

    def _calls(self, phase: Phase, tiles: int, inputs: Inputs, outputs: Outputs) -> list[KernelCall]:
        problem = self.problem
        tables, kv_lens, starts = inputs.sequences
        capacity = tables.shape[1] * problem.page_size
        split = self.split(phase, tiles, capacity)
        shape = self._shape(phase, split, has_one_token_each=starts is None)
        needs_merge = split.slots > tiles
        out = outputs.out
        if needs_merge:
            log_sums = out.new_empty(split.slots * problem.kv_heads * shape.valid_rows, dtype=torch.float32)
            parts = log_sums.new_empty(len(log_sums), shape.value_size)
            outputs = outputs._replace(parts=parts, log_sums=log_sums)
        batch = Batch._make((kv_lens, starts, len(kv_lens), len(out), capacity, split.splits))
        call = phase.call(
            attention_kernel,
            (split.slots * problem.kv_heads,),
            tables=tables,
            table_stride=tables.stride(0),
            query=inputs.query,
            k_cache=inputs.k_cache,
            v_cache=inputs.v_cache,
            outputs=outputs,
            **batch._asdict(),
            S=shape,
            PAIRED=phase.tile.paired and inputs.is_aligned(2),
            num_warps=phase.tile.warps,
            num_stages=phase.tile.stages,
        )
        return (
            [call, self._merge(tiles, split.usual_chunks, batch, outputs, shape)] if needs_merge else [call]
        )

    def _merge(
        self, tiles: int, usual_chunks: int, batch: Batch, outputs: Outputs, shape: Shape
    ) -> KernelCall:
        rows = shape.kv_heads * shape.valid_rows
        block_chunks = min(max(next_power_of_2(usual_chunks), 2), _MAX_MERGED_CHUNKS)
        warps = 1 if block_chunks <= _MOST_CHUNKS_FOR_ONE_WARP else 4
        values_a_chunk = warps * _MERGED_BY_A_WARP // block_chunks
        block_d = min(shape.block_v, values_a_chunk)
        block_m = min(values_a_chunk // block_d, next_power_of_2(rows))
        return KernelCall(
            merge_kernel,
            (tiles, ceil_div(rows, block_m) * ceil_div(shape.value_size, block_d)),
            **batch._asdict(),
            outputs=outputs,
            S=shape,
            BLOCK_CHUNKS=block_chunks,
            BLOCK_M=block_m,
            BLOCK_D=block_d,
            num_stages=1,
            num_warps=warps,
        )
