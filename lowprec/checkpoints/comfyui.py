"""The quantized layers in ComfyUI's single files, respelled as ModelOpt's.

A layer is marked by the file's metadata, by a `comfy_quant` tensor of JSON, or, in old files, by a
`scaled_fp8` tensor for the whole model. NVFP4 has the first value in the high nibble, its block scales in
the 128x4 layout, and both dimensions padded to a multiple of 16.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import torch
from pydantic import BaseModel, BeforeValidator, ValidationError

from lowprec.checkpoints.dialects.base import Scheme, absent
from lowprec.checkpoints.dialects.modelopt import ModelOpt
from lowprec.checkpoints.files import LoadedTensors
from lowprec.checkpoints.layers import StoredLayer, read_layer
from lowprec.errors import ArgumentError
from lowprec.formats import FN, Format, as_bits
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.tensor import QuantizedTensor

ModelT = TypeVar("ModelT", bound=BaseModel)
_METADATA = "_quantization_metadata"
_MARK = "comfy_quant"
_OLD_MARK = "scaled_fp8"
_SCALES = ("weight_scale", "weight_scale_2", "input_scale")
# Beside any of these, in any tool's file, a weight is not to be read as values.
SIGNS_OF_CODES = ("weight_scale", "weight_scale_2", "weight_scale_inv", "scale_weight", "weight_packed")
# ComfyUI looks for the model under these, and its metadata's names may lack them.
_PREFIXES = ("", "model.diffusion_model.", "model.model.", "model.", "net.")
_FORMATS = {"float8_e4m3fn": Format.FP8_TENSOR, "nvfp4": Format.NVFP4}


class _Mark(BaseModel):
    format: Literal["float8_e4m3fn", "nvfp4"]
    full_precision_matrix_mult: bool = False
    group_size: Literal[16] | None = None
    convrot: Annotated[Any, absent("a rotation")] = None


class _Metadata(BaseModel):
    layers: dict[str, Annotated[_Mark, BeforeValidator(lambda v: {"format": v} if isinstance(v, str) else v)]]


class ComfyLayer(NamedTuple):
    name: str
    scheme: Scheme
    parts: dict[str, torch.Tensor]  # as the file has them
    shape: tuple[int, int]  # with any padding that the file does not give away
    is_scaled: bool = True  # or else the weight was only cast to FP8

    def read(self, indices: torch.Tensor) -> StoredLayer:
        """A layer with these rows of the weight."""
        codes = self.parts["weight"]
        parts = self.parts | {"weight": as_bits(codes)[indices].view(codes.dtype)}
        if self.scheme.weights.spec.has_global_scale:
            parts["weight"] = parts["weight"] << 4 | parts["weight"] >> 4
            parts["weight_scale"] = as_bits(self._block_scales())[indices].view(FN)
        tensors = LoadedTensors({f"{self.name}.{own}": part for own, part in parts.items()})
        return read_layer(tensors, self.name, ModelOpt.names, self.scheme, (len(indices), self.shape[1]))

    def _block_scales(self) -> torch.Tensor:
        scale = self.parts["weight_scale"]
        try:
            swizzled = QuantizedTensor.from_parts(
                self.parts["weight"], scale, self.scheme.weights, global_scale=1.0, layout=SWIZZLED
            )
        except ArgumentError as error:
            raise ArgumentError(f"Cannot read {self.name}: {error}") from None
        return swizzled.with_layout(LINEAR).scale


def _parsed(kind: type[ModelT], name: str, text: str | bytes) -> ModelT:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, (name, *fault["loc"])))
        cause = fault["msg"].removeprefix("Value error, ")
        raise ArgumentError(
            f"{place} is {fault['input']!r:.80}, which lowprec cannot load: {cause}."
        ) from None


def _take_old_marks(tensors: dict[str, Any]) -> dict[str, _Mark]:
    marks = {}
    for key in [key for key in tensors if key.rpartition(".")[2] == _OLD_MARK]:
        mark = _Mark(format="float8_e4m3fn", full_precision_matrix_mult=tensors.pop(key).numel() == 2)
        prefix = key.removesuffix(_OLD_MARK)
        for scale in [each for each in tensors if each.startswith(prefix) and each.endswith(".scale_weight")]:
            name = scale.removesuffix(".scale_weight")
            marks[name] = mark
            tensors[f"{name}.weight_scale"] = tensors.pop(scale)
            input_scale = tensors.pop(f"{name}.scale_input", None)
            # These files hold 1 for a scale that was not calibrated.
            if input_scale is not None and (input_scale.float() != 1).any():
                tensors[f"{name}.input_scale"] = input_scale
    return marks


def _take_marks(tensors: dict[str, Any], metadata: Mapping[str, str]) -> dict[str, _Mark]:
    marks = _take_old_marks(tensors)
    for key in [key for key in tensors if key.endswith(f".{_MARK}")]:
        text = bytes(tensors.pop(key).flatten().view(torch.uint8).tolist())
        marks[key.removesuffix(f".{_MARK}")] = _parsed(_Mark, key, text)
    if _METADATA in metadata:
        for name, mark in _parsed(_Metadata, _METADATA, metadata[_METADATA]).layers.items():
            found = (prefix + name for prefix in _PREFIXES if f"{prefix}{name}.weight" in tensors)
            marks[next(found, name)] = mark
    return marks


def _take_layer(tensors: dict[str, Any], name: str, mark: _Mark) -> ComfyLayer:
    format = _FORMATS[mark.format]
    if f"{name}.pre_quant_scale" in tensors:
        raise ArgumentError(f"{name} has a pre_quant_scale, and lowprec does not scale a layer's input.")
    parts = {own: tensors.pop(f"{name}.{own}") for own in ("weight", *_SCALES) if f"{name}.{own}" in tensors}
    for own in ("weight", "weight_scale"):
        if own not in parts:
            raise ArgumentError(f"{name} is marked as {mark.format}, but {name}.{own} is missing.")
    codes = parts["weight"]
    if codes.ndim != 2 or codes.dtype not in format.spec.element.dtypes:
        raise ArgumentError(
            f"{name} is marked as {mark.format}, but its weight is {codes.dtype} {tuple(codes.shape)}."
        )
    activations = None if mark.full_precision_matrix_mult else format
    scheme = Scheme(format, activations, static=activations is not None and "input_scale" in parts)
    rows = min(len(codes), len(tensors.get(f"{name}.bias", codes)))
    return ComfyLayer(name, scheme, parts, (rows, codes.shape[1] * format.spec.values_per_byte))


def _check_nothing_is_left(tensors: Mapping[str, Any]) -> None:
    for key, tensor in tensors.items():
        own = key.rpartition(".")[2]
        is_integer_weight = own == "weight" and not tensor.is_floating_point()
        if is_integer_weight or own in SIGNS_OF_CODES:
            raise ArgumentError(
                f"{key} belongs to a quantized layer, but nothing says in which format: there is no {_MARK} "
                f"or {_OLD_MARK} tensor, and no {_METADATA} for it. If the file has that metadata, pass its "
                "path and not its tensors."
            )


def take_layers(tensors: dict[str, Any], metadata: Mapping[str, str]) -> list[ComfyLayer]:
    """Remove the marks, codes and scales from a file's tensors, and return the layers that they make."""
    layers = [_take_layer(tensors, name, mark) for name, mark in _take_marks(tensors, metadata).items()]
    _check_nothing_is_left(tensors)
    for key in [key for key, each in tensors.items() if key.endswith(".weight") and each.dtype == FN]:
        if tensors[key].ndim == 2:
            parts = {"weight": tensors.pop(key), "weight_scale": torch.ones(())}
            name = key.removesuffix(".weight")
            layers.append(ComfyLayer(name, Scheme(Format.FP8_TENSOR), parts, parts["weight"].shape, False))
    return layers
