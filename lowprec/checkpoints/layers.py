"""A stored layer, described apart from any host.

A dialect's `scheme_of` gives a layer's scheme, and `stored_tensors` the tensors that this stores.
`read_layer` checks them and `build_layer` makes the layer. `packing.layer_tensors` writes it back.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from lowprec.checkpoints.dialects.base import Names, Scheme, stored_scale_dtype
from lowprec.checkpoints.files import TensorSource
from lowprec.formats import FN, FP8_BLOCK, FP8_DTYPES, FP8_NAN, Format, ceil_div, rescaled
from lowprec.formats.mx import E8M0, E8M0_NAN
from lowprec.formats.numerics import divide
from lowprec.nn.linear import Linear
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor
from lowprec.validation import is_usable_scale

_EXPONENT_BIAS = 127


class TensorSpec(NamedTuple):
    """A tensor as lowprec writes it. Other tools may give a scale another float type, or more 1s."""

    names: tuple[str, ...]  # after the layer's; the first that exists counts
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The dimensions that are cut when the outputs or the inputs are sharded. None keeps it whole.
    output_axis: int | None = None
    input_axis: int | None = None


class StoredLayer(NamedTuple):
    weight: QuantizedTensor  # it may be mapped from its file
    activations: Format | None
    input_scale: torch.Tensor | None  # the global scale, for NVFP4 activations


def _scale_spec(names: Names, scheme: Scheme, n: int, k: int) -> TensorSpec:
    spec = scheme.weights.spec
    if scheme.weights is Format.FP8_TENSOR:
        return TensorSpec(names.scale, (1,), spec.scale_dtype)
    if scheme.weights is Format.FP8_TOKEN:
        return TensorSpec(names.scale, (n, 1), spec.scale_dtype, output_axis=0)
    rows, columns = scheme.block or (1, spec.block_columns or k)
    dtype = stored_scale_dtype(scheme.weights)
    return TensorSpec(names.scale, (ceil_div(n, rows), ceil_div(k, columns)), dtype, 0, 1)


def stored_tensors(names: Names, scheme: Scheme, shape: tuple[int, int]) -> dict[str, TensorSpec]:
    """For a weight of [out, in]: "codes", "scale" and, where the scheme has them, the other two scales."""
    n, k = shape
    spec = scheme.weights.spec
    code_dtype = torch.uint8 if spec.values_per_byte > 1 else FN
    specs = {
        "codes": TensorSpec((names.codes(scheme.weights),), (n, k // spec.values_per_byte), code_dtype, 0, 1),
        "scale": _scale_spec(names, scheme, n, k),
    }
    if spec.has_global_scale:
        specs["global_scale"] = TensorSpec((names.global_scale,), (1,), torch.float32)
    if scheme.static and scheme.activations:
        specs["input_scale"] = TensorSpec(_input_scale_names(names, scheme.activations), (1,), torch.float32)
    return specs


def first_of(tensors: TensorSource, prefix: str, names: tuple[str, ...]) -> str:
    """The first of these names that exists, or else the first."""
    return next((name for each in names if (name := f"{prefix}.{each}") in tensors), f"{prefix}.{names[0]}")


def read_checked(
    tensors: TensorSource, name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]
) -> torch.Tensor:
    part = tensors.read(name)
    if part.dtype not in dtypes:
        raise tensors.error(name, f"is {part.dtype}, but the config asks for {dtypes[0]}")
    if part.shape != shape:
        raise tensors.error(name, f"has shape {tuple(part.shape)}, but the config asks for {shape}")
    return part


def _unjudged_scale(tensors: TensorSource, name: str, *shapes: tuple[int, ...]) -> torch.Tensor:
    scale = tensors.read(name)
    if scale.dtype == torch.uint8 and name.endswith("_inv"):
        scale = torch.exp2(scale.float() - _EXPONENT_BIAS)
    if not scale.is_floating_point():
        raise tensors.error(name, f"is {scale.dtype}, but a scale must be floating-point")
    fitting = [shape for shape in shapes if [size for size in shape if size != 1] == [*scale.squeeze().shape]]
    if not fitting or (scale.ndim == len(fitting[0]) and scale.shape != fitting[0]):
        raise tensors.error(name, f"has shape {tuple(scale.shape)}, but the config asks for {shapes[0]}")
    return scale.to(torch.float32, copy=True).reshape(fitting[0])


def _judged(tensors: TensorSource, name: str, scale: torch.Tensor) -> torch.Tensor:
    if len(bad := scale[~is_usable_scale(scale)]):
        value = "NaN" if bad[0].isnan() else f"{bad[0]:g}"
        raise tensors.error(name, f"holds {value}, but a scale must be positive and finite")
    return scale


def read_scale(tensors: TensorSource, name: str, *shapes: tuple[int, ...]) -> torch.Tensor:
    """In float32, and in the first of `shapes` that it has but for dimensions of 1."""
    return _judged(tensors, name, _unjudged_scale(tensors, name, *shapes))


def check_zero_point(tensors: TensorSource, prefix: str, part: str) -> None:
    if (name := f"{prefix}.{part}_zero_point") in tensors and tensors.read(name).float().any():
        raise tensors.error(name, "is not zero, and asymmetric formats are not implemented")


def _global_scale(tensors: TensorSource, name: str, names: Names) -> torch.Tensor:
    scale = read_scale(tensors, name, ())
    return divide(1.0, scale) if names.global_scales_multiply else scale


def _codes_in_blocks(tensors: TensorSource, prefix: str, format: Format, stored: TensorSpec) -> torch.Tensor:
    name = first_of(tensors, prefix, stored.names)
    data = read_checked(tensors, name, (stored.dtype,), stored.shape)
    columns = data.shape[1] * format.spec.values_per_byte
    if columns % (block := format.spec.block_columns or 1):
        raise tensors.error(name, f"has {columns} columns, and {format} needs a multiple of {block}")
    return data


def _mx(
    tensors: TensorSource, prefix: str, names: Names, scheme: Scheme, specs: Mapping[str, TensorSpec]
) -> QuantizedTensor:
    data = _codes_in_blocks(tensors, prefix, scheme.weights, specs["codes"])
    blocks = first_of(tensors, prefix, specs["scale"].names)
    scale = read_checked(tensors, blocks, (torch.uint8, E8M0), specs["scale"].shape)
    if (scale.view(torch.uint8) == E8M0_NAN).any():
        raise tensors.error(blocks, "holds NaN")
    return QuantizedTensor.from_parts(data, scale, scheme.weights)


def _nvfp4(
    tensors: TensorSource, prefix: str, names: Names, scheme: Scheme, specs: Mapping[str, TensorSpec]
) -> QuantizedTensor:
    data = _codes_in_blocks(tensors, prefix, scheme.weights, specs["codes"])
    blocks = first_of(tensors, prefix, specs["scale"].names)
    scale = read_checked(tensors, blocks, (specs["scale"].dtype,), specs["scale"].shape)
    if scale.numel() and scale.view(torch.uint8).max() >= FP8_NAN[FN]:
        raise tensors.error(blocks, f"holds {'NaN' if scale.float().isnan().any() else 'a negative scale'}")
    global_scale = _global_scale(tensors, first_of(tensors, prefix, specs["global_scale"].names), names)
    return QuantizedTensor.from_parts(data, scale, scheme.weights, global_scale=global_scale)


def _mend_zero_scales(scale: torch.Tensor, data: torch.Tensor, block: tuple[int, int]) -> None:
    """Some tools give a pruned row or block the scale 0. Over codes of zero, any scale means the same."""
    rows, columns = block
    grid = torch.atleast_2d(scale)
    for row, column in (grid == 0).nonzero().tolist():
        if data[row * rows : (row + 1) * rows, column * columns : (column + 1) * columns].float().any():
            return
        grid[row, column] = 1.0


def _fp8(
    tensors: TensorSource, prefix: str, names: Names, scheme: Scheme, specs: Mapping[str, TensorSpec]
) -> QuantizedTensor:
    codes = first_of(tensors, prefix, specs["codes"].names)
    data = read_checked(tensors, codes, FP8_DTYPES, specs["codes"].shape)
    n, k = data.shape
    name = first_of(tensors, prefix, specs["scale"].names)
    scale = _unjudged_scale(tensors, name, specs["scale"].shape)
    rows, columns = scheme.block or (n if scheme.weights is Format.FP8_TENSOR else 1, k)
    _mend_zero_scales(scale, data, (rows, columns))
    _judged(tensors, name, scale)
    if scheme.block is None:
        return QuantizedTensor.from_parts(data, scale, scheme.weights)
    if scheme.block == (FP8_BLOCK, FP8_BLOCK):
        return QuantizedTensor.from_parts(data, scale, Format.FP8_BLOCK)
    each_row = scale[torch.arange(n, device=scale.device) // rows]
    return QuantizedTensor.from_parts(data, each_row, Format.FP8_GROUP, group_size=columns)


_READERS = {"nvfp4": _nvfp4, "fp8": _fp8, "mx": _mx}


def _input_scale_names(names: Names, activations: Format) -> tuple[str, ...]:
    return (names.input_global_scale,) if activations.spec.has_global_scale else names.input_scale


def read_input_scale(tensors: TensorSource, prefix: str, names: Names, scheme: Scheme) -> torch.Tensor | None:
    """One that the scheme does not use is passed over, whatever it holds."""
    if scheme.activations:
        check_zero_point(tensors, prefix, "input")
    if not (scheme.static and scheme.activations):
        unused = {*Names().input_scale, *names.input_scale, names.input_global_scale, "input_zero_point"}
        tensors.pass_over(f"{prefix}.{own}" for own in unused)
        return None
    name = first_of(tensors, prefix, _input_scale_names(names, scheme.activations))
    if name not in tensors:
        return None
    is_global = scheme.activations.spec.has_global_scale
    return _global_scale(tensors, name, names) if is_global else read_scale(tensors, name, ())


def read_layer(
    tensors: TensorSource, prefix: str, names: Names, scheme: Scheme, shape: tuple[int, int]
) -> StoredLayer:
    specs = stored_tensors(names, scheme, shape)
    weight = _READERS[scheme.weights.spec.family](tensors, prefix, names, scheme, specs)
    check_zero_point(tensors, prefix, "weight")
    if (name := f"{prefix}.weight_shape") in tensors and tensors.read(name).tolist() != [*shape]:
        raise tensors.error(name, f"contradicts the config, which asks for {shape}")
    return StoredLayer(weight, scheme.activations, read_input_scale(tensors, prefix, names, scheme))


def pass_over_layer(
    tensors: TensorSource, prefix: str, names: Names, scheme: Scheme, shape: tuple[int, int]
) -> None:
    """Check that the weight's tensors exist, and read none."""
    for spec in stored_tensors(names, scheme._replace(static=False), shape).values():
        if (name := first_of(tensors, prefix, spec.names)) not in tensors:
            raise tensors.error(name, "is missing")
        tensors.pass_over([name])
    tensors.pass_over([f"{prefix}.weight_shape", f"{prefix}.weight_zero_point"])


def build_layer(stored: StoredLayer, dtype: torch.dtype, device: torch.device) -> Linear:
    """It has no bias yet. `dtype` is the model's."""
    weight, activations, scale = stored
    written_for = weight.data.dtype if weight.data.dtype in FP8_DTYPES else FN
    weight = replace(weight, dtype=dtype).to(device)
    if activations is None or scale is None:
        return Linear(weight, None, activations)
    if activations.spec.has_global_scale:
        return Linear(weight, None, activations, input_global_scale=scale)
    fp8_dtype = weight.data.dtype if weight.format.spec.follows_chip else target_of(device).fp8_dtype
    return Linear(weight, None, activations, input_scale=rescaled(scale, written_for, fp8_dtype))
