"""The interfaces of a mixture of experts: one grouped GEMM, and the whole layer."""

from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple

import torch

from lowprec.activations import Activation
from lowprec.formats import Format
from lowprec.interfaces.base import Implementation, Operand, unmet
from lowprec.interfaces.quantize import QuantizeProblem
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor


class Routing(NamedTuple):
    """Both are [T, k]. Their values are unchecked, and an id outside [0, E) marks a slot to skip."""

    ids: torch.Tensor
    weights: torch.Tensor


class Projection(NamedTuple):
    w: QuantizedTensor  # [E, N, K]
    bias: torch.Tensor | None  # [E, N]
    input_scale: torch.Tensor | None  # static, of shape () or [E]; for NVFP4, the global scale


# run(a, w, offsets, bias). The values of `offsets` are unchecked: bad ones must give NaN.
GroupedPlan = Callable[
    [torch.Tensor | QuantizedTensor, QuantizedTensor, torch.Tensor, torch.Tensor | None], torch.Tensor
]
# run(x, routing, gate_up, down)
MoEPlan = Callable[[torch.Tensor, Routing, Projection, Projection], torch.Tensor]


class GroupedProblem(NamedTuple):
    device: torch.device
    target: Target
    a: Operand
    w: Operand
    experts: int
    n: int
    k: int
    bias_dtype: torch.dtype | None
    out_dtype: torch.dtype
    # The rest is for the built-in backends alone.
    row_bucket: int  # of all groups together
    group_bucket: int  # the rows that hold most groups whole, under even routing
    transposed: bool = False  # for a gradient: floats [M, N] by the weight itself, to [M, K]
    tiling: Hashable = None  # a known answer's: that of the problem which it stands for

    @property
    def operation(self) -> str:
        return GroupedMM.operation

    @property
    def format(self) -> Format | None:
        return self.w.format

    @property
    def formats(self) -> tuple[Format | None, ...]:
        return self.a.format, self.w.format


class MoEProblem(NamedTuple):
    device: torch.device
    target: Target
    dtype: torch.dtype  # of x and of the result
    gate_up: GroupedProblem
    down: GroupedProblem
    top_k: int
    activation: Activation
    weights_on_input: bool
    # What quantizes each GEMM's input, if anything does.
    gate_up_quantize: QuantizeProblem | None
    down_quantize: QuantizeProblem | None
    has_expert_scales: bool  # down's static scale is [E]

    @property
    def operation(self) -> str:
        return MoE.operation

    @property
    def format(self) -> Format | None:
        return self.gate_up.format

    @property
    def formats(self) -> tuple[Format | None, ...]:
        return *self.gate_up.formats, *self.down.formats


class GroupedMM(Implementation[GroupedProblem, GroupedPlan]):
    """Plans `run(a, w, offsets, bias) -> Tensor`, for a [M, K] sorted by expert, and w [E, N, K]."""

    operation = "grouped_mm"
    transposes: ClassVar[bool] = False

    def undeclared(self, problem: GroupedProblem) -> list[str]:
        return super().undeclared(problem) or unmet(
            (self.transposes or not problem.transposed, "it has no backward pass")
        )


class MoE(Implementation[MoEProblem, MoEPlan]):
    """Plans `run(x, routing, gate_up, down) -> Tensor`, a whole layer of experts."""

    operation = "moe"
