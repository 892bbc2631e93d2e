"""What a backend implements, and the problems that it is asked about."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch

from lowprec.envconfig.settings import Settings
from lowprec.formats import Format, next_power_of_2
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor

_LARGEST_BUCKET = 4096


class Operand(NamedTuple):
    """One tensor of a problem, without its size or its values."""

    format: Format | None  # None: a float tensor
    dtype: torch.dtype  # as stored: uint8 for NVFP4, fn or fnuz for FP8
    layout: str | None = None
    group_size: int | None = None

    @classmethod
    def of(cls, value: torch.Tensor | QuantizedTensor) -> "Operand":
        if isinstance(value, QuantizedTensor):
            return cls(value.format, value.data.dtype, value.layout, value.group_size)
        return cls(None, value.dtype)


class QuantizeProblem(NamedTuple):
    device: torch.device
    target: Target
    dtype: torch.dtype
    result: Operand
    k: int
    static: bool  # the caller gives the scale
    gated: bool = False  # quantize silu(x[..., :k]) * x[..., k:]; a Quantizer is never asked that
    prefers_column_major: bool = False  # a hint: the product that follows reads group scales that way
    searches: bool = False  # NVFP4 by method="search"; asked only of a Quantizer whose `searches` is true

    @property
    def operation(self) -> str:
        return SiluMulQuantizer.operation if self.gated else Quantizer.operation

    @property
    def format(self) -> Format | None:
        return self.result.format


class DequantizeProblem(NamedTuple):
    device: torch.device
    target: Target
    source: Operand
    out_dtype: torch.dtype

    @property
    def operation(self) -> str:
        return Dequantizer.operation

    @property
    def format(self) -> Format | None:
        return self.source.format


class MMProblem(NamedTuple):
    device: torch.device
    target: Target
    a: Operand
    w: Operand
    n: int
    k: int
    bias_dtype: torch.dtype | None
    out_dtype: torch.dtype
    batched: bool
    per_row_global_scale: bool  # of either NVFP4 operand
    # The rest is for the built-in backends alone.
    row_bucket: int
    batch_bucket: int = 1
    weight_is_padded: bool = False  # FP8 rows that lie further apart than they are long
    quantize: QuantizeProblem | None = None  # the step that makes `a`, offered to a backend that fuses it

    @property
    def operation(self) -> str:
        return ScaledMM.operation

    @property
    def unfused(self) -> "MMProblem":
        return self._replace(quantize=None)

    @property
    def is_w4a4(self) -> bool:
        return self.a.format is Format.NVFP4 and self.w.format is Format.NVFP4

    @property
    def format(self) -> Format | None:
        return self.w.format


class WriteKVProblem(NamedTuple):
    device: torch.device
    target: Target
    cache_dtype: torch.dtype
    kv_heads: int
    head_size: int

    @property
    def operation(self) -> str:
        return KVWriter.operation

    @property
    def format(self) -> None:
        return None


class AttentionProblem(NamedTuple):
    device: torch.device
    target: Target
    dtype: torch.dtype
    cache_dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    causal: bool
    window: int | None
    is_decode: bool  # one token for each sequence, and no cu_query_lens
    fp8_products: bool = False  # VLLM_ROCM_FP8_MFMA_PAGE_ATTN applies: round queries and weights to FP8

    @property
    def operation(self) -> str:
        return PagedAttention.operation

    @property
    def format(self) -> None:
        return None


class Cache(NamedTuple):
    """Pages of [pages, page size, KV heads, head size] with any strides, and scales of [KV heads]."""

    keys: torch.Tensor
    values: torch.Tensor
    k_scale: torch.Tensor
    v_scale: torch.Tensor


class Sequences(NamedTuple):
    """Where each sequence's keys and queries are. The values are unchecked."""

    block_tables: torch.Tensor
    kv_lens: torch.Tensor
    cu_query_lens: torch.Tensor | None


def row_bucket(rows: int) -> int:
    """The power of two that `rows` rounds up to. All large counts share the last."""
    return min(next_power_of_2(max(rows, 1)), _LARGEST_BUCKET)


def in_last_bucket(rows: int) -> bool:
    """That bucket has no largest row count."""
    return row_bucket(rows) == _LARGEST_BUCKET


Problem = QuantizeProblem | DequantizeProblem | MMProblem | WriteKVProblem | AttentionProblem
QuantizePlan = Callable[[torch.Tensor, torch.Tensor | None], QuantizedTensor]
DequantizePlan = Callable[[QuantizedTensor], torch.Tensor]
MMPlan = Callable[[torch.Tensor | QuantizedTensor, QuantizedTensor, torch.Tensor | None], torch.Tensor]
# run(x, x's given scale, w, bias, out) fills `out`. A batched `out` may have gaps between its rows.
FusedPlan = Callable[
    [torch.Tensor, torch.Tensor | None, QuantizedTensor, torch.Tensor | None, torch.Tensor], object
]
WriteKVPlan = Callable[[torch.Tensor, torch.Tensor, Cache, torch.Tensor], None]
AttentionPlan = Callable[[torch.Tensor, Cache, Sequences, float], torch.Tensor]

ProblemT = TypeVar("ProblemT")
PlanT = TypeVar("PlanT")


class Implementation(ABC, Generic[ProblemT, PlanT]):
    """One backend's way to do one operation."""

    operation: ClassVar[str]

    @abstractmethod
    def why_not(self, problem: ProblemT, settings: Settings) -> list[str]:
        """Every reason why this cannot run the problem. It must not touch a device."""

    @abstractmethod
    def plan(self, problem: ProblemT) -> PlanT:
        """The function that runs the problem. It is kept, and never given an empty tensor."""


class Quantizer(Implementation[QuantizeProblem, QuantizePlan]):
    """Plans `run(x, scale) -> QuantizedTensor`. `scale` is the caller's (global, for NVFP4) or None."""

    operation = "quantize"
    searches: ClassVar[bool] = False


class SiluMulQuantizer(Implementation[QuantizeProblem, QuantizePlan]):
    """Plans the same for an x of width 2K, gate first."""

    operation = "silu_mul_quantize"


class Dequantizer(Implementation[DequantizeProblem, DequantizePlan]):
    """Plans `run(q) -> Tensor`."""

    operation = "dequantize"


class ScaledMM(Implementation[MMProblem, MMPlan | FusedPlan]):
    """Plans `run(a, w, bias) -> Tensor`, for a [M, K] and w [N, K], or both with a batch in front."""

    operation = "scaled_mm"


class KVWriter(Implementation[WriteKVProblem, WriteKVPlan]):
    """Plans `run(key, value, cache, slots)`."""

    operation = "write_kv"


class PagedAttention(Implementation[AttentionProblem, AttentionPlan]):
    """Plans `run(query, cache, sequences, softmax_scale) -> Tensor`."""

    operation = "paged_attention"


_KINDS = (Quantizer, SiluMulQuantizer, Dequantizer, ScaledMM, KVWriter, PagedAttention)
OPERATIONS = tuple(kind.operation for kind in _KINDS)


def unmet(*conditions: tuple[object, str]) -> list[str]:
    """The reasons whose conditions are false."""
    return [reason for holds, reason in conditions if not holds]
