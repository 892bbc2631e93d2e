"""Handing attention's operands to the prefill and decode kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from lowprec.backends.nvidia.hopper.kernels import Variant, loaded, type_name, wgmma_macros
from lowprec.backends.nvidia.hopper.launch import Launch, Parameter, Tensor
from lowprec.backends.triton.attention.launches import KernelCall, Start
from lowprec.backends.triton.attention.pages import Pages
from lowprec.formats import ceil_div
from lowprec.platform import Target

_WIDEST_WGMMA = 128
# With fewer programs than this for each SM, a spare one could cost a whole turn. They then get a CTA each.
_FEWEST_TURNS = 4
# Of one key and its value.
_STAGED_BYTES = 2 * 128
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


def _cache(pages: Pages, codes: Given, scale: Given) -> list[Parameter]:
    return [codes, pages.page_stride, pages.slot_stride, pages.head_stride, scale, pages.scale_stride]


class _Call(KernelCall, ABC):
    """It has the arguments of Triton's `attention_kernel`."""

    @abstractmethod
    def variant(self, target: Target) -> Variant: ...

    @abstractmethod
    def ctas(self, target: Target) -> int: ...

    def _specialized(self, file: str, macros: Mapping[str, object]) -> Variant:
        given = self.arguments
        shape, starts = given["S"], given["cu_query_lens"]
        query, sinks = given["query"].data, given["outputs"].sinks
        shared: dict[str, object] = {
            "WARPS": given["num_warps"],
            "BLOCK_M": shape.block_m,
            "BLOCK_N": shape.block_n,
            "BLOCK_D": shape.block_d,
            "VALID_ROWS": shape.valid_rows,
            "HEAD_SIZE": shape.head_size,
            "GROUP": shape.group,
            "PAGE_SIZE": shape.page_size,
            "MIN_CHUNK": shape.min_chunk,
            "CAUSAL": int(shape.causal),
            "WINDOWED": int(shape.window is not None),
            "ONE_TOKEN_EACH": int(starts is None),
            "QUERY": type_name(query.dtype),
            "SINKS": type_name((query if sinks is None else sinks).dtype),
            "TABLES": _INDEX_TYPES[given["tables"].dtype],
            "KV_LENS": _INDEX_TYPES[given["kv_lens"].dtype],
            "STARTS": "int" if starts is None else _INDEX_TYPES[starts.dtype],
        }
        return Variant(file, {**shared, **macros}, given["num_warps"] // 4)

    def _tensors(self) -> list[torch.Tensor | None]:
        """In the order of `Given`."""
        given = self.arguments
        keys, values = given["k_cache"], given["v_cache"]
        indices = (given[name] for name in ("tables", "kv_lens", "cu_query_lens"))
        return [
            given["query"].data,
            keys.codes,
            keys.scale,
            values.codes,
            values.scale,
            *indices,
            *given["outputs"],
        ]

    def run(self, target: Target) -> Any:
        given = self.arguments
        shape, query, keys, values = (given[name] for name in ("S", "query", "k_cache", "v_cache"))
        parameters = [
            *(Given.QUERY, query.token_stride, query.head_stride, float(query.softmax_scale)),
            *_cache(keys, Given.KEYS, Given.K_SCALE),
            *_cache(values, Given.VALUES, Given.V_SCALE),
            *(keys.page_count, Given.TABLES, given["table_stride"], Given.KV_LENS, Given.STARTS),
            *(given[name] for name in ("sequences", "tokens", "capacity", "splits")),
            *(self.grid[0], shape.kv_heads, shape.min_query_rows, shape.window or 0),
            *(Given.OUT, Given.PARTS, Given.LOG_SUMS, Given.LSE, Given.SINKS),
        ]
        launch = Launch(loaded(self.variant(target), query.data.device), self.ctas(target), {}, parameters)
        launch(*self._tensors())
        return launch

    def starter(self, compiled: Launch, number_of: Callable[[torch.Tensor], int]) -> Start:
        numbers = [None if each is None else number_of(each) for each in self._tensors()]

        def start(addresses: Sequence[int]) -> None:
            compiled.start([0 if number is None else addresses[number] for number in numbers])

        return start


class PrefillCall(_Call):
    def variant(self, target: Target) -> Variant:
        shape = self.arguments["S"]
        macros = wgmma_macros((shape.block_n, min(shape.block_d, _WIDEST_WGMMA)))
        macros |= {"SHARED_BYTES": target.shared_memory}
        return self._specialized("attention_prefill.cu", macros)

    def ctas(self, target: Target) -> int:
        (programs,) = self.grid
        return target.num_sms if programs >= _FEWEST_TURNS * target.num_sms else programs


class DecodeCall(_Call):
    """Each warp is a program."""

    def variant(self, target: Target) -> Variant:
        shape, warps, stages = (self.arguments[name] for name in ("S", "num_warps", "num_stages"))
        macros = {
            "STAGES": stages,
            "SHARED_BYTES": warps * stages * shape.block_n * _STAGED_BYTES,
            "BALANCED_SEQUENCES": shape.max_balanced_sequences or 0,
        }
        return self._specialized("attention_decode.cu", macros)

    def ctas(self, target: Target) -> int:
        return ceil_div(self.grid[0], self.arguments["num_warps"])
