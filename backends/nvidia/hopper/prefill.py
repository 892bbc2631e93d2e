"""Handing attention's operands to the prefill kernel."""

from typing import Any

import torch

from lowprec.backends.common.contiguity import dense
from lowprec.backends.nvidia.hopper.kernels import Variant, loaded, type_name, wgmma_macros
from lowprec.backends.nvidia.hopper.launch import Launch, Parameter, Tensor
from lowprec.backends.nvidia.hopper.tiles import TMA_ALIGNMENT
from lowprec.backends.triton.attention.launches import KernelCall
from lowprec.backends.triton.attention.pages import Pages
from lowprec.backends.triton.attention.planning import Attention, Inputs, Phase
from lowprec.backends.triton.attention.scheduler import Shape
from lowprec.backends.triton.attention.tiles import PREFILL_CHUNK, Tile, padded
from lowprec.interfaces import Sequences
from lowprec.platform import Target

_ROWS = 128
# Of the keys of one step, or of its values.
_CODES_A_STEP = 128 * 128
_MOST_KEYS = 128
_WIDEST_WGMMA = 128
_WARPGROUPS = 4
# With fewer programs than this for each SM, a spare one could cost a whole turn. They then get a CTA each.
_FEWEST_TURNS = 4
_INDEX_TYPES = {torch.int32: "int", torch.int64: "i64"}


class Given(Tensor):
    QUERY = 0
    KEYS = 1
    K_SCALE = 2
    VALUES = 3
    V_SCALE = 4
    TABLES = 5
    KV_LENS = 6
    STARTS = 7
    OUT = 8
    PARTS = 9
    LOG_SUMS = 10
    SINKS = 11
    LSE = 12


def tile_for(head_size: int) -> Tile:
    keys = min(_CODES_A_STEP // padded(head_size), _MOST_KEYS)
    return Tile(_ROWS, keys, 4 * _WARPGROUPS, stages=2, programs_per_sm=1, min_chunk=PREFILL_CHUNK)


def specialized(
    target: Target, shape: Shape, dtype: torch.dtype, sequences: Sequences, sinks: torch.Tensor | None
) -> Variant:
    indices = zip(("TABLES", "KV_LENS", "STARTS"), sequences, strict=True)
    macros: dict[str, object] = {
        "BLOCK_M": shape.block_m,
        "BLOCK_N": shape.block_n,
        "BLOCK_D": shape.block_d,
        "HEAD_SIZE": shape.head_size,
        "GROUP": shape.group,
        "PAGE_SIZE": shape.page_size,
        "MIN_CHUNK": shape.min_chunk,
        "CAUSAL": int(shape.causal),
        "WINDOWED": int(shape.window is not None),
        "QUERY": type_name(dtype),
        "SINKS": type_name(dtype if sinks is None else sinks.dtype),
        "SHARED_BYTES": target.shared_memory,
        **{name: _INDEX_TYPES[each.dtype] for name, each in indices if each is not None},
    }
    widths = (shape.block_n, min(shape.block_d, _WIDEST_WGMMA))
    return Variant("prefill_attention.cu", macros | wgmma_macros(widths), _WARPGROUPS)


def _cache(pages: Pages, codes: Given, scale: Given) -> list[Parameter]:
    return [codes, pages.page_stride, pages.slot_stride, pages.head_stride, scale, pages.scale_stride]


def _aligned(query: torch.Tensor) -> torch.Tensor:
    strides = (query.stride(0) | query.stride(1)) * query.itemsize
    return dense(query) if (query.data_ptr() | strides) % TMA_ALIGNMENT else query


class PrefillCall(KernelCall):
    """It has the arguments of Triton's `attention_kernel`."""

    def run(self, target: Target) -> Any:
        given = self.arguments
        shape, keys, values, outputs = (given[name] for name in ("S", "k_cache", "v_cache", "outputs"))
        sequences = Sequences(given["tables"], given["kv_lens"], given["cu_query_lens"])
        query = _aligned(given["query"].data)
        variant = specialized(target, shape, query.dtype, sequences, outputs.sinks)
        (programs,) = self.grid
        parameters = [
            *(Given.QUERY, query.stride(0), query.stride(1), float(given["query"].softmax_scale)),
            *_cache(keys, Given.KEYS, Given.K_SCALE),
            *_cache(values, Given.VALUES, Given.V_SCALE),
            *(keys.page_count, Given.TABLES, given["table_stride"], Given.KV_LENS, Given.STARTS),
            *(given[name] for name in ("sequences", "tokens", "capacity", "splits")),
            *(programs, shape.kv_heads, shape.min_query_rows, shape.window or 0),
            *(Given.OUT, Given.PARTS, Given.LOG_SUMS, Given.LSE, Given.SINKS),
        ]
        ctas = target.num_sms if programs >= _FEWEST_TURNS * target.num_sms else programs
        launch = Launch(loaded(variant, query.device), ctas, {}, parameters)
        launch(query, keys.codes, keys.scale, values.codes, values.scale, *sequences, *outputs)


class HopperPrefill(Attention):
    def prefill(self, inputs: Inputs) -> Phase:
        if not inputs.is_aligned(TMA_ALIGNMENT):
            return super().prefill(inputs)
        return Phase(tile_for(self.problem.head_size), is_prefill=True, call=PrefillCall)
