"""Routings for tests, and a layer of experts worked out in float64, one expert at a time."""

import math
from collections.abc import Callable, Sequence

import torch

from lowprec.accuracy import values as v
from lowprec.activations import Activation

# (tokens, top_k, experts) -> ids
Router = Callable[[int, int, int], torch.Tensor]
# (rows, each row's expert) -> the values that a GEMM multiplies, in float64
Rounding = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def even(tokens: int, top_k: int, experts: int) -> torch.Tensor:
    return v.uniform((tokens, experts)).topk(top_k).indices


def skewed(tokens: int, top_k: int, experts: int) -> torch.Tensor:
    """The first experts get most tokens, some twice, and the last gets none."""
    return (v.uniform((tokens, top_k)) ** 3 * (experts - 1)).long()


def one_expert(tokens: int, top_k: int, experts: int) -> torch.Tensor:
    return torch.full((tokens, top_k), experts - 1, device="cpu")


def partly_skipped(tokens: int, top_k: int, experts: int) -> torch.Tensor:
    """Half are out of range, and all of the last token's. One would be in range if cut to 32 bits."""
    outside = v.repeated(torch.tensor([-1, experts, 2**32 + 1, -(2**31), experts + 1]), (tokens, top_k))
    ids = torch.where(v.uniform((tokens, top_k)) < 0.5, even(tokens, top_k, experts), outside)
    ids[-1] = -1
    return ids


def activated(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    name, alpha, limit, up_offset = activation
    if name == "relu2":
        return x.clamp(min=0) ** 2
    gate, up = x.chunk(2, -1)
    if name == "gelu":
        return gate * (1 + torch.erf(gate / math.sqrt(2))) / 2 * up
    if name == "gelu_tanh":
        return gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + up_offset) * gate * torch.sigmoid(alpha * gate)


def by_experts(
    rows: torch.Tensor, experts: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Each row by its own expert's weight. A row of no expert gives 0."""
    out = rows.new_zeros(len(rows), w.shape[1])
    for expert in range(len(w)):
        own = experts == expert
        out[own] = rows[own] @ w[expert].T + (0 if bias is None else bias[expert].double())
    return out


def _unquantized(rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    return rows.double()


def layer(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    projections: Sequence[tuple[torch.Tensor, torch.Tensor | None]],
    activation: Activation,
    weights_on_input: bool = False,
    roundings: Sequence[Rounding] = (_unquantized, _unquantized),
) -> torch.Tensor:
    """`projections` has gate_up's and down's float64 weight and bias. Each step is rounded to x's dtype."""
    gate_up, down = projections
    experts = ids.flatten()
    is_routed = (experts >= 0) & (experts < len(down[0]))
    factors = torch.where(is_routed, weights.flatten().double(), 0)[:, None]
    rows = x.repeat_interleave(ids.shape[1], 0)
    if weights_on_input:
        rows = (rows * factors).to(x.dtype)
    gate_and_up = by_experts(roundings[0](rows, experts), experts, *gate_up).to(x.dtype)
    hidden = activated(gate_and_up.double(), activation).to(x.dtype)
    outputs = by_experts(roundings[1](hidden, experts), experts, *down).to(x.dtype).double()
    return (outputs if weights_on_input else outputs * factors).unflatten(0, ids.shape).sum(1)
