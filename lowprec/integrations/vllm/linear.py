"""The method of a quantized linear layer, or of a quantized output head."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from lowprec import ops
from lowprec.checkpoints.dialects.base import Scheme
from lowprec.checkpoints.layers import StoredLayer
from lowprec.errors import UnsupportedError
from lowprec.formats import FP8_BLOCK, Format
from lowprec.formats.layouts import LINEAR
from lowprec.integrations.vllm.rows import Parameters, Rows
from lowprec.integrations.vllm.start_up import Role, StartUp
from lowprec.ops.gemm_call import multiply
from lowprec.ops.gemm_options import Options
from lowprec.packing import Packing


class Arithmetic(NamedTuple):
    """Layers that agree in it can share a GEMM. One with no scheme is not quantized."""

    scheme: Scheme | None
    input_scale: float | None = None


def _static_scales(rows: Rows, layer: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """`input_scale` and `input_global_scale`."""
    activations = rows.scheme.activations
    scale = rows.input_scale(layer)
    return (None, scale) if activations is not None and activations.spec.has_global_scale else (scale, None)


def _input_group_size(rows: Rows) -> int | None:
    has_groups = rows.scheme.activations is not None and rows.scheme.activations.spec.takes_group_size
    return (rows.group_size or FP8_BLOCK) if has_groups else None


def _multiply(
    gemm: Parameters, layer: Any, x: Any, bias: torch.Tensor | None, gate: str | None = None
) -> torch.Tensor:
    if not isinstance(gemm, Rows):
        return torch.nn.functional.linear(x, layer.weight, bias)
    if isinstance(x, QuantizedActivation):
        assert gemm.scheme.activations is not None
        packing = Packing(gemm.scheme.activations, LINEAR, _input_group_size(gemm))
        options = Options(gemm.packing, packing, None, x.orig_dtype)
        return multiply(options, x.data, x.scale, None, *gemm.held(layer), bias)
    options = Options(gemm.packing, None, gemm.scheme.activations, gate=gate)
    return multiply(options, x, *_static_scales(gemm, layer), *gemm.held(layer), bias)


class LowprecLinearMethod(LinearMethodBase):
    """`parts` are the checkpoint's layers that vLLM joins into this one, in their order.

    It takes one GEMM for each arithmetic among them, which nearly always makes one.
    """

    is_prepared = True
    # Where a kernel of ours makes the input, this does so from floats in each way that the model does.
    example_inputs: Callable[[torch.Tensor], list[Any]] | None = None
    # The activation that the GEMM applies to its two halves, as `gated_linear` does.
    gate: str | None = None

    def __init__(self, name: str, parts: Mapping[str, Arithmetic], start_up: StartUp) -> None:
        self.name = name
        self.parts = parts
        self.start_up = start_up
        self.gemms: list[tuple[Parameters, list[int]]] = []  # each with the indices of its parts
        self._rows_of: dict[str, Rows] = {}

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.widths = list(output_partition_sizes)
        self.columns = input_size_per_partition
        self._is_cut = sum(self.widths) != output_size
        indices = defaultdict(list)
        for index, arithmetic in enumerate(self.parts.values()):
            indices[arithmetic].append(index)
        is_whole = len(indices) == 1
        if not is_whole and len(self.parts) != len(self.widths):
            raise UnsupportedError(f"vLLM joins {', '.join(self.parts)}, so they need one recipe.")
        ends = [0, *accumulate(self.widths)]

        def for_loader(has_columns: bool) -> dict[str, Any]:
            return attributes | {"output_dim": 0} | ({"input_dim": 1} if has_columns else {})

        for (scheme, _), own in indices.items():
            # vLLM's loader puts a part where it lies in the whole layer, so each GEMM loads that many rows.
            kept = [] if is_whole else [slice(ends[index], ends[index + 1]) for index in own]
            if scheme is None:
                gemm = Parameters("", kept)
                gemm.add(
                    layer, "weight", torch.empty(ends[-1], self.columns, dtype=params_dtype), for_loader(True)
                )
            else:
                stem = f"gemm{len(self._rows_of)}_" if self._rows_of else ""
                gemm = Rows(self.name, scheme, (self.columns, input_size), self.start_up.device, stem, kept)
                gemm.create(layer, (ends[-1],), for_loader)
                self._rows_of |= {name: gemm for index, name in enumerate(self.parts) if index in own}
            self.gemms.append((gemm, list(range(len(self.widths))) if is_whole else own))

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A head that is stored quantized has a weight of its own, whatever the config says."""
        return layer

    def deliver(self, layer: Any, prefix: str, stored: StoredLayer) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors for the model's loader, which knows where a part of a joined layer goes."""
        return ((f"{prefix}.{own}", part) for own, part in self._rows_of[prefix].spread(stored).items())

    def _keeps_blocks(self, rows: Rows, indices: list[int]) -> bool:
        widths = [self.widths[index] for index in indices]
        if rows.scheme.weights is Format.FP8_TENSOR:
            return len(self.parts) == 1 or len(widths) == 1
        return not any(width % FP8_BLOCK for width in (widths if self._is_cut else widths[:-1]))

    def process_weights_after_loading(self, layer: Any) -> None:
        has_vocabulary = isinstance(layer, VocabParallelEmbedding)
        for gemm, indices in self.gemms:
            if not isinstance(gemm, Rows):
                gemm.put(layer, "weight", gemm.loaded(layer, "weight"))
                continue
            if has_vocabulary:
                gemm.fill_from(layer, layer.num_org_embeddings_per_partition)
            gemm.finish(
                layer, self.start_up.dtype, self._keeps_blocks(gemm, indices), prepares=self.is_prepared
            )
        weights = [gemm for gemm, _ in self.gemms if isinstance(gemm, Rows)]
        role: Role = "linear layer"
        if self.example_inputs is not None:
            role = (
                "linear layer after lowprec's norm"
                if self.is_weight_only
                else "linear layer with a fused quantize"
            )
        if self.gate:
            role = "linear layer with a fused gate"
        if has_vocabulary:
            role = "head" if isinstance(layer, ParallelLMHead) else "embedding"
        self.start_up.finish(self, layer, weights, role)

    @property
    def takes_quantized_input(self) -> bool:
        """FP8 GEMMs quantize in a kernel of their own. Others may do so as they multiply."""
        (scheme, _), *others = set(self.parts.values())
        if others or scheme is None or scheme.activations is None:
            return False
        are_fp8 = scheme.weights.spec.follows_chip and scheme.activations.spec.follows_chip
        return are_fp8 and (scheme.static or not scheme.activations.spec.has_tensor_scale)

    @property
    def is_weight_only(self) -> bool:
        (scheme, _), *others = set(self.parts.values())
        return not others and scheme is not None and scheme.activations is None

    def input_options(self, layer: Any) -> dict[str, Any]:
        """For a quantizer, so that it gives what the GEMM would make of its input."""
        rows = self.gemms[0][0]
        assert isinstance(rows, Rows) and rows.scheme.activations is not None
        return {
            "format": rows.scheme.activations,
            "scale": rows.input_scale(layer),
            "fp8_dtype": rows.fp8_dtype,
            "group_size": _input_group_size(rows),
        }

    def warm_up(self, layer: Any, tokens: int) -> Iterator[tuple[Scheme, str | None]]:
        x = torch.zeros(tokens, self.columns, dtype=self.start_up.dtype, device=self.start_up.device)
        for each in [x] if self.example_inputs is None else self.example_inputs(x):
            # Whether vLLM passes the bias depends on the rank and the model.
            self.apply(layer, each)
            if getattr(layer, "bias", None) is not None:
                self.apply(layer, each, layer.bias)
        for gemm, _ in self.gemms:
            if isinstance(gemm, Rows):
                call = (
                    x,
                    gemm.weight(layer, x.dtype),
                    None,
                    gemm.scheme.activations,
                    *_static_scales(gemm, layer),
                )
                yield gemm.scheme, ops.explain(ops.linear, *call).backend

    def apply(self, layer: Any, x: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
        if len(self.gemms) == 1:
            return _multiply(self.gemms[0][0], layer, x, bias, self.gate)
        biases = () if bias is None else bias.split(self.widths)
        outputs: dict[int, torch.Tensor] = {}
        for gemm, indices in self.gemms:
            own_bias = torch.cat([biases[index] for index in indices]) if biases else None
            parts = _multiply(gemm, layer, x, own_bias).split([self.widths[index] for index in indices], -1)
            outputs.update(zip(indices, parts, strict=True))
        return torch.cat([outputs[index] for index in range(len(self.widths))], -1)
