"""The module that holds a layer's codes and scales. Tied layers share one, so they stay tied anywhere."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec import validation
from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, Format, part_shapes
from lowprec.formats.layouts import LINEAR
from lowprec.nn.buffers import in_own_dtype
from lowprec.nn.sharded import gathered, is_sharded, sharded_like
from lowprec.ops import prepare
from lowprec.ops.gemm import input_parts
from lowprec.ops.gemm_call import multiply
from lowprec.ops.gemm_options import Options
from lowprec.packing import Packing, as_integers, code_dtype, typed_parts, unpacked
from lowprec.platform import fp8_dtype_after_move
from lowprec.tensor import QuantizedTensor, rearranged

PARTS = ("data", "scale", "global_scale")


def _stored_parts(weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    parts = as_integers(weight)
    if weight.layout != LINEAR:
        parts |= {name: parts[name].reshape(-1) for name in ("data", "scale")}
    return parts


def _compact(part: torch.Tensor) -> torch.Tensor:
    """safetensors refuses a view of a larger buffer."""
    is_compact = part.is_contiguous() and part.nbytes == part.untyped_storage().nbytes()
    return part if is_compact else part.clone(memory_format=torch.contiguous_format)


def stored_weight(
    parts: Mapping[str, Any], format: Format, group_size: int | None, shape: torch.Size, dtype: torch.dtype
) -> QuantizedTensor:
    """From a state dict's parts, which are integers or, from the first release, of their own types."""
    for name, part in parts.items():
        validation.check_tensor(name, part)
    data, scale, global_scale = typed_parts(format, parts["data"], parts["scale"], parts.get("global_scale"))
    return QuantizedTensor.from_parts(
        data, scale, format, global_scale=global_scale, group_size=group_size, shape=shape, dtype=dtype
    )


class QuantizedWeight(torch.nn.Module):
    """A weight, prepared for whichever device it is on. Calling it is the GEMM, so hosts' hooks on it fire.

    Its parts are frozen integer parameters, and its state dict has them in the linear layout. Hosts put
    such tensors in the parameters' place, and move parameters behind a module's back, so a tensor has to
    show its own layout: a prepared one is flat, and a linear one has the weight's rank.
    """

    data: torch.nn.Parameter
    scale: torch.nn.Parameter
    global_scale: torch.nn.Parameter | None

    def __init__(self, weight: QuantizedTensor) -> None:
        super().__init__()
        for name in PARTS:
            self.register_parameter(name, None)
        self._prepared: Packing | None = None
        self.hold(weight, copy=True)

    @torch.inference_mode(False)
    def hold(self, weight: QuantizedTensor, copy: bool = False) -> None:
        """A copy belongs to this module alone, and a state dict can be loaded into it in any mode."""
        # Contiguous first, so that the only gaps are those that `prepare` makes.
        weight = pytree.tree_map(lambda part: (part.clone() if copy else part).contiguous(), weight)
        weight = self._arranged(weight)
        parts = _stored_parts(weight)
        for name in PARTS:
            self._set(name, parts.get(name))
        self.dtype = weight.dtype
        self.shape = weight.shape
        self._linear = Packing(weight.format, LINEAR, weight.group_size)
        if weight.layout != LINEAR:
            self._prepared = Packing(weight.format, weight.layout, weight.group_size, tuple(weight.shape))

    def _arranged(self, weight: QuantizedTensor) -> QuantizedTensor:
        return prepare(weight)

    def _set(self, name: str, part: torch.Tensor | None) -> None:
        """A parameter stays the same object where it can, since offloading hooks keep lists of them."""
        old = getattr(self, name)
        if part is not None and type(old) is torch.nn.Parameter and old.device == part.device:
            old.data = part
        else:
            setattr(self, name, None if part is None else torch.nn.Parameter(part, requires_grad=False))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_hf_hook" and getattr(value, "offload", False):
            self._await_offloaded(value.weights_map)

    def _await_offloaded(self, stored: Mapping[str, torch.Tensor]) -> None:
        """accelerate brings back a state dict's tensors, and wants placeholders of their shapes."""
        if self.data.ndim == 1 and stored["data"].ndim > 1:
            shapes = part_shapes(self.format, self.shape, LINEAR, self.group_size)
            for name, shape in zip(("data", "scale"), shapes, strict=True):
                self._set(name, getattr(self, name).new_empty(shape))

    @property
    def format(self) -> Format:
        return self._linear.format

    @property
    def group_size(self) -> int | None:
        return self._linear.group_size

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def code_dtype(self) -> torch.dtype:
        return code_dtype(self.format, self.data)

    def _packing(self, data: torch.Tensor) -> Packing:
        return self._prepared if self._prepared is not None and data.ndim == 1 else self._linear

    def tensor(self) -> QuantizedTensor:
        """It shares the parameters' memory. While those are sharded, it only describes the weight."""
        if is_sharded(self.data):
            format, layout, group_size, _ = self._packing(self.data)
            parts = (self.data, self.scale, self.global_scale)
            return QuantizedTensor(*parts, format, layout, group_size, self.dtype, tuple(self.shape))
        if (self.data.ndim == 1) != (self.scale.ndim == 1) and self._prepared is not None:
            raise ArgumentError("Only one of a weight's data and scale was replaced; replace both.")
        return unpacked(self._packing(self.data), self.data, self.scale, self.global_scale, self.dtype)

    def forward(
        self,
        x: torch.Tensor | QuantizedTensor,
        bias: torch.Tensor | None,
        activations: Format | None,
        input_scale: torch.Tensor | None,
        input_global_scale: torch.Tensor | None,
    ) -> torch.Tensor:
        parameters: dict[str, Any] = self._parameters
        # A module's attributes are slow to look up, but a host may have moved the parameters among those.
        try:
            data, scale, global_scale = parameters["data"], parameters["scale"], parameters["global_scale"]
        except KeyError:
            data, scale, global_scale = self.data, self.scale, self.global_scale
        if isinstance(x, QuantizedTensor):
            packing, parts = input_parts(x)
            options = Options(self._packing(data), packing, None, x.dtype)
            return multiply(options, *parts, data, scale, global_scale, bias)
        options = Options(self._packing(data), None, activations)
        return multiply(options, x, input_scale, input_global_scale, data, scale, global_scale, bias)

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        device = self.device
        strides = self.data.stride()
        # Models cast a layer's input to `weight.dtype`, so that follows a cast although no byte does.
        dtype = fn(torch.empty(0, dtype=self.dtype, device=device)).dtype
        # All are made before any is set, so that a failed move leaves the weight whole.
        results = {id(part): in_own_dtype(fn, part) for part in self.parameters()}
        super()._apply(lambda part: results[id(part)], recurse)
        results.clear()
        self.dtype = dtype if dtype in FLOAT_DTYPES else self.dtype
        if type(self.data) is torch.nn.Parameter and (self.device != device or self.data.stride() != strides):
            preferred = fp8_dtype_after_move(device, self.device) if self.device != device else None
            self.hold(self.tensor().to(fp8_dtype=preferred if self.format.spec.follows_chip else None))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tensor(),)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.data.ndim > 1 and self.data.is_contiguous():
            super()._save_to_state_dict(destination, prefix, keep_vars)
            return
        # Rows are mixed in a prepared layout, so a sharded weight is gathered, rearranged and cut again.
        data, scale, global_scale = (gathered(getattr(self, name)) for name in PARTS)
        weight = unpacked(self._packing(data), data, scale, global_scale, self.dtype)
        for name, part in as_integers(rearranged(weight, LINEAR)).items():
            destination[prefix + name] = sharded_like(_compact(part), getattr(self, name))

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
        keys = {name: prefix + name for name, _ in self.named_parameters()}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys.values()]
        missing = [key for key in keys.values() if key not in state_dict]
        missing_keys += missing
        # torch.distributed fills what a state dict lacks with the parameters, which may be prepared.
        are_own = all(state_dict.get(key) is getattr(self, name) for name, key in keys.items())
        if are_own or len(missing) == len(keys):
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
        return (fp8_dtype_after_move(self.device, data.device) if assign else None) or self.code_dtype

    def _load(self, parts: dict[str, Any], assign: bool) -> None:
        old = self.tensor()
        whole = {name: gathered(part) for name, part in parts.items()}
        new = stored_weight(whole, old.format, old.group_size, old.shape, old.dtype)
        fp8_dtype = self.fp8_dtype_after_load(new.data, assign) if old.format.spec.follows_chip else None
        new = new.to(None if assign else old.device, fp8_dtype=fp8_dtype)
        if assign and not is_sharded(self.data):
            self.hold(new)
            return
        stored = _stored_parts(rearranged(new, old.layout))
        for name, parameter in self.named_parameters():
            if stored[name].shape != parameter.shape:
                raise ArgumentError(
                    f"{name} has shape {tuple(parts[name].shape)}, not {tuple(parameter.shape)}."
                )
        for name, parameter in list(self.named_parameters()):
            part = sharded_like(stored[name], parameter)
            if assign:
                self._set(name, part)
            else:
                parameter.copy_(part)  # in place, so that captured CUDA graphs see the new weight
