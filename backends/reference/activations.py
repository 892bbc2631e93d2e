"""The activations, computed in float32 and rounded once, and their gradients. The gate comes first."""

import torch
import torch.nn.functional as F

from lowprec.activations import Activation

_GELU_FORMS = {"gelu": "none", "gelu_tanh": "tanh"}


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = x.float().unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)
    return gate, up


def _factors(
    gate: torch.Tensor, up: torch.Tensor, activation: Activation
) -> tuple[torch.Tensor, torch.Tensor]:
    name, alpha, limit, up_offset = activation
    if name == "silu":
        return F.silu(gate), up
    if name in _GELU_FORMS:
        return F.gelu(gate, approximate=_GELU_FORMS[name]), up
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate), up.clamp(-limit, limit) + up_offset


def activate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if not activation.is_gated:
        return x.float().relu().square().to(x.dtype)
    gate, up = _factors(*_halves(x), activation)
    return (gate * up).to(x.dtype)


def input_gradient(gradient: torch.Tensor, x: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Of `activate(x, activation)`, given that of its result."""
    gradient = gradient.float()
    if not activation.is_gated:
        return (gradient * 2 * x.float().relu()).to(x.dtype)
    name, alpha, limit, _ = activation
    gate, up = _halves(x)
    gate_factor, up_factor = _factors(gate, up, activation)
    if name in _GELU_FORMS:
        to_gate = torch.ops.aten.gelu_backward(gradient * up_factor, gate, approximate=_GELU_FORMS[name])
    else:
        # g * sigmoid(alpha * g) has the slope of SiLU at alpha * g.
        to_gate = torch.ops.aten.silu_backward(gradient * up_factor, alpha * gate)
    to_up = gradient * gate_factor
    return torch.cat([to_gate.masked_fill(gate > limit, 0), to_up.masked_fill(up.abs() > limit, 0)], -1).to(
        x.dtype
    )
