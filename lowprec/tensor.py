"""QuantizedTensor: codes, their scales, and what is needed to read them."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec import validation
from lowprec.errors import ArgumentError, warn_once
from lowprec.formats import (
    FN,
    FP8_BLOCK,
    NVFP4_BLOCK,
    Format,
    convert_fp8,
    parse_format,
    resolve_group_size,
)
from lowprec.formats.layouts import LAYOUTS, LINEAR, PRIVATE_LAYOUTS, check_layout
from lowprec.parts import checked_fp8_scale, checked_nvfp4
from lowprec.platform import fp8_dtype_after_move, parse_device

# A QuantizedTensor as an operator's arguments. Its dtype plays no part there.
SCHEMA = (
    "Tensor {0}, Tensor {0}_scale, Tensor? {0}_global_scale, "
    "str {0}_format, str {0}_layout, int? {0}_group, SymInt[]? {0}_shape"
)
PARTS = len(SCHEMA.split(","))


@dataclass(slots=True, eq=False, repr=False)
class QuantizedTensor:
    """The result of `lowprec.quantize`. To wrap existing bytes, use `from_parts`, which checks them."""

    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None
    format: Format
    layout: str
    group_size: int | None
    dtype: torch.dtype  # of the source, and of a product by default
    _shape: tuple[int, ...] | None = None  # only where padded data does not show it

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, whatever their packing."""
        if self._shape is not None:
            return torch.Size(self._shape)
        stored = self.data.shape
        return torch.Size((*stored[:-1], 2 * stored[-1])) if self.format is Format.NVFP4 else stored

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scale, self.global_scale) if part is not None)

    @classmethod
    def from_parts(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        format: Format | str,
        *,
        global_scale: validation.Scale | None = None,
        layout: str = LINEAR,
        group_size: int | None = None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "QuantizedTensor":
        """Check codes and scales that were made elsewhere, and wrap them without a copy."""
        format = parse_format(format)
        check_layout(layout, format)
        validation.check_float_dtype("dtype", dtype)
        validation.check_tensor("data", data)
        validation.check_tensor("scale", scale)
        validation.check_device("scale", scale.device, "data", data.device)
        if data.ndim == 0:
            raise ArgumentError("data has shape (), and needs at least one dimension.")
        group_size, data, scale = resolve_group_size(format, group_size), data.detach(), scale.detach()
        if format is Format.NVFP4:
            data, scale, global_scale, shape = checked_nvfp4(data, scale, global_scale, layout, shape)
            return nvfp4_tensor(data, scale, global_scale, layout, shape, dtype)
        if global_scale is not None:
            raise ArgumentError("global_scale is for nvfp4; FP8 formats have only scale.")
        scale = checked_fp8_scale(data, scale, format, group_size, shape)
        return QuantizedTensor(data, scale, None, format, LINEAR, group_size, dtype)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that the codes stand for, computed in float32 and rounded once to `dtype`."""
        validation.check_float_dtype("dtype", dtype)
        return torch.ops.lowprec.dequantize(*flatten(self), dtype)

    def to(
        self, device: torch.device | str | int | None = None, *, fp8_dtype: torch.dtype | None = None
    ) -> "QuantizedTensor":
        """The same values on another device, or with the other kind of FP8 code.

        Unless `fp8_dtype` is given, FP8 that moves to a chip with an FP8 unit takes that unit's type.
        """
        data, scale = self.data, self.scale
        if device is not None:
            data, scale = data.to(parse_device(device)), scale.to(parse_device(device))
            if fp8_dtype is None and self.format is not Format.NVFP4:
                fp8_dtype = fp8_dtype_after_move(self.device, data.device)
        if fp8_dtype is not None:
            validation.check_fp8_dtype("fp8_dtype", fp8_dtype)
            if self.format is Format.NVFP4:
                raise ArgumentError("fp8_dtype does not apply to nvfp4; leave it out.")
            if fp8_dtype != data.dtype:
                data, scale = convert_fp8(data, scale)
        global_scale = None if self.global_scale is None else self.global_scale.to(data.device)
        return unflatten((data, scale, global_scale, *flatten(self)[3:]), self.dtype)

    def with_layout(self, layout: str) -> "QuantizedTensor":
        """The same values with their bytes in another order."""
        if layout != self.layout:
            check_layout(layout, self.format)
            if torch.compiler.is_compiling() and self.format is Format.NVFP4:
                data, scale = torch.ops.lowprec.rearrange(*flatten(self), layout)
                return nvfp4_tensor(data, scale, self.global_scale, layout, self.shape, self.dtype)
        return rearranged(self, layout)

    def shard(self, dim: int, rank: int, world_size: int) -> "QuantizedTensor":
        """A copy of one of `world_size` equal parts along `dim`, with the same values.

        A cut through FP8 blocks or groups gives smaller groups, whose scales repeat.
        """
        return importlib.import_module("lowprec.sharding").shard(self, dim, rank, world_size)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format.value}, shape={tuple(self.shape)}, layout={self.layout!r}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Prepared layouts may change between releases, and plain pickle cannot load float8 tensors.
        q = self.with_layout(LINEAR) if self.layout in PRIVATE_LAYOUTS else self
        scale = q.scale.view(torch.uint8) if q.format is Format.NVFP4 else q.scale
        arguments = (q.data.view(torch.uint8), scale, *flatten(q)[2:])
        return _unpickle, (arguments, q.data.dtype, q.scale.dtype, q.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Keep a model running whose modules read a layer's weight themselves, as Mamba's do.

        Having this method also keeps nn.TransformerEncoderLayer off its fused path, which does so too.
        """
        name = getattr(function, "__name__", str(function))
        if (name.endswith("_") and not name.endswith("__")) or isinstance((kwargs or {}).get("out"), cls):
            raise ArgumentError(
                f"torch's {name} works in place, which a QuantizedTensor cannot; dequantize it."
            )
        warn_once(
            f"torch's {name} was given a QuantizedTensor, and dequantizes it at each call. Use "
            "lowprec.linear; or, if a module reads a layer's weight itself, skip that layer."
        )
        args, kwargs = pytree.tree_map_only(
            cls,
            lambda q: q.dequantize(q.dtype),
            (args, kwargs or {}),
            is_leaf=lambda value: isinstance(value, cls),
        )
        return function(*args, **kwargs)


def check_weight(w: object) -> None:
    if not isinstance(w, QuantizedTensor):
        raise ArgumentError(
            f"w must be a QuantizedTensor, not {type(w).__name__}; call lowprec.quantize first."
        )


def nvfp4_tensor(
    data: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor | None,
    layout: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> QuantizedTensor:
    hidden_shape = tuple(shape) if LAYOUTS[layout].pads_data else None
    scale = scale if scale.dtype == FN else scale.view(FN)
    return QuantizedTensor(data, scale, global_scale, Format.NVFP4, layout, NVFP4_BLOCK, dtype, hidden_shape)


def rearranged(q: QuantizedTensor, layout: str) -> QuantizedTensor:
    if layout == q.layout:
        return q
    is_nvfp4 = q.format is Format.NVFP4
    parts = q.data.view(torch.uint8), q.scale.view(torch.uint8) if is_nvfp4 else q.scale
    data, scale = LAYOUTS[layout].from_linear(*LAYOUTS[q.layout].to_linear(*parts, q.shape), q.shape)
    if is_nvfp4:
        return nvfp4_tensor(data, scale, q.global_scale, layout, q.shape, q.dtype)
    return replace(q, data=data.view(q.data.dtype), layout=layout)


def blocks_as_groups(q: QuantizedTensor) -> QuantizedTensor:
    """An `fp8_block` tensor as `fp8_group`: each row gets its block's scales."""
    scale = (
        q.scale.repeat_interleave(FP8_BLOCK, -2)[..., : q.shape[-2], :] if len(q.shape) > 1 else q.scale[0]
    )
    return replace(q, scale=scale, format=Format.FP8_GROUP)


def flatten(q: QuantizedTensor) -> tuple[Any, ...]:
    """`q` in the order of SCHEMA."""
    return q.data, q.scale, q.global_scale, q.format.value, q.layout, q.group_size, q._shape


def unflatten(arguments: Sequence[Any], dtype: torch.dtype) -> QuantizedTensor:
    data, scale, global_scale, format, layout, group_size, shape = arguments
    shape = None if shape is None else tuple(shape)
    return QuantizedTensor(data, scale, global_scale, parse_format(format), layout, group_size, dtype, shape)


def _unpickle(
    arguments: tuple[Any, ...], data_dtype: torch.dtype, scale_dtype: torch.dtype, dtype: torch.dtype
) -> QuantizedTensor:
    """Users' pickles name this function: keep its place and its arguments."""
    data, scale, *rest = arguments
    return unflatten((data.view(data_dtype), scale.view(scale_dtype), *rest), dtype)


def _leaves(q: QuantizedTensor) -> tuple[list[tuple[Any, torch.Tensor]], Any]:
    names = ("data", "scale") if q.global_scale is None else ("data", "scale", "global_scale")
    return [(pytree.GetAttrKey(name), getattr(q, name)) for name in names], (*flatten(q)[3:], q.dtype)


pytree.register_pytree_node(
    QuantizedTensor,
    lambda q: ([leaf for _, leaf in _leaves(q)[0]], _leaves(q)[1]),
    lambda leaves, facts: unflatten((*(*leaves, None)[:3], *facts[:-1]), facts[-1]),
    serialized_type_name="lowprec.QuantizedTensor",
    flatten_with_keys_fn=_leaves,
)
