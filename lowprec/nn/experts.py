"""The quantized counterpart of transformers' experts modules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from lowprec import ops, validation
from lowprec.activations import SwiGLU, parse_activation
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import Format, parse_format
from lowprec.nn.experts_form import DOWN, ExpertsForm, Origin
from lowprec.nn.layer import QuantizedLayer, autocast_dtype
from lowprec.nn.weight import QuantizedWeight
from lowprec.ops.experts.layer_call import run_experts
from lowprec.ops.experts.layer_problems import Options
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import is_any_autocast_on

# The children of `Experts`, in the order of `moe`'s arguments.
PROJECTIONS = ("gate_up", "down")


class StackedWeight(QuantizedWeight):
    def forward(self) -> tuple[Any, ...]:  # type: ignore[override]
        """The packing and the parts. They outlive the call, after which a hook may offload the parameters."""
        data = self.data
        return self._packing(data), data, self.scale, self.global_scale


class Projection(QuantizedLayer):
    """One of the experts' two GEMMs. It is no torch.nn.Linear, so that PEFT and the like pass over it."""

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: torch.Tensor | None,
        activations: Format | None,
        scale: torch.Tensor | None,
    ) -> None:
        is_global = activations is not None and activations.spec.has_global_scale
        scales = (None, scale) if is_global else (scale, None)
        super().__init__(StackedWeight(weight), bias, activations, *scales)

    @property
    def static_scale(self) -> torch.Tensor | None:
        """The input's scale, which for NVFP4 is the global one."""
        return self.input_global_scale if self.input_scale is None else self.input_scale

    def forward(self) -> tuple[Any, ...]:
        """`Experts` gets the operands by a call, so that hosts' hooks bring them to the device."""
        return *self.qweight(), self.bias, self.static_scale

    def extra_repr(self) -> str:
        return f"{tuple(self.qweight.shape)}, bias={self.bias is not None}, weights={self.qweight.format}"


def _kept_scale(name: str, scale: validation.Scale | None, weight: QuantizedTensor) -> torch.Tensor | None:
    if scale is None:
        return None
    is_single = not isinstance(scale, torch.Tensor) or scale.ndim == 0 or name == "gate_up_input_scale"
    return validation.as_scale(name, scale, () if is_single else weight.shape[:1], weight.device)


def _under_autocast(x: torch.Tensor) -> torch.Tensor:
    validation.check_float_tensor("x", x)
    return x.to(autocast_dtype(x) or x.dtype)


class Experts(torch.nn.Module):
    """`lowprec.moe` as a layer. It takes the same arguments, less the tokens and their routing.

    The children `gate_up` and `down` each have a `weight`, a `bias` and a `static_scale`.
    """

    # What `dequantize_model` puts back. Experts that were built by hand have none.
    origin: Origin | None = None

    def __init__(
        self,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        act_fn: str | SwiGLU = "silu",
        activations: Format | str | None = None,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        weights_on_input: bool = False,
        gate_up_input_scale: validation.Scale | None = None,
        down_input_scale: validation.Scale | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(gate_up, QuantizedTensor) or len(gate_up.shape) != 3:
            raise ArgumentError(
                f"gate_up must be a QuantizedTensor from lowprec.stack, not {gate_up!r:.100}."
            )
        self.num_experts, _, self.hidden_size = gate_up.shape
        # A call with no tokens checks all the rest.
        no_tokens = torch.empty(0, self.hidden_size, dtype=gate_up.dtype, device=gate_up.device)
        no_slots = no_tokens[:, :1]
        ops.moe(
            no_tokens,
            gate_up,
            down,
            no_slots.long(),
            no_slots,
            act_fn=act_fn,
            activations=activations,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            gate_up_input_scale=gate_up_input_scale,
            down_input_scale=down_input_scale,
        )
        self.act_fn = act_fn
        self.weights_on_input = bool(weights_on_input)
        format = None if activations is None else parse_format(activations)
        self.intermediate_size = down.shape[2]
        scale = _kept_scale("gate_up_input_scale", gate_up_input_scale, gate_up)
        self.gate_up = Projection(gate_up, gate_up_bias, format, scale)
        self.down = Projection(
            down, down_bias, format, _kept_scale("down_input_scale", down_input_scale, down)
        )

    @property
    def activations(self) -> Format | None:
        return self.gate_up.activations

    @property
    def form(self) -> ExpertsForm:
        sizes = self.num_experts, self.hidden_size, self.intermediate_size
        has_bias = self.gate_up.bias is not None or self.down.bias is not None
        return ExpertsForm(*sizes, self.act_fn, has_bias, weights_on_input=self.weights_on_input)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        if is_any_autocast_on():
            x = _under_autocast(x)
        gate_up, *gate_up_parts = self.gate_up()
        down, *down_parts = self.down()
        options = Options(
            gate_up, down, parse_activation(self.act_fn), self.activations, self.weights_on_input
        )
        return run_experts(options, x, topk_ids, topk_weights, *gate_up_parts, *down_parts)

    def as_function_call(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> tuple[Any, ...]:
        """The function that `self(x, topk_ids, topk_weights)` stands for, and then its arguments."""
        function = partial(
            ops.moe,
            act_fn=self.act_fn,
            activations=self.activations,
            gate_up_bias=self.gate_up.bias,
            down_bias=self.down.bias,
            weights_on_input=self.weights_on_input,
            gate_up_input_scale=self.gate_up.static_scale,
            down_input_scale=self.down.static_scale,
        )
        return function, _under_autocast(x), self.gate_up.weight, self.down.weight, topk_ids, topk_weights

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """These raise without `strict` too, or the model would go on with other experts than those saved."""
        if prefix + DOWN in state_dict:
            raise ArgumentError(
                f"The state dict has unquantized experts for {prefix}*, but the model's are quantized. Use "
                "lowprec.load_into on an unquantized model, which follows the state dict, or name the "
                "experts in skip."
            )
        if adapted := [key for key in state_dict if key.startswith(prefix) and "lora_" in key[len(prefix) :]]:
            raise UnsupportedError(
                f"{adapted[0]} belongs to an adapter on the experts' float weights, and these experts are "
                "quantized. Leave them unquantized by naming them in skip."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        side = ", weights_on_input=True" * self.weights_on_input
        return f"act_fn={self.act_fn}, activations={self.activations}{side}"


def experts_for(
    form: ExpertsForm,
    weights: Sequence[QuantizedTensor],
    biases: Sequence[torch.Tensor | None],
    activations: Format | None,
    scales: Sequence[torch.Tensor | None],
) -> Experts:
    """Those that compute what `form` says. Each sequence has gate_up's part, and then down's."""
    return Experts(
        *weights,
        act_fn=form.act_fn,
        activations=activations,
        gate_up_bias=biases[0],
        down_bias=biases[1],
        weights_on_input=form.weights_on_input,
        gate_up_input_scale=scales[0],
        down_input_scale=scales[1],
    )
