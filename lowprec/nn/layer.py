"""What every quantized layer holds: a weight, a bias, static input scales, and a record of its recipe."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import FN, FNUZ, FP8_DTYPES, Format, parse_format, rescaled
from lowprec.nn.buffers import ExactBuffers
from lowprec.nn.record import RECORD, Record
from lowprec.nn.sharded import is_sharded
from lowprec.nn.weight import QuantizedWeight
from lowprec.packing import code_dtype
from lowprec.platform import target_of
from lowprec.readonly import ReadOnly
from lowprec.tensor import QuantizedTensor

STATIC_SCALES = ("input_scale", "input_global_scale")
# In the first release's state dicts, which have no record.
SCALE_IS_FNUZ = "input_scale_is_fnuz"


def autocast_dtype(x: torch.Tensor | QuantizedTensor) -> torch.dtype | None:
    """The type that autocast would give torch.nn.Linear, if it is on."""
    device = x.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


class QuantizedLayer(ExactBuffers):
    """It follows moves, casts and state dicts. A subclass checks the parts, and computes with them."""

    bias: torch.nn.Parameter | None
    input_scale: torch.Tensor | None
    input_global_scale: torch.Tensor | None
    # The FP8 type that `input_scale` is for. Tied layers cannot ask their weight, which the first one moved.
    _scaled_for: torch.dtype | None = None

    def __init__(
        self,
        qweight: QuantizedWeight,
        bias: torch.Tensor | None,
        activations: Format | str | None,
        input_scale: torch.Tensor | None,
        input_global_scale: torch.Tensor | None,
    ) -> None:
        # The constructor of torch.nn.Linear, which a subclass may extend, would allocate a weight.
        torch.nn.Module.__init__(self)
        self.qweight = qweight
        self.activations = None if activations is None else parse_format(activations)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        for name, scale in zip(STATIC_SCALES, (input_scale, input_global_scale), strict=True):
            self.register_buffer(name, None if scale is None else scale.clone())
        self._scaled_for = self.input_fp8_dtype()
        self._write_record(qweight.device)

    @property
    def weight(self) -> QuantizedTensor:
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
        self.qweight = type(self.qweight)(weight)
        self._rescale_input(old, self.input_fp8_dtype())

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
