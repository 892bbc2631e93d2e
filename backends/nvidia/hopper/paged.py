"""Which sequences go to `hopper`'s attention kernels, and in which tiles."""

from lowprec.backends.nvidia.hopper.paged_calls import DecodeCall, PrefillCall
from lowprec.backends.nvidia.hopper.tiles import TMA_ALIGNMENT
from lowprec.backends.triton.attention.planning import Attention, Inputs, Phase, Split
from lowprec.backends.triton.attention.tiles import PREFILL_CHUNK, Tile, padded

_PREFILL_ROWS = 128
# Of the keys of one step, or of its values.
_CODES_A_STEP = 128 * 128
_MOST_KEYS = 128
# An SM holds two CTAs. With more bytes in flight, DRAM gives less.
_DECODE = Tile(block_m=16, block_n=16, warps=4, stages=2, programs_per_sm=8, min_chunk=64)
# For so many sequences that their chunks take several waves.
_CROWDED_DECODE = _DECODE._replace(min_chunk=512)
_MOST_CROWDED_CHUNKS = 8
# The share of a wave that keeps DRAM busy. An emptier one takes as long.
_BUSY_WAVE = 0.6
# What each chunk of a context adds to the time, as a share.
_CHUNK_COST = 0.01


def _is_aligned(inputs: Inputs) -> bool:
    query = inputs.query
    strides = (query.token_stride | query.head_stride) * query.data.itemsize
    return inputs.is_aligned(TMA_ALIGNMENT) and not (query.data.data_ptr() | strides) % TMA_ALIGNMENT


def _best_chunks(sequences: int, wave: int, most: int) -> int:
    """For each context, if all are equally long. `wave` counts the slots that run side by side."""

    def cost(chunks: int) -> float:
        slots = chunks * sequences
        idle = max(_BUSY_WAVE * wave - (slots % wave or wave), 0)
        return idle / slots + _CHUNK_COST * chunks

    return min(range(1, most + 1), key=cost)


class HopperPaged(Attention):
    def decode(self, inputs: Inputs) -> Phase:
        if not self.problem.is_decode or not _is_aligned(inputs):
            return super().decode(inputs)
        is_crowded = 2 * len(inputs.sequences.kv_lens) > self.wave(_DECODE)
        return Phase(_CROWDED_DECODE if is_crowded else _DECODE, is_prefill=False, call=DecodeCall)

    def split(self, phase: Phase, tiles: int, capacity: int) -> Split:
        usual = super().split(phase, tiles, capacity)
        if phase.tile is not _CROWDED_DECODE or usual.max_balanced_sequences is None:
            return usual
        longest = min(capacity, self.problem.window or capacity)
        most = min(max(longest // phase.tile.min_chunk, 1), _MOST_CROWDED_CHUNKS)
        chunks = _best_chunks(tiles, self.wave(phase.tile), most)
        if chunks == 1:
            return usual
        return usual._replace(splits=chunks * tiles, slots=(chunks + 1) * tiles, usual_chunks=chunks)

    def prefill(self, inputs: Inputs) -> Phase:
        if not _is_aligned(inputs):
            return super().prefill(inputs)
        keys = min(_CODES_A_STEP // padded(self.problem.head_size), _MOST_KEYS)
        tile = Tile(_PREFILL_ROWS, keys, warps=16, stages=2, programs_per_sm=1, min_chunk=PREFILL_CHUNK)
        return Phase(tile, is_prefill=True, call=PrefillCall)
