"""The quantized counterpart of torch.nn.Linear."""

from collections.abc import Callable
from typing import Any

import torch

from lowprec import ops, validation
from lowprec.errors import ArgumentError
from lowprec.formats import FN, FNUZ, FP8_DTYPES, Format, parse_format, rescaled
from lowprec.formats.recipes import parse_recipe
from lowprec.nn import shortcut
from lowprec.nn.weight import ExactBuffers, QuantizedWeight
from lowprec.ops.gemm import activation_request
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The type that autocast would give torch.nn.Linear, if it is on."""
    device = x.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


_SCALE_IS_FNUZ = "input_scale_is_fnuz"


class Linear(ExactBuffers):
    """`lowprec.linear` as a layer. It takes the same arguments, less the input."""

    bias: torch.nn.Parameter | None
    input_scale: torch.Tensor | None
    input_global_scale: torch.Tensor | None
    # The FP8 type that `input_scale` is for. Tied layers cannot ask their weight, which the first one moved.
    _scaled_for: torch.dtype | None = None

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: torch.Tensor | None = None,
        activations: Format | str | None = None,
        input_scale: validation.Scale | None = None,
        input_global_scale: validation.Scale | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedTensor) or len(weight.shape) != 2:
            raise ArgumentError(f"weight must be a QuantizedTensor of shape [out, in], not {weight!r:.100}.")
        self.qweight = QuantizedWeight(weight)
        self.out_features, self.in_features = weight.shape
        no_rows = torch.empty(0, self.in_features, device=weight.device, dtype=weight.dtype)
        activation_request(no_rows, weight, bias, activations, input_scale, input_global_scale)
        self.activations = None if activations is None else parse_format(activations)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        for name, scale in (("input_scale", input_scale), ("input_global_scale", input_global_scale)):
            kept = None if scale is None else validation.as_scale(name, scale, (), weight.device).clone()
            self.register_buffer(name, kept)
        self._scaled_for = self.input_fp8_dtype()

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, recipe: str) -> "Linear":
        """A quantized copy of `layer`, which shares its bias."""
        weights, activations = parse_recipe(recipe)
        if not isinstance(layer, torch.nn.Linear):
            raise ArgumentError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}.")
        return cls(ops.quantize(layer.weight, weights), layer.bias, activations).train(layer.training)

    @property
    def weight(self) -> QuantizedTensor:
        return self.qweight.tensor()

    def input_fp8_dtype(self) -> torch.dtype:
        data = self.qweight.data
        return data.dtype if data.dtype in FP8_DTYPES else target_of(data.device).fp8_dtype

    def _rescale_input(self, old: torch.dtype, new: torch.dtype) -> None:
        if self.input_scale is not None:
            self.input_scale = rescaled(self.input_scale, old, new)
        self._scaled_for = new

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        old = self._scaled_for or self.input_fp8_dtype()
        super()._apply(fn, recurse)
        self._rescale_input(old, self.input_fp8_dtype())
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._scaled_for is not None:
            self._rescale_input(self._scaled_for, self.input_fp8_dtype())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """FP8 codes show which type the input's scale is for. Beside NVFP4 codes, a flag says it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.input_scale is not None and self.qweight.format is Format.NVFP4:
            destination[prefix + _SCALE_IS_FNUZ] = torch.tensor(
                (self._scaled_for or self.input_fp8_dtype()) == FNUZ
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *arguments: Any
    ) -> None:
        scale, data = state_dict.get(prefix + "input_scale"), state_dict.get(prefix + "qweight.data")
        assign, held = local_metadata.get("assign_to_params_buffers", False), self.qweight.data
        data = data if isinstance(data, torch.Tensor) else held
        saved = new = held.dtype
        if self.qweight.format is Format.NVFP4:
            saved = new = target_of((data if assign else held).device).fp8_dtype
            # A state dict from before there was a flag is taken as it is.
            if (is_fnuz := state_dict.pop(prefix + _SCALE_IS_FNUZ, None)) is not None:
                saved = FNUZ if is_fnuz else FN
        elif data is not held and data.dtype in FP8_DTYPES:
            saved, new = data.dtype, self.qweight.fp8_dtype_after_load(data, assign)
        self._rescale_input(self._scaled_for or self.input_fp8_dtype(), new)
        if isinstance(scale, torch.Tensor):
            state_dict[prefix + "input_scale"] = rescaled(scale, saved, new)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *arguments)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if (
            torch.compiler.is_compiling()
            or type(x) is not torch.Tensor
            or not x.is_cuda
            or x.is_nested
            or x.layout is not torch.strided
        ):
            return self.checked_forward(x)
        # Straight from the dictionaries, because a module's attributes are slow to look up.
        weight: Any = self._modules["qweight"]
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        trains = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
        if trains or torch.is_autocast_enabled("cuda"):
            return self.checked_forward(x)
        facts = (self.activations, weight.format, weight.layout, weight.group_size, weight.shapes)
        return shortcut.forward(self, x, facts, (bias, *weight._buffers.values(), *self._buffers.values()))

    def checked_forward(self, x: torch.Tensor) -> torch.Tensor:
        validation.check_float_tensor("x", x)
        bias: torch.Tensor | None = self.bias
        if (dtype := autocast_dtype(x)) is not None:
            x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        return ops.linear(x, self.weight, bias, self.activations, self.input_scale, self.input_global_scale)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weights={self.qweight.format}, activations={self.activations}"
        )
