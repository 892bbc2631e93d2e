"""A quantized weight as parameters of a vLLM layer.

While it loads, every scale has a row for each row of the weight. vLLM's loaders can then cut and join it
anywhere, and no value changes. Afterwards the rows share their scales again wherever they can.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from lowprec.checkpoints.dialects.base import Scheme, stored_scale_dtype
from lowprec.checkpoints.layers import StoredLayer
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.formats import FN, FP8_BLOCK, FP8_DTYPES, Format, as_bits, ceil_div, parse_format, rescaled
from lowprec.ops import prepare
from lowprec.packing import as_integers, packing_of, unpacked
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor, with_row_scales

# compressed-tensors' names, which vLLM's model files know. Code that reads a plain `weight` finds none.
CODES = "weight_packed"
SCALE = "weight_scale"
# It is 1 in a format that has none, and 0 in a row that has not been loaded.
GLOBAL_SCALE = "weight_global_scale"
INPUT_SCALE = "input_scale"


class Parameters:
    """Some of a layer's, whose names begin with `stem`. Of the rows that load, those in `kept` stay."""

    def __init__(self, stem: str = "", kept: Sequence[slice] = ()) -> None:
        self.stem = stem
        self.kept = kept
        # vLLM's direct reload writes the next checkpoint into the memory that this one was loaded into.
        self._keeps_memory = direct_reload_enabled()

    def add(self, layer: Any, own: str, values: torch.Tensor, attributes: dict[str, Any]) -> None:
        parameter = torch.nn.Parameter(values, requires_grad=False)
        set_weight_attrs(parameter, attributes)
        if self.kept:
            # A reload finishes a layer when this many values have come.
            loaded = sum(values[rows].numel() for rows in self.kept)
            set_weight_attrs(parameter, {"weight_loader_numel": loaded})
        layer.register_parameter(self.stem + own, parameter)

    def loaded(self, layer: Any, own: str) -> torch.Tensor:
        values = getattr(layer, self.stem + own).data
        if not self.kept:
            return values
        return torch.cat([as_bits(values)[rows] for rows in self.kept]).view(values.dtype)

    def put(self, layer: Any, own: str, values: torch.Tensor) -> None:
        parameter = getattr(layer, self.stem + own)
        if values.nbytes < parameter.nbytes and not self._keeps_memory:
            parameter.data = values.clone()  # vLLM would keep the larger memory
        else:
            replace_parameter(layer, self.stem + own, values)


def _group_size(name: str, scheme: Scheme, columns: int, whole_columns: int) -> int | None:
    """A cut through FP8 groups gives smaller groups, as in `QuantizedTensor.shard`."""
    spec = scheme.weights.spec
    size = scheme.block[1] if scheme.block else spec.block_columns
    if size is None or columns == whole_columns:
        return size
    if spec.needs_whole_blocks and columns % size:
        raise UnsupportedError(
            f"Tensor parallelism leaves each rank {columns} of the {whole_columns} inputs of {name}, which "
            f"cuts {scheme.weights}'s blocks of {size}. Use fewer ranks, or pipeline or expert parallelism."
        )
    return math.gcd(size, columns)


class Rows(Parameters):
    """One weight, or a stack of experts'. `columns` are this rank's inputs, and those of all ranks."""

    def __init__(
        self,
        name: str,
        scheme: Scheme,
        columns: tuple[int, int],
        device: torch.device,
        stem: str = "",
        kept: Sequence[slice] = (),
    ) -> None:
        super().__init__(stem, kept)
        self.name = name
        self.scheme = scheme
        self.columns = columns[0]
        self.device = device
        self.group_size = _group_size(name, scheme, *columns)
        self.fp8_dtype = target_of(device).fp8_dtype
        self._is_shared: dict[str, bool] = {}

    def create(self, layer: Any, rows: tuple[int, ...], attributes: Callable[[bool], dict[str, Any]]) -> None:
        """`attributes` are for vLLM's loader, given whether a cut of the inputs cuts the part too."""
        spec = self.scheme.weights.spec
        code_dtype = self.fp8_dtype if spec.follows_chip else spec.element.dtypes[0]
        codes = torch.empty(*rows, self.columns // spec.values_per_byte, dtype=code_dtype)
        self.add(layer, CODES, codes, attributes(True))
        groups = ceil_div(self.columns, self.group_size or self.columns)
        scale = torch.empty(*rows, groups, dtype=stored_scale_dtype(self.scheme.weights))
        dummy = {"dummy_weight_value": 1.0}
        has_groups = self.group_size is not None
        self.add(layer, SCALE, scale, attributes(has_groups) | (dummy if scale.is_floating_point() else {}))
        for own in self._for_each_row:
            zeros = torch.zeros(*rows, 1, dtype=torch.float32)
            self.add(layer, own, zeros, attributes(False) | dummy | {"fill_on_reload": True})

    @property
    def _for_each_row(self) -> list[str]:
        return [GLOBAL_SCALE, INPUT_SCALE] if self.scheme.static else [GLOBAL_SCALE]

    def spread(self, stored: StoredLayer) -> dict[str, torch.Tensor]:
        """The parts of a whole matrix, by the names of their parameters, for vLLM's loaders."""
        weight, activations, input_scale = stored
        written_for = weight.data.dtype if weight.data.dtype in FP8_DTYPES else FN
        if weight.format.spec.follows_chip and written_for != self.fp8_dtype:
            weight = weight.to(self.device, fp8_dtype=self.fp8_dtype)
        weight = with_row_scales(weight)
        n, k = weight.shape
        scale = weight.scale.view(stored_scale_dtype(self.scheme.weights))
        if weight.group_size and self.group_size and weight.group_size != self.group_size:
            scale = scale.repeat_interleave(weight.group_size // self.group_size, 1)
            scale = scale[:, : k // self.group_size]
        ones = scale.new_ones((), dtype=torch.float32).expand(n, 1)
        global_scale = ones if weight.global_scale is None else weight.global_scale
        parts = {CODES: weight.data, SCALE: scale, GLOBAL_SCALE: global_scale}
        if self.scheme.static and activations is not None and input_scale is not None:
            if not activations.spec.has_global_scale:
                input_scale = rescaled(input_scale, written_for, self.fp8_dtype)
            parts[INPUT_SCALE] = input_scale.expand(n, 1)
        return {self.stem + own: part for own, part in parts.items()}

    def fill_from(self, layer: Any, row: int) -> None:
        """Give the rows of padding, whose codes are zero, scales that can be used."""
        for own in (SCALE, *self._for_each_row):
            scale = self.loaded(layer, own)
            scale[row:] = scale[row - 1] if row else 1

    def _shared(self, what: str, scale: torch.Tensor, rows: int, must: bool = False) -> torch.Tensor | None:
        """One scale for each run of `rows`, if they are alike.

        The first load decides, because captured and compiled graphs outlive a reload.
        """
        first = scale[..., ::rows, :].clone(memory_format=torch.contiguous_format)
        are_alike = first.repeat_interleave(rows, -2)[..., : scale.shape[-2], :].equal(scale)
        if not self._is_shared.setdefault(what, are_alike or must):
            return None
        if not are_alike:
            raise ArgumentError(
                f"The new weights of {self.name} have different {what} where the first ones had one, so "
                "they cannot be reloaded in place. Restart the engine on them."
            )
        return first

    def _gathered(self, layer: Any, dtype: torch.dtype, keeps_blocks: bool) -> QuantizedTensor:
        data, scale, global_scale = (self.loaded(layer, own) for own in (CODES, SCALE, GLOBAL_SCALE))
        stored = self.scheme.weights
        rows = data.shape[-2]
        shared = None
        if stored is Format.FP8_TENSOR and keeps_blocks:
            shared = self._shared("scales", scale, rows)
        elif self.scheme.block == (FP8_BLOCK, FP8_BLOCK) and self.group_size == FP8_BLOCK and keeps_blocks:
            shared = self._shared("block scales", scale, FP8_BLOCK)
        format = parse_format(stored.spec.by_rows or stored) if shared is None else stored
        if (one := self._shared("global scales", global_scale, rows)) is not None:
            global_scale = one
        return QuantizedTensor.from_parts(
            data,
            scale if shared is None else shared,
            format,
            global_scale=global_scale if stored.spec.has_global_scale else None,
            group_size=self.group_size if format.spec.takes_group_size else None,
            dtype=dtype,
        )

    def finish(
        self,
        layer: Any,
        dtype: torch.dtype,
        keeps_blocks: bool,
        one_input_scale: bool = True,
        prepares: bool = True,
    ) -> None:
        """Put the prepared weight in the place of what was loaded.

        `keeps_blocks`: no cut or join runs through rows that share a scale.
        """
        if not all(self.loaded(layer, own).all() for own in self._for_each_row):
            raise ArgumentError(f"Only a part of {self.name} was loaded; its tensors must all come at once.")
        weight = self._gathered(layer, dtype, keeps_blocks)
        weight = prepare(weight) if prepares else weight
        self.packing = packing_of(weight)
        parts = as_integers(weight)
        if self.scheme.static:
            scales = self.loaded(layer, INPUT_SCALE)
            scales = scales.view(-1, 1) if one_input_scale else scales
            shared = self._shared("input scales", scales, scales.shape[-2], must=True)
            assert shared is not None
            self.put(layer, INPUT_SCALE, shared.view(shared.shape[:-2]))
        self.put(layer, CODES, parts["data"])
        self.put(layer, SCALE, parts["scale"])
        self.put(layer, GLOBAL_SCALE, parts.get("global_scale", parts["data"].new_empty(0)))

    def held(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        has_global_scale = self.scheme.weights.spec.has_global_scale
        global_scale = getattr(layer, self.stem + GLOBAL_SCALE) if has_global_scale else None
        return getattr(layer, self.stem + CODES), getattr(layer, self.stem + SCALE), global_scale

    def weight(self, layer: Any, dtype: torch.dtype) -> QuantizedTensor:
        return unpacked(self.packing, *self.held(layer), dtype)

    def input_scale(self, layer: Any) -> torch.Tensor | None:
        return getattr(layer, self.stem + INPUT_SCALE) if self.scheme.static else None
