"""The module that holds a layer's codes and scales. Tied layers share one, so they stay tied anywhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, Format
from lowprec.formats.layouts import LINEAR
from lowprec.ops import prepare
from lowprec.platform import fp8_dtype_after_move
from lowprec.tensor import QuantizedTensor, rearranged


class ExactBuffers(torch.nn.Module):
    """A module whose own buffers follow it to a device, but never take another dtype."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        originals = dict(self.named_buffers(recurse=False))
        self._buffers.update(dict.fromkeys(originals))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(originals)
        # Casts pass over integer tensors. The buffers change together, so a failed move leaves them whole.
        self._buffers.update({name: _apply_to_bits(fn, buffer) for name, buffer in originals.items()})
        return self


def _apply_to_bits(fn: Callable[[torch.Tensor], torch.Tensor], buffer: torch.Tensor) -> torch.Tensor:
    bits = buffer.view(torch.uint8 if buffer.element_size() == 1 else torch.int32)
    result = fn(bits)
    if result is bits:
        return buffer
    # Module.type() casts even integers.
    return (result if result.dtype == bits.dtype else bits.to(result.device)).view(buffer.dtype)


def _stored_parts(weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    parts = {"data": weight.data, "scale": weight.scale}
    if weight.layout != LINEAR:
        parts = {name: part.reshape(-1) for name, part in parts.items()}
    return parts if weight.global_scale is None else parts | {"global_scale": weight.global_scale}


class QuantizedWeight(ExactBuffers):
    """A weight, prepared for whichever device it is on. Its state dict is in the linear layout.

    Prepared buffers are kept flat. So when a tool such as `functional_call` puts a state dict's tensors
    in their place, the shapes tell which layout those are in.
    """

    data: torch.Tensor
    scale: torch.Tensor

    def __init__(self, weight: QuantizedTensor) -> None:
        super().__init__()
        self._hold(weight, copy=True)

    @torch.inference_mode(False)
    def _hold(self, weight: QuantizedTensor, copy: bool = False) -> None:
        """A copy belongs to this module alone, and a state dict can be loaded into it in any mode."""
        # Contiguous first, so that the only gaps are those that `prepare` makes.
        weight = prepare(pytree.tree_map(lambda part: (part.clone() if copy else part).contiguous(), weight))
        for name, part in _stored_parts(weight).items():
            self.register_buffer(name, part)
        self.format, self.layout, self.group_size = weight.format, weight.layout, weight.group_size
        self.dtype, self.shapes = weight.dtype, (tuple(weight.data.shape), tuple(weight.scale.shape))

    def tensor(self) -> QuantizedTensor:
        data, scale, layout = self.data, self.scale, LINEAR
        if self.layout != LINEAR and data.ndim != scale.ndim:
            raise ArgumentError("Only one of a weight's data and scale was replaced; replace both.")
        if data.ndim == 1:
            data, scale, layout = data.view(self.shapes[0]), scale.view(self.shapes[1]), self.layout
        global_scale = self._buffers.get("global_scale")
        return QuantizedTensor(data, scale, global_scale, self.format, layout, self.group_size, self.dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device, strides = self.data.device, self.data.stride()
        # Models cast a layer's input to `weight.dtype`, so that follows a cast although no byte does.
        dtype = fn(torch.empty(0, dtype=self.dtype, device=device)).dtype
        super()._apply(fn, recurse)
        self.dtype = dtype if dtype in FLOAT_DTYPES else self.dtype
        if self.data.device != device:
            weight, preferred = self.tensor(), fp8_dtype_after_move(device, self.data.device)
            self._hold(weight.to(fp8_dtype=None if weight.format is Format.NVFP4 else preferred))
        elif self.data.stride() != strides:
            self._hold(self.tensor())
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedWeight, (self.tensor(),)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = self.tensor().with_layout(LINEAR)
        destination.update(
            {prefix + name: getattr(weight, name).contiguous() for name, _ in self.named_buffers()}
        )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {name: prefix + name for name, _ in self.named_buffers()}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys.values()]
        missing = [key for key in keys.values() if key not in state_dict]
        missing_keys += missing
        if len(missing) == len(keys):
            return
        try:
            if missing:
                raise ArgumentError(
                    f"it lacks {', '.join(missing)}, and codes mean nothing without their scales."
                )
            parts = {name: state_dict[key] for name, key in keys.items()}
            self._load(parts, assign=local_metadata.get("assign_to_params_buffers", False))
        except ArgumentError as error:
            raise ArgumentError(f"Cannot load {prefix}* as {self.format.value}: {error}") from None

    def fp8_dtype_after_load(self, data: torch.Tensor, assign: bool) -> torch.dtype:
        """Assigning `data` moves the weight to its device."""
        return (fp8_dtype_after_move(self.data.device, data.device) if assign else None) or self.data.dtype

    def _load(self, parts: dict[str, Any], assign: bool) -> None:
        held = self.tensor()
        new = QuantizedTensor.from_parts(
            **parts, format=held.format, group_size=held.group_size, shape=held.shape, dtype=held.dtype
        )
        fp8_dtype = None if held.global_scale is not None else self.fp8_dtype_after_load(new.data, assign)
        new = new.to(None if assign else held.device, fp8_dtype=fp8_dtype)
        if assign:
            self._hold(new)
            return
        # In place, so that captured CUDA graphs see the new weight.
        stored = _stored_parts(rearranged(new, held.layout))
        for name, buffer in self.named_buffers():
            if stored[name].shape != buffer.shape:
                raise ArgumentError(
                    f"{name} has shape {tuple(parts[name].shape)}, not {tuple(buffer.shape)}."
                )
        for name, buffer in self.named_buffers():
            buffer.copy_(stored[name])
