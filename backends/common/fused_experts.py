"""What the adapters of the vendors' fused experts share."""

from abc import abstractmethod
from typing import ClassVar

import torch

from lowprec.envconfig.settings import Settings, forced_backend
from lowprec.formats import Format
from lowprec.interfaces import MoE, MoEProblem, Routing, VendorKernel, unmet
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor


class VendorMoE(VendorKernel, MoE):
    """A gated SiLU layer that quantizes its activations by the vendor's rule, so it runs only on request.

    It needs its stacks in a layout of its own, which `prepare` makes under the same request.
    """

    name: ClassVar[str]

    def is_asked_for(self, format: Format | None, settings: Settings) -> bool:
        return forced_backend(settings, self.operation, format) == self.name

    @abstractmethod
    def prepared_stack(
        self, w: QuantizedTensor, target: Target, settings: Settings
    ) -> QuantizedTensor | None:
        """`w` [E, N, K] in that layout, or None if this backend would not get it."""

    def layer_limits(self, problem: MoEProblem) -> list[str]:
        return unmet(
            (problem.activation.name == "silu", "its fused experts are used for silu alone"),
            (problem.gate_up.bias_dtype is problem.down.bias_dtype is None, "its fused experts get no bias"),
            (not problem.weights_on_input, "it does not weigh an expert's input"),
        )


def distinct(routing: Routing, experts: int) -> Routing:
    """As int32 and float32, with no id twice for a token: the vendors' sorts would lose a slot.

    The first slot of an id gets the weights of all. The others, and those to skip, get the id `experts`.
    """
    ids, weights = routing
    is_same = ids[:, :, None] == ids[:, None, :]
    is_kept = (ids >= 0) & (ids < experts) & ~is_same.tril(-1).any(-1)
    summed = torch.where(is_same, weights.float()[:, None, :], 0.0).sum(-1)
    return Routing(torch.where(is_kept, ids, experts).int().contiguous(), torch.where(is_kept, summed, 0.0))


def with_special_rows(out: torch.Tensor, x: torch.Tensor, routing: Routing, experts: int) -> torch.Tensor:
    """Their quantizers turn NaN and Inf into numbers, and AITER's divides a row of zeros by 0."""
    amax = x.abs().amax(-1, keepdim=True)
    is_idle = (amax == 0) | (routing.ids == experts).all(-1, keepdim=True)
    return out.masked_fill_(~amax.isfinite(), torch.nan).masked_fill_(is_idle, 0)
