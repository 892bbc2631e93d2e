"""QuantizedTensor: codes, their scales, and what is needed to read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from lowprec import checks
from lowprec.errors import ArgumentError
from lowprec.formats import (
    FN,
    NVFP4_BLOCK,
    Format,
    convert_fp8,
    parse_format,
    resolve_group_size,
    scale_shape,
)
from lowprec.layouts import LAYOUTS, LINEAR, PREPARED, check_layout
from lowprec.platform import parse_device

# A QuantizedTensor as an operator's arguments. Its dtype plays no part there.
SCHEMA = (
    "Tensor {0}, Tensor {0}_scale, Tensor? {0}_global_scale, str {0}_format, str {0}_layout, int? {0}_group"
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

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, whatever their packing."""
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
        global_scale: checks.Scale | None = None,
        layout: str = LINEAR,
        group_size: int | None = None,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "QuantizedTensor":
        """Check codes and scales that were made elsewhere, and wrap them without a copy."""
        format = parse_format(format)
        check_layout(layout, format)
        checks.check_float_dtype("dtype", dtype)
        checks.check_tensor("data", data)
        checks.check_tensor("scale", scale)
        checks.check_device("scale", scale.device, "data", data.device)
        if data.ndim == 0:
            raise ArgumentError("data has shape (), and needs at least one dimension.")
        typed = _nvfp4_parts if format is Format.NVFP4 else _fp8_parts
        parts = typed(data.detach(), scale.detach(), global_scale)
        result = cls(*parts, format, layout, resolve_group_size(format, group_size), dtype)
        if shape is not None and tuple(shape) != result.shape:
            raise ArgumentError(f"shape is {tuple(shape)}, but data holds {tuple(result.shape)} values.")
        expected = scale_shape(format, result.shape, result.group_size)
        if format is Format.FP8_TENSOR and scale.numel() == 1:
            result.scale = result.scale.reshape(expected)
        if result.scale.shape != expected:
            raise ArgumentError(
                f"scale has shape {tuple(scale.shape)}, but {format.value} values of shape "
                f"{tuple(result.shape)} need {expected} in layout {layout!r}."
            )
        return result

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that the codes stand for, computed in float32 and rounded once to `dtype`."""
        checks.check_float_dtype("dtype", dtype)
        return torch.ops.lowprec.dequantize(*flatten(self), dtype)

    def to(
        self, device: torch.device | str | int | None = None, *, fp8_dtype: torch.dtype | None = None
    ) -> "QuantizedTensor":
        """The same values on another device, or with the other kind of FP8 code."""
        device = self.device if device is None else parse_device(device)
        data, scale = self.data.to(device), self.scale.to(device)
        if fp8_dtype is not None:
            checks.check_fp8_dtype("fp8_dtype", fp8_dtype)
            if self.format is Format.NVFP4:
                raise ArgumentError("fp8_dtype does not apply to nvfp4; leave it out.")
            if fp8_dtype != data.dtype:
                data, scale = convert_fp8(data, scale)
        global_scale = None if self.global_scale is None else self.global_scale.to(device)
        return QuantizedTensor(
            data, scale, global_scale, self.format, self.layout, self.group_size, self.dtype
        )

    def with_layout(self, layout: str) -> "QuantizedTensor":
        """The same values with their bytes in another order."""
        if layout != self.layout:
            check_layout(layout, self.format)
        return rearranged(self, layout)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self.format.value}, shape={tuple(self.shape)}, layout={self.layout!r}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # The prepared layout may change between releases, and plain pickle cannot load float8 tensors.
        q = self.with_layout(LINEAR) if self.layout == PREPARED else self
        scale = q.scale.view(torch.uint8) if q.format is Format.NVFP4 else q.scale
        facts = (q.format.value, q.layout, q.group_size, q.dtype)
        return _unpickle, (
            q.data.view(torch.uint8),
            q.data.dtype,
            scale,
            q.scale.dtype,
            q.global_scale,
            *facts,
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        # Having this method also keeps nn.TransformerEncoderLayer off its fused path, which reads weights.
        raise ArgumentError(
            f"torch's {getattr(function, '__name__', function)} was given a QuantizedTensor. Use "
            "lowprec.linear or .dequantize(). If a module reads a layer's weight itself, name that "
            "layer in quantize_model's skip."
        )


def _nvfp4_parts(
    data: torch.Tensor, scale: torch.Tensor, global_scale: checks.Scale | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    if data.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise ArgumentError(f"nvfp4 data must be uint8, two codes to a byte, not {data.dtype}.")
    if scale.dtype not in (FN, torch.uint8):
        raise ArgumentError(f"nvfp4 scale must be float8_e4m3fn or its bytes as uint8, not {scale.dtype}.")
    check_nvfp4_width(2 * data.shape[-1])
    if global_scale is None:
        raise ArgumentError("nvfp4 needs a global_scale; pass 1.0 if the block scales are the whole scale.")
    per_row = isinstance(global_scale, torch.Tensor) and global_scale.numel() != 1
    shape = (*data.shape[:-1], 1) if per_row else ()
    return (
        data.view(torch.uint8),
        scale.view(FN),
        checks.as_scale("global_scale", global_scale, shape, data.device),
    )


def _fp8_parts(
    data: torch.Tensor, scale: torch.Tensor, global_scale: checks.Scale | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    checks.check_fp8_dtype("FP8 data", data.dtype)
    if scale.dtype != torch.float32:
        raise ArgumentError(f"An FP8 scale must be float32, not {scale.dtype}; convert it with .float().")
    if global_scale is not None:
        raise ArgumentError("global_scale is for nvfp4; FP8 formats have only scale.")
    checks.check_scale_values("scale", scale)
    return data, scale, None


def check_nvfp4_width(k: int) -> None:
    if k % NVFP4_BLOCK:
        raise ArgumentError(
            f"nvfp4 needs a last dimension that is a multiple of {NVFP4_BLOCK}, not {k}; "
            "pad it or use an FP8 format."
        )


def rearranged(q: QuantizedTensor, layout: str) -> QuantizedTensor:
    if layout == q.layout:
        return q
    data, scale = LAYOUTS[layout].from_linear(*LAYOUTS[q.layout].to_linear(q.data, q.scale.view(torch.uint8)))
    return QuantizedTensor(data, scale.view(FN), q.global_scale, q.format, layout, q.group_size, q.dtype)


def flatten(q: QuantizedTensor) -> tuple[Any, ...]:
    """`q` in the order of SCHEMA."""
    return q.data, q.scale, q.global_scale, q.format.value, q.layout, q.group_size


def unflatten(arguments: Sequence[Any], dtype: torch.dtype) -> QuantizedTensor:
    data, scale, global_scale, format, layout, group_size = arguments
    return QuantizedTensor(data, scale, global_scale, parse_format(format), layout, group_size, dtype)


def _unpickle(
    data: torch.Tensor, data_dtype: torch.dtype, scale: torch.Tensor, scale_dtype: torch.dtype, *rest: Any
) -> QuantizedTensor:
    """Users' pickles name this function: keep its place and its arguments."""
    return unflatten((data.view(data_dtype), scale.view(scale_dtype), *rest[:-1]), rest[-1])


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
