"""AITER's `fused_moe`, for FP8 by FP8. With MXFP4 weights it picks the activations' precision itself."""

import importlib
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lowprec.backends.amd.aiter import package as aiter
from lowprec.backends.common.contiguity import dense
from lowprec.backends.common.fused_experts import VendorMoE, distinct, with_special_rows
from lowprec.envconfig.settings import Settings
from lowprec.formats import FP8_BLOCK, Format, family
from lowprec.formats.layouts import AITER_TILES
from lowprec.interfaces import GroupedProblem, MoEPlan, MoEProblem, Projection, Routing, unmet
from lowprec.platform import Target, made_current
from lowprec.tensor import QuantizedTensor, rearranged

_ENTRY_POINT = "fused_moe", "aiter.fused_moe"
# By the weights' format: the activations' format and group, and AITER's name for the pair.
_RECIPES = {
    Format.FP8_TOKEN: ((Format.FP8_TOKEN, None), "per_Token"),
    Format.FP8_BLOCK: ((Format.FP8_GROUP, FP8_BLOCK), "per_128x128"),
}
_TILE = 128
_HIDDEN_STEP = 256


def _is_a_recipe(gemm: GroupedProblem, weights: Format | None) -> bool:
    inputs = (gemm.a.format, gemm.a.group_size)
    return gemm.format is weights and weights in _RECIPES and inputs == _RECIPES[weights][0]


def _shuffled(w: QuantizedTensor) -> torch.Tensor:
    """AITER knows a shuffled weight by a Python attribute, which only a view of our own may get."""
    data: Any = dense(w.data).view(w.shape)
    data.is_shuffled = True
    return data


def _layer(
    function: Any, kind: Any, x: torch.Tensor, routing: Routing, gate_up: Projection, down: Projection
) -> torch.Tensor:
    experts = down.w.shape[0]
    routing = distinct(routing, experts)
    # It skips slots as it does for expert parallelism: by a mask whose last expert is not here. It then
    # counts on one more slot for that expert, when it looks the shape up in its tuned tables.
    is_here = (torch.arange(experts + 1, device=x.device) < experts).int()
    with made_current(x.device):
        out = function(
            dense(x),
            _shuffled(gate_up.w),
            _shuffled(down.w),
            F.pad(routing.weights, (0, 1)),
            F.pad(routing.ids, (0, 1), value=experts),
            expert_mask=is_here,
            quant_type=kind,
            w1_scale=dense(gate_up.w.scale),
            w2_scale=dense(down.w.scale),
        )
    return with_special_rows(out, x, routing, experts)


class AiterMoE(VendorMoE):
    """It adds a token's slots by atomics in bfloat16, so their last bits vary between calls."""

    name = aiter.NAME
    formats: Collection[Format | str] = family("nvfp4", "fp8", "mx")

    def _obstacles(self, format: Format | None, target: Target, settings: Settings) -> list[str]:
        reasons = aiter.wrong_chip(target) + aiter.switched_off(settings, aiter.MOE)
        request = "its fused experts sum with atomics, so they run only if LOWPREC_BACKEND names it"
        return reasons or aiter.not_installed() or unmet((self.is_asked_for(format, settings), request))

    def why_not(self, problem: MoEProblem, settings: Settings) -> list[str]:
        if reasons := self._obstacles(problem.format, problem.target, settings):
            return reasons
        gemms = (problem.gate_up, problem.down)
        unit = problem.target.fp8_mma_dtype
        steps = (problem.gate_up_quantize, problem.down_quantize)
        reasons = self.layer_limits(problem) + unmet(
            (
                all(_is_a_recipe(each, problem.format) for each in gemms),
                "its fused experts are used for fp8_w8a8 and fp8_w8a8_block alone",
            ),
            (all(each.w.dtype == unit for each in gemms), f"it multiplies only {unit}"),
            (not any(step and step.static for step in steps), "it computes the activations' scales itself"),
            (problem.dtype == torch.bfloat16, "its fused experts are used for bfloat16 alone"),
            (
                problem.down.n % _HIDDEN_STEP == 0 and problem.down.k % _TILE == 0,
                f"H must be a multiple of {_HIDDEN_STEP} and I of {_TILE}",
            ),
        )
        is_prepared = all(each.w.layout == AITER_TILES for each in gemms)
        return (
            reasons
            or aiter.unavailable(*_ENTRY_POINT)
            or unmet((is_prepared, "the experts were not prepared under these flags; prepare them again"))
        )

    def prepared_stack(
        self, w: QuantizedTensor, target: Target, settings: Settings
    ) -> QuantizedTensor | None:
        fits = w.format in _RECIPES and w.shape[1] % _TILE == 0 and w.shape[2] % _TILE == 0
        return (
            rearranged(w, AITER_TILES) if fits and not self._obstacles(w.format, target, settings) else None
        )

    def plan(self, problem: MoEProblem) -> MoEPlan:
        assert problem.format is not None
        kind = getattr(importlib.import_module(aiter.NAME).QuantType, _RECIPES[problem.format][1])
        return partial(_layer, aiter.function(*_ENTRY_POINT), kind)
