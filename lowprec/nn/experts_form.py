"""How a model holds its float experts, and what they compute."""

import copy
from typing import Any, NamedTuple

import torch

from lowprec.activations import SwiGLU, parse_activation
from lowprec.backends.reference.activations import activate

# transformers' names. Experts with no gate have an `up_proj` in place of the first.
GATE_UP = "gate_up_proj"
UP = "up_proj"
DOWN = "down_proj"
BIAS_SUFFIX = "_bias"


class ExpertsForm(NamedTuple):
    num_experts: int
    hidden_size: int
    intermediate_size: int
    act_fn: str | SwiGLU = "silu"
    has_bias: bool = False
    is_transposed: bool = False  # a matrix is [in, out]
    is_interleaved: bool = False  # the gate has the even outputs, and not the first half
    weights_on_input: bool = False

    @property
    def is_gated(self) -> bool:
        return self.act_fn != "relu2"

    @property
    def weight_names(self) -> tuple[str, str]:
        return GATE_UP if self.is_gated else UP, DOWN

    @property
    def matrix_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of one expert's gate_up and down, as [out, in]."""
        outputs = self.intermediate_size * (1 + self.is_gated)
        return (outputs, self.hidden_size), (self.hidden_size, self.intermediate_size)

    @property
    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for name, (n, k) in zip(self.weight_names, self.matrix_shapes, strict=True):
            shapes[name] = (self.num_experts, k, n) if self.is_transposed else (self.num_experts, n, k)
            if self.has_bias:
                shapes[name + BIAS_SUFFIX] = (self.num_experts, n)
        return shapes

    def _gate_first(self, name: str, values: torch.Tensor, dim: int) -> torch.Tensor:
        if name != GATE_UP or not self.is_interleaved:
            return values
        return values.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)

    def matrix(self, name: str, weights: torch.Tensor, expert: int | torch.Tensor) -> torch.Tensor:
        """One expert's part of the parameter `name`, as [out, in] with the gate's rows first."""
        values = weights.detach()[expert]
        return self._gate_first(name, values.mT if self.is_transposed else values, values.ndim - 2)

    def matrices(self, module: Any, expert: int) -> list[torch.Tensor]:
        return [self.matrix(name, getattr(module, name), expert) for name in self.weight_names]

    def bias(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """The bias of the weight `name`, with the gate's first."""
        return self._gate_first(name, values.detach(), 1)

    def biases(self, module: Any) -> list[torch.Tensor | None]:
        if not self.has_bias:
            return [None, None]
        given = {name: getattr(module, name + BIAS_SUFFIX) for name in self.weight_names}
        return [torch.nn.Parameter(self.bias(name, each), each.requires_grad) for name, each in given.items()]

    def as_parameter(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """The inverse of `matrix` and `bias`, for all the experts at once."""
        if name.startswith(GATE_UP) and self.is_interleaved:
            values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        return (values.mT if self.is_transposed and values.ndim == 3 else values).contiguous()

    def hidden(self, module: Any, expert: int, rows: torch.Tensor) -> torch.Tensor:
        """What a float expert's down projection gets for these inputs."""
        name = self.weight_names[0]
        weight = self.matrix(name, getattr(module, name), expert)
        bias = self.bias(name, getattr(module, name + BIAS_SUFFIX))[expert] if self.has_bias else None
        return activate(
            torch.nn.functional.linear(rows.to(weight), weight, bias), parse_activation(self.act_fn)
        )


def with_parameters(module: torch.nn.Module, parameters: dict[str, Any]) -> Any:
    """A copy of `module` that has these parameters, and none of its hooks."""
    twin: Any = object.__new__(type(module))
    patched = ("forward", "_hf_hook", "_old_forward", "_compiled_call_impl")
    vars(twin).update({name: value for name, value in vars(module).items() if name not in patched})
    torch.nn.Module.__init__(twin)
    twin._parameters.update(parameters)
    twin._modules.update(copy.deepcopy(module._modules))
    for name in parameters:
        vars(twin).pop(name, None)
    return twin.train(module.training)


class Origin(NamedTuple):
    """The float module that quantized experts stand for, less its parameters."""

    module: torch.nn.Module
    form: ExpertsForm

    @classmethod
    def of(cls, module: torch.nn.Module, form: ExpertsForm) -> "Origin":
        return cls(with_parameters(module, dict.fromkeys(form.parameter_shapes)), form)
