"""QuantizedTensor: codes, their scales, and what is needed to read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowprec import sharding, validation
from lowprec.errors import ArgumentError
from lowprec.formats import (
    FN,
    Format,
    as_bits,
    check_layout,
    fp8,
    parse_format,
    part_shapes,
    resolve_group_size,
)
from lowprec.formats.layouts import LAYOUTS, LINEAR, PRIVATE_LAYOUTS, PUBLIC_LAYOUTS
from lowprec.parts import checked_global_scale, checked_parts
from lowprec.platform import fp8_dtype_after_move, parse_device
from lowprec.readonly import ReadOnly, write_refused
from lowprec.tensor_like import TensorLike

# A QuantizedTensor as an operator's arguments. Its dtype plays no part there.
SCHEMA = (
    "Tensor {0}, Tensor {0}_scale, Tensor? {0}_global_scale, "
    "str {0}_format, str {0}_layout, int? {0}_group, SymInt[]? {0}_shape"
)
PARTS = len(SCHEMA.split(","))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class QuantizedTensor(TensorLike):
    """The result of `lowprec.quantize`. To wrap existing bytes, use `from_parts`, which checks them."""

    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None
    format: Format
    layout: str
    group_size: int | None
    dtype: torch.dtype  # of the source, and of a GEMM's result by default
    _shape: tuple[int, ...] | None = None  # only where padded data does not show it

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, whatever their packing."""
        if self._shape is not None:
            return torch.Size(self._shape)
        stored = self.data.shape
        return torch.Size((*stored[:-1], stored[-1] * self.format.spec.values_per_byte))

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
        group_size = resolve_group_size(format, group_size)
        data, scale, shape = checked_parts(data.detach(), scale.detach(), format, layout, group_size, shape)
        global_scale = checked_global_scale(global_scale, format, shape, data.device)
        return assemble(data, scale, global_scale, format, layout, group_size, dtype, shape)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that the codes stand for, computed in float32 and rounded once to `dtype`."""
        validation.check_float_dtype("dtype", dtype)
        return torch.ops.lowprec.dequantize(*flatten(self), dtype)

    def to(
        self, device: torch.device | str | int | None = None, *, fp8_dtype: torch.dtype | None = None
    ) -> "QuantizedTensor":
        """The same values on another device, or with the other kind of FP8 code.

        Unless `fp8_dtype` is given, FP8 that moves to a chip with FP8 tensor cores takes their type.
        """
        q = self
        if device is not None:
            parts = (self.data, self.scale, self.global_scale)
            moved = [None if part is None else part.to(parse_device(device)) for part in parts]
            q = unflatten((*moved, *flatten(self)[3:]), self.dtype)
            if fp8_dtype is None and self.format.spec.follows_chip:
                fp8_dtype = fp8_dtype_after_move(self.device, q.device)
        if fp8_dtype is None:
            return q
        validation.check_fp8_dtype("fp8_dtype", fp8_dtype)
        if not self.format.spec.follows_chip:
            raise ArgumentError(f"fp8_dtype does not apply to {self.format.value}; leave it out.")
        return q if fp8_dtype == q.data.dtype else _in_other_fp8_type(q)

    def with_layout(self, layout: str) -> "QuantizedTensor":
        """The same values with their bytes in another order."""
        if layout != self.layout:
            check_layout(layout, self.format)
            if torch.compiler.is_compiling() and len(self.format.spec.layouts) > 1:
                data, scale = torch.ops.lowprec.rearrange(*flatten(self), layout)
                return _with_parts(self, data, scale, layout)
        return rearranged(self, layout)

    def shard(self, dim: int, rank: int, world_size: int) -> "QuantizedTensor":
        """A copy of one of `world_size` equal parts along `dim`, with the same values.

        A cut through FP8 blocks or groups gives smaller groups, whose scales repeat.
        """
        start, length = sharding.even_share(self.shape, dim, rank, world_size)
        linear = rearranged(self, LINEAR)
        part = sharding.narrowed(_parts(linear), dim % len(self.shape) - len(self.shape), start, length)
        return rearranged(replace(linear, **part._asdict()), public_layout(self))

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format.value}, shape={tuple(self.shape)}, layout={self.layout!r}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Prepared layouts may change between releases, and plain pickle cannot load float8 tensors.
        q = self.with_layout(LINEAR) if self.layout in PRIVATE_LAYOUTS else self
        data, scale, *rest = flatten(q)
        arguments = (as_bits(data), as_bits(scale), *rest)
        return _unpickle, (arguments, q.data.dtype, q.scale.dtype, q.dtype)


def _refuse_assignment(self: QuantizedTensor, name: str, value: object) -> None:
    if name != "requires_grad":
        raise write_refused(f"Setting a QuantizedTensor's {name}")
    self.requires_grad_(bool(value))


# A frozen dataclass may not define this itself, and its own message names no way out.
QuantizedTensor.__setattr__ = _refuse_assignment  # type: ignore[method-assign,assignment]


def check_weight(w: object) -> None:
    if not isinstance(w, QuantizedTensor):
        raise ArgumentError(
            f"w must be a QuantizedTensor, not {type(w).__name__}; call lowprec.quantize first."
        )


def assemble(
    data: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor | None,
    format: Format,
    layout: str,
    group_size: int | None,
    dtype: torch.dtype,
    shape: Sequence[int],
) -> QuantizedTensor:
    """Parts that are known to fit. The scales may be given as their bits."""
    hidden_shape = tuple(shape) if LAYOUTS[layout].pads_data else None
    scale = scale if scale.dtype == format.spec.scale_dtype else scale.view(format.spec.scale_dtype)
    return QuantizedTensor(data, scale, global_scale, format, layout, group_size, dtype, hidden_shape)


def nvfp4_tensor(
    data: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor | None,
    layout: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> QuantizedTensor:
    format = Format.NVFP4
    return assemble(data, scale, global_scale, format, layout, format.spec.block_columns, dtype, shape)


def _with_parts(q: QuantizedTensor, data: torch.Tensor, scale: torch.Tensor, layout: str) -> QuantizedTensor:
    data = data if data.dtype == q.data.dtype else data.view(q.data.dtype)
    return assemble(data, scale, q.global_scale, q.format, layout, q.group_size, q.dtype, q.shape)


def rearranged(q: QuantizedTensor, layout: str) -> QuantizedTensor:
    if layout == q.layout:
        return q
    linear_shapes = part_shapes(q.format, q.shape, LINEAR, q.group_size)
    linear = LAYOUTS[q.layout].to_linear(as_bits(q.data), as_bits(q.scale), *linear_shapes)
    return _with_parts(q, *LAYOUTS[layout].from_linear(*linear), layout)


def public_layout(q: QuantizedTensor) -> str:
    return q.layout if q.layout in PUBLIC_LAYOUTS else LINEAR


def _in_other_fp8_type(q: QuantizedTensor) -> QuantizedTensor:
    if q.data.dtype == FN:
        data, scale = fp8.to_fnuz(q.data, q.scale)
        return replace(q, data=data, scale=scale)
    linear = rearranged(q, LINEAR)
    data, scale = fp8.to_fn(linear.data, linear.scale, q.format.spec, q.group_size)
    return rearranged(replace(linear, data=data, scale=scale), q.layout)


def _parts(q: QuantizedTensor) -> sharding.Parts:
    return sharding.Parts(q.data, q.scale, q.global_scale, q.format, q.group_size)


def with_row_scales(q: QuantizedTensor) -> QuantizedTensor:
    """The same values, with no scale that two rows share."""
    return replace(q, **sharding.with_row_scales(_parts(q))._asdict())


def without_matrix_scales(q: QuantizedTensor) -> QuantizedTensor:
    """A stack's scale for each matrix as one for each row. Only the experts' kernels read the first."""
    if q.global_scale is not None and q.global_scale.shape[1:] == (1, 1):
        return replace(q, global_scale=q.global_scale.expand(*q.shape[:-1], 1))
    return with_row_scales(q) if q.format.spec.block_rows is None and q.scale.ndim == 3 else q


def plain_data(q: QuantizedTensor) -> torch.Tensor:
    """The codes, less the guard that a layer puts on them."""
    data = q.data
    return data.plain if type(data) is ReadOnly else data


def flatten(q: QuantizedTensor) -> tuple[Any, ...]:
    """`q` in the order of SCHEMA."""
    return plain_data(q), q.scale, q.global_scale, q.format.value, q.layout, q.group_size, q._shape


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
