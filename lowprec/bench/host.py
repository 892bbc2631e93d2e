"""The host's time for one call: as a layer, as a function and under torch.compile, beside bf16 torch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from lowprec.bench.layers import RECIPES, checked_layer
from lowprec.bench.results import BF16, OURS, Comparison, gaussian
from lowprec.bench.timing import host_microseconds, medians_in_turns
from lowprec.errors import LowprecError
from lowprec.nn import Linear
from lowprec.ops import linear, prepare, quantize

_FORMS = ("layer", "function", "compiled")
CASES = tuple(itertools.product(RECIPES, _FORMS, (16, 4096)))
_SIDE = 4096
_GEMMS = 200
# A compiled graph has a cost of its own, which a model spreads over its layers.
_COMPILED_LAYERS = 8
_ROUNDS = 25

Call = Callable[[torch.Tensor], torch.Tensor]


def _microseconds(call: Call, x: torch.Tensor, gemms_a_call: int) -> float:
    return host_microseconds(partial(call, x), _GEMMS // gemms_a_call) / gemms_a_call


def _rivals(plain: list[torch.nn.Linear], recipe: str, form: str) -> tuple[Call, Call, Call]:
    """Ours, torch's, and an eager call that must have the bits of ours."""
    layers = [Linear.from_linear(each, recipe) for each in plain]
    first = layers[0]
    if form == "layer":
        return first, plain[0], first
    if form == "function":
        w = prepare(quantize(plain[0].weight, first.weight.format))
        ours = partial(linear, w=w, bias=first.bias, activations=first.activations)
        return ours, partial(F.linear, weight=plain[0].weight, bias=plain[0].bias), first
    torch.compiler.reset()
    eager = torch.nn.Sequential(*layers)
    return (
        torch.compile(eager, fullgraph=True),
        torch.compile(torch.nn.Sequential(*plain), fullgraph=True),
        eager,
    )


def comparisons() -> Iterator[Comparison]:
    plain = [
        torch.nn.Linear(_SIDE, _SIDE, device="cuda", dtype=torch.bfloat16) for _ in range(_COMPILED_LAYERS)
    ]
    for recipe, form, rows in CASES:
        case = f"host time, {recipe}, {form}, {rows} rows"
        x = gaussian(rows, _SIDE)
        backend, error = checked_layer(case, Linear.from_linear(plain[0], recipe), x)
        ours, theirs, eager = _rivals(plain, recipe, form)
        if not ours(x).equal(eager(x)):
            raise LowprecError(f"The result differs from an eager layer's in {case}; it was not timed.")
        gemms = _COMPILED_LAYERS if form == "compiled" else 1
        clock = partial(_microseconds, x=x, gemms_a_call=gemms)
        times = medians_in_turns(clock, {OURS: ours, BF16: theirs}, _ROUNDS)
        yield Comparison(case, (f"host time, {recipe}",), backend, times, error)
