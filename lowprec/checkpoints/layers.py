"""One layer's tensors, checked against its scheme and turned into ours."""

from typing import NamedTuple

import torch

from lowprec.checkpoints.dialects.base import Names, Scheme
from lowprec.checkpoints.files import Tensors
from lowprec.formats import FN, FP8_BLOCK, FP8_DTYPES, FP8_NAN, NVFP4_BLOCK, Format, ceil_div
from lowprec.formats.numerics import divide
from lowprec.tensor import QuantizedTensor
from lowprec.validation import is_usable_scale

_EXPONENT_BIAS = 127


class StoredLayer(NamedTuple):
    weight: QuantizedTensor  # mapped from its file
    input_scale: torch.Tensor | None  # the global scale, for NVFP4 activations


def first_of(tensors: Tensors, prefix: str, names: tuple[str, ...]) -> str:
    """The first of these names that exists, or else the first."""
    return next((name for each in names if (name := f"{prefix}.{each}") in tensors), f"{prefix}.{names[0]}")


def is_quantized(tensors: Tensors, prefix: str, names: Names) -> bool:
    """Whether the layer has codes or a scale, whatever the config says."""
    codes = tensors.entries.get(first_of(tensors, prefix, (names.packed_codes, "weight")))
    has_scale = first_of(tensors, prefix, names.scale) in tensors
    return has_scale or (codes is not None and codes.is_quantized)


def read_checked(
    tensors: Tensors, name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]
) -> torch.Tensor:
    part = tensors.read(name)
    if part.dtype not in dtypes:
        raise tensors.error(name, f"is {part.dtype}, but the config asks for {dtypes[0]}")
    if part.shape != shape:
        raise tensors.error(name, f"has shape {tuple(part.shape)}, but the config asks for {shape}")
    return part


def read_scale(tensors: Tensors, name: str, *shapes: tuple[int, ...]) -> torch.Tensor:
    """In float32, and in the first of `shapes` that it has but for dimensions of 1."""
    scale = tensors.read(name)
    if scale.dtype == torch.uint8 and name.endswith("_inv"):
        scale = torch.exp2(scale.float() - _EXPONENT_BIAS)
    if not scale.is_floating_point():
        raise tensors.error(name, f"is {scale.dtype}, but a scale must be floating-point")
    fitting = [shape for shape in shapes if [size for size in shape if size != 1] == [*scale.squeeze().shape]]
    if not fitting or (scale.ndim == len(fitting[0]) and scale.shape != fitting[0]):
        raise tensors.error(name, f"has shape {tuple(scale.shape)}, but the config asks for {shapes[0]}")
    scale = scale.to(torch.float32, copy=True).reshape(fitting[0])
    if len(bad := scale[~is_usable_scale(scale)]):
        value = "NaN" if bad[0].isnan() else f"{bad[0]:g}"
        raise tensors.error(name, f"holds {value}, but a scale must be positive and finite")
    return scale


def _check_zero_points(tensors: Tensors, prefix: str, *parts: str) -> None:
    for name in (f"{prefix}.{part}_zero_point" for part in parts):
        if name in tensors and tensors.read(name).float().any():
            raise tensors.error(name, "is not zero, and asymmetric formats are not implemented")


def _global_scale(tensors: Tensors, name: str, names: Names) -> torch.Tensor:
    scale = read_scale(tensors, name, ())
    return divide(1.0, scale) if names.global_scales_multiply else scale


def _nvfp4(tensors: Tensors, prefix: str, names: Names, scheme: Scheme, n: int, k: int) -> QuantizedTensor:
    codes = f"{prefix}.{names.packed_codes}"
    blocks = first_of(tensors, prefix, names.scale)
    data = read_checked(tensors, codes, (torch.uint8,), (n, k // 2))
    if k % NVFP4_BLOCK:
        raise tensors.error(codes, f"has {k} columns, and nvfp4 needs a multiple of {NVFP4_BLOCK}")
    scale = read_checked(tensors, blocks, (FN,), (n, k // NVFP4_BLOCK))
    if scale.numel() and scale.view(torch.uint8).max() >= FP8_NAN[FN]:
        raise tensors.error(blocks, f"holds {'NaN' if scale.float().isnan().any() else 'a negative scale'}")
    global_scale = _global_scale(tensors, f"{prefix}.{names.global_scale}", names)
    return QuantizedTensor.from_parts(data, scale, scheme.weights, global_scale=global_scale)


def _fp8(tensors: Tensors, prefix: str, names: Names, scheme: Scheme, n: int, k: int) -> QuantizedTensor:
    data = read_checked(tensors, f"{prefix}.weight", FP8_DTYPES, (n, k))
    name = first_of(tensors, prefix, names.scale)
    if scheme.block is None:
        scale = read_scale(tensors, name, (1,) if scheme.weights is Format.FP8_TENSOR else (n, 1))
        return QuantizedTensor.from_parts(data, scale, scheme.weights)
    rows, columns = scheme.block
    scale = read_scale(tensors, name, (ceil_div(n, rows), ceil_div(k, columns)))
    if scheme.block == (FP8_BLOCK, FP8_BLOCK):
        return QuantizedTensor.from_parts(data, scale, Format.FP8_BLOCK)
    each_row = scale[torch.arange(n, device="cpu") // rows]
    return QuantizedTensor.from_parts(data, each_row, Format.FP8_GROUP, group_size=columns)


_READERS = {"nvfp4": _nvfp4, "fp8": _fp8}


def read_layer(
    tensors: Tensors, prefix: str, names: Names, scheme: Scheme, shape: tuple[int, int]
) -> StoredLayer:
    weight = _READERS[scheme.weights.spec.family](tensors, prefix, names, scheme, *shape)
    _check_zero_points(tensors, prefix, "weight", "input")
    if (name := f"{prefix}.weight_shape") in tensors and tensors.read(name).tolist() != [*shape]:
        raise tensors.error(name, f"contradicts the config, which asks for {shape}")
    if scheme.static and scheme.activations and scheme.activations.spec.has_global_scale:
        name = f"{prefix}.{names.input_global_scale}"
        return StoredLayer(weight, _global_scale(tensors, name, names) if name in tensors else None)
    name = first_of(tensors, prefix, names.input_scale)
    return StoredLayer(weight, read_scale(tensors, name, ()) if scheme.static and name in tensors else None)


def read_kv_scales(tensors: Tensors, attention: str, kv_heads: int) -> list[torch.Tensor] | None:
    """The dialects' names differ but do not clash, so all are tried."""
    spellings = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")
    names = [first_of(tensors, attention, tuple(each.format(part) for each in spellings)) for part in "kv"]
    if not any(name in tensors for name in names):
        return None
    _check_zero_points(tensors, attention, "k", "v")
    return [read_scale(tensors, name, (1,), (kv_heads,)) for name in names]
