"""FlashInfer's `cutlass_fused_moe`, for NVFP4 by NVFP4 on Blackwell."""

import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from lowprec.backends.common.contiguity import dense
from lowprec.backends.common.fused_experts import VendorMoE, distinct, with_special_rows
from lowprec.backends.nvidia import flashinfer, spark
from lowprec.envconfig import state
from lowprec.envconfig.settings import Settings
from lowprec.formats import Format, family
from lowprec.formats.layouts import UP_FIRST
from lowprec.interfaces import MoEPlan, MoEProblem, Projection, Routing, unmet
from lowprec.platform import Target, made_current
from lowprec.tensor import QuantizedTensor, rearranged
from lowprec.validation import usable_or_nan

_FUNCTION = "cutlass_fused_moe"
# Each half of a matrix is whole tiles of scales.
_HALF_ROWS = 128
_COLUMNS = 64


def _parameters() -> Collection[str]:
    return inspect.signature(getattr(flashinfer.package(), _FUNCTION)).parameters


def _cannot_repeat() -> list[str]:
    can_choose = state.is_assumed(flashinfer.NAME) or "use_fused_finalize" in _parameters()
    return unmet((can_choose, "the installed flashinfer may add a token's slots by atomics; upgrade it"))


def _scales(projection: Projection) -> list[torch.Tensor]:
    """The input's global scale, the block scales four to a word, and each expert's output multiplier."""
    w, _, given = projection
    assert given is not None and w.global_scale is not None
    given = usable_or_nan(given)
    multipliers = (given * w.global_scale.flatten()).reciprocal().expand(w.shape[0])
    return [dense(given), dense(w.scale).view(torch.int32), dense(multipliers)]


def _layer(
    function: Any, x: torch.Tensor, routing: Routing, gate_up: Projection, down: Projection
) -> torch.Tensor:
    experts, hidden, _ = down.w.shape
    routing = distinct(routing, experts)
    out = x.new_empty(x.shape)
    with made_current(x.device):
        function(
            dense(x),
            routing.ids,
            dense(routing.weights),
            *(dense(each.w.data).view(torch.int64) for each in (gate_up, down)),
            x.dtype,
            [*_scales(gate_up), *_scales(down)],
            output=out,
        )
    # The layout swaps the halves of down's rows too.
    return with_special_rows(out.roll(hidden // 2, -1), x, routing, experts)


class FlashInferMoE(VendorMoE):
    name = flashinfer.NAME
    formats: Collection[Format | str] = family("nvfp4", "fp8", "mx")

    def _obstacles(self, format: Format | None, target: Target, settings: Settings) -> list[str]:
        return unmet((target.has_fp4_mma, f"its fused experts need Blackwell, not {target.arch}")) or unmet(
            (
                self.is_asked_for(format, settings),
                "its fused experts quantize by its own rule, so they run only if LOWPREC_BACKEND names it",
            ),
            (
                not spark.is_fenced(target, settings),
                "the DGX Spark fence cannot go between its quantize and its GEMM",
            ),
        )

    def why_not(self, problem: MoEProblem, settings: Settings) -> list[str]:
        if reasons := self._obstacles(problem.format, problem.target, settings):
            return reasons
        steps = (problem.gate_up_quantize, problem.down_quantize)
        reasons = self.layer_limits(problem) + unmet(
            (set(problem.formats) == {Format.NVFP4}, "its fused experts are used for nvfp4_w4a4 alone"),
            (all(step and step.static for step in steps), "it needs both static input scales"),
            (problem.dtype.itemsize == 2, "it takes only 16-bit input"),
            (
                problem.down.n % (2 * _HALF_ROWS) == 0 and problem.down.k % _HALF_ROWS == 0,
                f"H must be a multiple of {2 * _HALF_ROWS} and I of {_HALF_ROWS}",
            ),
        )
        is_prepared = problem.gate_up.w.layout == problem.down.w.layout == UP_FIRST
        unprepared = "the experts must be prepared under these flags, and have one global scale each"
        return (
            reasons
            or flashinfer.unavailable(_FUNCTION)
            or _cannot_repeat()
            or unmet((is_prepared, unprepared))
        )

    def prepared_stack(
        self, w: QuantizedTensor, target: Target, settings: Settings
    ) -> QuantizedTensor | None:
        if w.format is not Format.NVFP4 or self._obstacles(w.format, target, settings):
            return None
        assert w.global_scale is not None
        has_one_scale_each = w.global_scale.shape[1:].numel() == 1
        in_whole_tiles = w.shape[1] % (2 * _HALF_ROWS) == 0 and w.shape[2] % _COLUMNS == 0
        return rearranged(w, UP_FIRST) if has_one_scale_each and in_whole_tiles else None

    def plan(self, problem: MoEProblem) -> MoEPlan:
        # With PDL, its kernels may read a scale before the kernel that writes it has ended.
        options: dict[str, Any] = {"use_fused_finalize": False, "enable_pdl": False}
        if "nvfp4_4over6" in _parameters():
            # Left out, an environment variable could change the arithmetic.
            options["nvfp4_4over6"] = None
        return partial(_layer, partial(getattr(flashinfer.package(), _FUNCTION), **options))
