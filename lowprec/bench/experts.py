"""A whole layer of experts, with our routing, beside bf16, Humming and triton_kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from lowprec import ops
from lowprec.accuracy import experts as routers
from lowprec.accuracy.bounds import GEMM_ERROR, RECODED_ERROR
from lowprec.backends.reference.experts import Sorting
from lowprec.bench import matmul_ogs, peers
from lowprec.bench.results import (
    BEST_PEER,
    BF16,
    HUMMING,
    OURS,
    TRITON_KERNELS,
    Comparison,
    checked_error,
    gaussian,
)
from lowprec.bench.timing import median_microseconds
from lowprec.envconfig.state import override
from lowprec.formats import Format
from lowprec.formats.recipes import RECIPES
from lowprec.interfaces import Routing
from lowprec.joining import stack


class Case(NamedTuple):
    model: str
    recipe: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    counts: bool = True  # towards the common means, and otherwise it has its own


CASES = (
    Case("gpt-oss-20b", "mxfp4_w4a16", 32, 4, 2880, 2880),
    Case("gpt-oss-20b", "mxfp4_w4a8_token", 32, 4, 2880, 2880),
    Case("Qwen3-30B", "nvfp4_w4a16", 128, 8, 2048, 768),
    Case("Qwen3-30B", "fp8_w8a8_block", 128, 8, 2048, 768),
    Case("Mixtral", "nvfp4_w4a16", 8, 2, 4096, 14336),
    Case("DeepSeek-V3", "fp8_w8a8_block", 256, 8, 7168, 2048, counts=False),
)
TOKENS = (1, 16, 256, 4096)
_SKEWED_TOKENS = 256
# Calls take turns among these, so that a few tokens' experts leave the cache.
_ROUTINGS = 12
_BF16_BYTES = 2**33

Call = Callable[[], torch.Tensor]


def _silu_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _weighted_sum(slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (slots.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(slots.dtype)


def allowance_for(activations: Format | None) -> float:
    """A layer rounds three times, which can also move a quantized activation to its next code."""
    return GEMM_ERROR[torch.bfloat16] if activations is None else RECODED_ERROR[activations.spec.element.bits]


class Layer:
    """One case's weights, as each rival holds them."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        format, self.activations = RECIPES[case.recipe]
        shapes = ((2 * case.inner, case.hidden), (case.hidden, case.inner))
        stacks = [
            stack(ops.quantize(gaussian(n, k, device=device) / k**0.5, format) for _ in range(case.experts))
            for n, k in shapes
        ]
        has_humming = peers.can_run(HUMMING, device)
        self.humming = [peers.humming_layers(w, self.activations)[0] for w in stacks] if has_humming else []
        # On Hopper it has 16-bit activations alone, so that is how it meets W4A8 too.
        has_ogs = format is Format.MXFP4 and peers.can_run(TRITON_KERNELS, device)
        self.ogs = {
            f"{TRITON_KERNELS} at {warps} warps": matmul_ogs.Experts(stacks[0], stacks[1], warps)
            for warps in (matmul_ogs.WARPS if has_ogs else ())
        }
        fits_in_bf16 = 2 * sum(w.shape.numel() for w in stacks) <= _BF16_BYTES
        self.floats = [w.dequantize(torch.bfloat16) for w in stacks] if fits_in_bf16 else []
        self.stacks = [ops.prepare(w) for w in stacks]
        # The peers' steps between their GEMMs are compiled, each to one kernel.
        compiled: Any = partial(torch.compile, dynamic=True, disable=device.type == "cpu")
        self.silu_mul = compiled(_silu_mul)
        self.weighted_sum = compiled(_weighted_sum)

    def _bf16(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        sorting = Sorting.of(routing.ids, self.case.experts)
        gate_up, down = (partial(F.grouped_mm, mat_b=w.mT, offs=sorting.offsets) for w in self.floats)
        slots = down(self.silu_mul(gate_up(x[sorting.slots // self.case.top_k])))
        return self.weighted_sum(sorting.unsorted(slots).flatten(0, 1), routing.weights)

    def _humming(self, x: torch.Tensor, routing: Routing) -> Call:
        gate_up = peers.humming_routed(self.humming[0], routing.ids, self.case.top_k)
        down = peers.humming_routed(self.humming[1], routing.ids, 1)
        return lambda: self.weighted_sum(down(self.silu_mul(gate_up(x))), routing.weights)

    def checked_rivals(
        self, name: str, tokens: int, router: routers.Router
    ) -> tuple[dict[str, list[Call]], float]:
        """Each one's calls, and our error."""
        case = self.case
        x = gaussian(tokens, case.hidden, device=self.device)
        weights = gaussian(tokens, case.top_k, device=self.device).float().softmax(-1)
        routings = [
            Routing(router(tokens, case.top_k, case.experts).to(x.device), weights) for _ in range(_ROUTINGS)
        ]
        ours: Any = partial(ops.moe, x, self.stacks[0], self.stacks[1])
        rivals: dict[str, list[Call]] = {
            OURS: [partial(ours, *each, activations=self.activations) for each in routings]
        }
        if self.humming:
            rivals[HUMMING] = [self._humming(x, each) for each in routings]
        for rival, layer in self.ogs.items():
            rivals[rival] = [layer.routed(x, each) for each in routings]
        if self.floats:
            rivals[BF16] = [partial(self._bf16, x, each) for each in routings]
        with override(lowprec_backend="reference"):
            expected = rivals[OURS][0]().double()
        allowance = allowance_for(self.activations)
        errors = {
            rival: checked_error(rival, name, calls[0](), expected, allowance)
            for rival, calls in rivals.items()
        }
        return rivals, errors[OURS]


def with_best_peer(times: dict[str, float]) -> dict[str, float]:
    """The best peer is the fastest of the other libraries' quantized layers."""
    others = [time for name, time in times.items() if name not in (OURS, BF16)]
    return times | {BEST_PEER: min(others)} if others else times


def comparisons(case: Case) -> Iterator[Comparison]:
    layer = Layer(case, torch.device("cuda", torch.cuda.current_device()))
    for tokens, router in (*((tokens, routers.even) for tokens in TOKENS), (_SKEWED_TOKENS, routers.skewed)):
        name = f"{case.model} experts, {case.recipe}, {tokens} tokens, {router.__name__}"
        rivals, error = layer.checked_rivals(name, tokens, router)
        models = "experts" if case.counts else f"{case.model} experts"
        group = f"{models}, {tokens} tokens" + ("" if router is routers.even else f", {router.__name__}")
        times = with_best_peer(median_microseconds(rivals))
        yield Comparison(name, (group,), ops.explain(rivals[OURS][0]).backend, times, error)
