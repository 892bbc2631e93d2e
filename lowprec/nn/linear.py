"""The quantized counterpart of torch.nn.Linear."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch

from lowprec import ops, validation
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import FN, FNUZ, FP8_DTYPES, Format, parse_format, rescaled
from lowprec.formats.recipes import parse_recipe
from lowprec.nn.buffers import ExactBuffers
from lowprec.nn.record import RECORD, Record
from lowprec.nn.sharded import is_sharded
from lowprec.nn.weight import QuantizedWeight
from lowprec.ops.gemm_problems import activation_request, check_operands
from lowprec.packing import code_dtype
from lowprec.platform import target_of
from lowprec.readonly import ReadOnly
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import is_any_autocast_on


def autocast_dtype(x: torch.Tensor | QuantizedTensor) -> torch.dtype | None:
    """The type that autocast would give torch.nn.Linear, if it is on."""
    device = x.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


STATIC_SCALES = ("input_scale", "input_global_scale")
# In the first release's state dicts, which have no record.
SCALE_IS_FNUZ = "input_scale_is_fnuz"


def _check_weight(weight: object) -> None:
    if not isinstance(weight, QuantizedTensor) or len(weight.shape) not in (2, 3):
        raise ArgumentError(
            f"weight must be a QuantizedTensor of shape [out, in] or [batch, out, in], not {weight!r:.100}."
        )


class Linear(ExactBuffers, torch.nn.Linear):
    """`lowprec.linear` as a layer. It takes the same arguments, less the input.

    It is a `torch.nn.Linear`, so that tools which look for those, such as PEFT, find it.
    """

    bias: torch.nn.Parameter | None  # type: ignore[assignment]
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
        # torch's own constructor would allocate a weight.
        torch.nn.Module.__init__(self)
        _check_weight(weight)
        self.qweight = QuantizedWeight(weight)
        *batches, self.out_features, self.in_features = weight.shape
        no_rows = torch.empty(*batches, 0, self.in_features, device=weight.device, dtype=weight.dtype)
        check_operands("x", no_rows, weight, bias)
        activation_request(no_rows, weight, activations, input_scale, input_global_scale)
        self.activations = None if activations is None else parse_format(activations)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        for name, scale in (("input_scale", input_scale), ("input_global_scale", input_global_scale)):
            kept = None if scale is None else validation.as_scale(name, scale, (), weight.device).clone()
            self.register_buffer(name, kept)
        self._scaled_for = self.input_fp8_dtype()
        self._write_record(weight.device)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, recipe: str) -> "Linear":
        """A quantized copy of `layer`, which shares its bias."""
        weights, activations = parse_recipe(recipe)
        if isinstance(layer, Linear):
            raise ArgumentError("layer is quantized already; pass the torch.nn.Linear that it came from.")
        if not isinstance(layer, torch.nn.Linear):
            raise ArgumentError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}.")
        return cls(ops.quantize(layer.weight, weights), layer.bias, activations).train(layer.training)

    @property
    def weight(self) -> QuantizedTensor:  # type: ignore[override]
        """Its codes refuse writes. Assign a QuantizedTensor to replace it."""
        weight = self.qweight.tensor()
        if torch.compiler.is_compiling() or is_sharded(weight.data):
            return weight
        return replace(weight, data=ReadOnly.of(weight.data))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._replace_weight(value)
        else:
            super().__setattr__(name, value)

    def _replace_weight(self, weight: object) -> None:
        shape = self.weight.shape
        if not isinstance(weight, QuantizedTensor) or weight.shape != shape:
            raise ArgumentError(
                f"A quantized layer's weight can only be set to a QuantizedTensor of shape {tuple(shape)}, "
                f"not {type(weight).__name__}. Use lowprec.quantize, or change the model before quantizing."
            )
        old = self._scaled_for or self.input_fp8_dtype()
        self.qweight = QuantizedWeight(weight)
        self._rescale_input(old, self.input_fp8_dtype())

    def reset_parameters(self) -> NoReturn:
        raise UnsupportedError("A quantized layer cannot be initialized; do that before you quantize it.")

    def input_fp8_dtype(self) -> torch.dtype:
        dtype = self.qweight.code_dtype
        return dtype if self.qweight.format.spec.follows_chip else target_of(self.qweight.device).fp8_dtype

    def _rescale_input(self, old: torch.dtype, new: torch.dtype) -> None:
        if self.input_scale is not None:
            self.input_scale = rescaled(self.input_scale, old, new)
        self._scaled_for = new

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        old = self._scaled_for or self.input_fp8_dtype()
        super()._apply(fn, recurse)
        self._rescale_input(old, self.input_fp8_dtype())
        return self

    def record(self) -> Record:
        weight = self.qweight
        has_fp8 = self.input_scale is not None or weight.format.spec.follows_chip
        fp8_dtype = self.input_fp8_dtype() if weight.format.spec.follows_chip else self._scaled_for
        return Record(
            weights=weight.format,
            group_size=weight.group_size,
            activations=self.activations,
            dtype=weight.dtype,
            is_fnuz=has_fp8 and fp8_dtype == FNUZ,
        )

    @torch.inference_mode(False)
    def _write_record(self, device: torch.device) -> None:
        self.register_buffer(RECORD, self.record().tensor(device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._scaled_for is not None:
            self._rescale_input(self._scaled_for, self.input_fp8_dtype())
        self._write_record(self.qweight.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Anew, since the buffer does not follow a cast or an assignment, nor outlive `to_empty`.
        destination[prefix + RECORD] = self.record().tensor(self.get_buffer(RECORD).device)

    def _take_record(self, state_dict: dict[str, Any], prefix: str) -> Record | None:
        stored = state_dict.pop(prefix + RECORD, None)
        if stored is None or stored is self.get_buffer(RECORD) or getattr(stored, "is_meta", False):
            return None
        record = Record.read(prefix + RECORD, stored)
        theirs = record.arithmetic(any(prefix + name in state_dict for name in STATIC_SCALES))
        ours = self.record().arithmetic(any(getattr(self, name) is not None for name in STATIC_SCALES))
        if theirs != ours:
            raise ArgumentError(
                f"The state dict has {theirs} for {prefix}*, but the layer has {ours}. Quantize the model "
                "in the same way, or use lowprec.load_into, which follows the state dict."
            )
        return record

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *problems: Any,
    ) -> None:
        record = self._take_record(state_dict, prefix)
        is_fnuz = state_dict.pop(prefix + SCALE_IS_FNUZ, record and record.is_fnuz)
        assign = local_metadata.get("assign_to_params_buffers", False)
        scale = state_dict.get(prefix + "input_scale")
        data = state_dict.get(prefix + "qweight.data")
        weight = self.qweight
        device = data.device if assign and isinstance(data, torch.Tensor) else weight.device
        saved = new = self.input_fp8_dtype()
        if not weight.format.spec.follows_chip:
            saved = new = target_of(device).fp8_dtype
            if is_fnuz is not None:
                saved = FNUZ if is_fnuz else FN
        elif isinstance(data, torch.Tensor) and code_dtype(weight.format, data) in FP8_DTYPES:
            saved = code_dtype(weight.format, data)
            new = weight.fp8_dtype_after_load(data, assign)
            if record is not None and record.is_fnuz != (saved == FNUZ):
                raise ArgumentError(
                    f"{prefix}qweight.data was cast between the two FP8 types, which changes its values. "
                    "Load the state dict as it was saved, before sharding the model."
                )
        self._rescale_input(self._scaled_for or self.input_fp8_dtype(), new)
        if isinstance(scale, torch.Tensor):
            state_dict[prefix + "input_scale"] = rescaled(scale, saved, new)
        missing: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, *problems)
        missing_keys += [key for key in missing if key != prefix + RECORD]
        self._write_record(device)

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
            input_scale = self._buffers["input_scale"]
            input_global_scale = self._buffers["input_global_scale"]
        except KeyError:
            bias, input_scale, input_global_scale = self.bias, self.input_scale, self.input_global_scale
        if is_any_autocast_on():
            x, bias = self._under_autocast(x)
        weight: Any = self._modules["qweight"]
        return weight(x, bias, self.activations, input_scale, input_global_scale)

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
