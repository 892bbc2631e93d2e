"""A layer of MXFP4 experts on triton_kernels 3.5, set up as vLLM does on Hopper."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from lowprec.backends.reference.experts import Sorting
from lowprec.interfaces import Routing
from lowprec.tensor import QuantizedTensor

WARPS = (4, 8)
_PACKAGE = "triton_kernels"
# The kernel loads a whole tile's scales without a mask.
_SCALES_A_TILE = 4


def _module(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


def load() -> None:
    """Import the package, or else vLLM's copy of it. vLLM itself is not imported, so any torch will do."""
    if not importlib.util.find_spec(_PACKAGE) and (vllm := importlib.util.find_spec("vllm")) and vllm.origin:
        file = Path(vllm.origin).parent / "third_party" / _PACKAGE / "__init__.py"
        if file.exists() and (spec := importlib.util.spec_from_file_location(_PACKAGE, file)):
            # Its __init__ is empty, and its modules import each other under the top-level name.
            sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    # Later versions lack the first of these.
    for name in ("routing", "matmul_ogs", "swiglu"):
        _module(name)


def _interleaved(rows: torch.Tensor) -> torch.Tensor:
    """[E, 2I, ...] with the gate's rows first, as gate, up, gate, up."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _gemm(codes: torch.Tensor, scales: torch.Tensor, warps: int) -> Callable[..., torch.Tensor]:
    ogs, tensor, layout = map(_module, ("matmul_ogs", "tensor", "tensor_details.layout"))
    values = tensor.wrap_torch_tensor(codes.mT, dtype=tensor.FP4)
    padded = tensor.wrap_torch_tensor(F.pad(scales, (0, -scales.shape[-1] % _SCALES_A_TILE)).mT)
    swizzled = tensor.convert_layout(padded, layout.HopperMXScaleLayout, mx_axis=1, num_warps=warps)
    return partial(
        ogs.matmul_ogs,
        w=tensor.convert_layout(values, layout.HopperMXValueLayout, mx_axis=1),
        precision_config=ogs.PrecisionConfig(weight_scale=swizzled),
    )


class Experts:
    """Two GEMMs: the first gathers and applies SwiGLU, and the second weights and scatters."""

    def __init__(self, gate_up: QuantizedTensor, down: QuantizedTensor, warps: int) -> None:
        ogs = _module("matmul_ogs")
        ogs.update_opt_flags_constraints({"split_k": 1})
        first, second = ([part.view(torch.uint8) for part in (w.data, w.scale)] for w in (gate_up, down))
        # Its SwiGLU is gpt-oss's, which adds 1 to the up half. This bias takes that away.
        bias = torch.zeros(gate_up.shape[:2], device=gate_up.device)
        bias[:, 1::2] = -1
        specs = ogs.FnSpecs("swiglu", _module("swiglu").swiglu_fn, ("alpha", "limit"))
        self._gate_up = partial(
            _gemm(_interleaved(first[0]), _interleaved(first[1]), warps),
            bias=bias,
            fused_activation=ogs.FusedActivation(specs, (1.0, math.inf), reduction_n=2),
        )
        self._down = partial(_gemm(second[0], second[1], warps), bias=None)
        self._count = gate_up.shape[0]

    def routed(self, x: torch.Tensor, routing: Routing) -> Callable[[], torch.Tensor]:
        """The tables are made here, and so are not timed. Its own router cannot repeat a token's expert."""
        tables = _module("routing")
        sorting = Sorting.of(routing.ids, self._count)
        slots, places = sorting.slots.int(), sorting.slots.argsort().int()
        sizes = sorting.experts.bincount(minlength=self._count).int()
        weights = routing.weights.flatten()[slots]
        tiles = tables.compute_expt_data_torch(sizes, self._count, len(slots))
        data = tables.RoutingData(weights, sizes, self._count, routing.ids.shape[1], tiles)
        gate_up = partial(self._gate_up, routing_data=data, gather_indx=tables.GatherIndx(slots, places))
        down = partial(self._down, routing_data=data, scatter_indx=tables.ScatterIndx(places, slots))
        return lambda: down(gate_up(x), gammas=weights)
