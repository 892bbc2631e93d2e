"""The quantized counterpart of torch.nn.Linear."""

from dataclasses import replace
from typing import Any, NoReturn

import torch

from lowprec import ops, validation
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import Format
from lowprec.formats.recipes import parse_recipe
from lowprec.nn.layer import STATIC_SCALES, QuantizedLayer, autocast_dtype
from lowprec.nn.weight import QuantizedWeight
from lowprec.ops.gemm_problems import activation_request, check_operands
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import is_any_autocast_on, needs_module_call


def _check_weight(weight: object) -> None:
    if not isinstance(weight, QuantizedTensor) or len(weight.shape) not in (2, 3):
        raise ArgumentError(
            f"weight must be a QuantizedTensor of shape [out, in] or [batch, out, in], not {weight!r:.100}."
        )


class Linear(QuantizedLayer, torch.nn.Linear):  # type: ignore[misc]
    """`lowprec.linear` as a layer. It takes the same arguments, less the input.

    It is a `torch.nn.Linear`, so that tools which look for those, such as PEFT, find it.
    """

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: torch.Tensor | None = None,
        activations: Format | str | None = None,
        input_scale: validation.Scale | None = None,
        input_global_scale: validation.Scale | None = None,
    ) -> None:
        _check_weight(weight)
        *batches, out_features, in_features = weight.shape
        no_rows = torch.empty(*batches, 0, in_features, device=weight.device, dtype=weight.dtype)
        check_operands("x", no_rows, weight, bias)
        activation_request(no_rows, weight, activations, input_scale, input_global_scale)
        scales = [
            None if scale is None else validation.as_scale(name, scale, (), weight.device)
            for name, scale in zip(STATIC_SCALES, (input_scale, input_global_scale), strict=True)
        ]
        super().__init__(QuantizedWeight(weight), bias, activations, *scales)
        self.out_features = out_features
        self.in_features = in_features

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, recipe: str) -> "Linear":
        """A quantized copy of `layer`, which shares its bias."""
        weights, activations = parse_recipe(recipe)
        if isinstance(layer, Linear):
            raise ArgumentError("layer is quantized already; pass the torch.nn.Linear that it came from.")
        if not isinstance(layer, torch.nn.Linear):
            raise ArgumentError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}.")
        return cls(ops.quantize(layer.weight, weights), layer.bias, activations).train(layer.training)

    def reset_parameters(self) -> NoReturn:
        raise UnsupportedError("A quantized layer cannot be initialized; do that before you quantize it.")

    def _under_autocast(self, x: Any) -> tuple[Any, torch.Tensor | None]:
        """The input and the bias as autocast would give them to torch.nn.Linear."""
        if not isinstance(x, QuantizedTensor):
            validation.check_float_tensor("x", x)
        if (dtype := autocast_dtype(x)) is None:
            return x, self.bias
        x = replace(x, dtype=dtype) if isinstance(x, QuantizedTensor) else x.to(dtype)
        return x, None if self.bias is None else self.bias.to(dtype)

    def forward(self, x: torch.Tensor | QuantizedTensor) -> torch.Tensor:
        """An `x` that is quantized already is multiplied as it is."""
        # As in QuantizedWeight.forward, the dictionaries are the quick way.
        try:
            bias: torch.Tensor | None = self._parameters["bias"]
            buffers = self._buffers
            input_scale, input_global_scale = buffers["input_scale"], buffers["input_global_scale"]
        except KeyError:
            bias, input_scale, input_global_scale = self.bias, self.input_scale, self.input_global_scale
        if is_any_autocast_on():
            x, bias = self._under_autocast(x)
        weight: Any = self._modules["qweight"]
        multiply = weight if needs_module_call(weight) else weight.forward
        return multiply(x, bias, self.activations, input_scale, input_global_scale)

    def as_function_call(self, x: torch.Tensor | QuantizedTensor) -> tuple[Any, ...]:
        """The function that `self(x)` stands for, and then its arguments."""
        x, bias = self._under_autocast(x)
        if isinstance(x, QuantizedTensor):
            return ops.scaled_mm, x, self.weight, bias
        return ops.linear, x, self.weight, bias, self.activations, self.input_scale, self.input_global_scale

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weights={self.qweight.format}, activations={self.activations}"
        )
