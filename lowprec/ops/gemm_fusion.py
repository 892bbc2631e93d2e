"""A pattern for Inductor that takes the per-token quantize out of GEMMs on Hopper.

An input that several GEMMs share is then quantized once. One that a pointwise operation makes is quantized
by torch's own operations, which Inductor fuses into that kernel. The bytes are the same either way.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from lowprec import torch_shims
from lowprec.formats import FN, FP8_MAX, Format
from lowprec.formats.fp8 import FP8_AMAX_FLOOR
from lowprec.formats.layouts import LINEAR
from lowprec.ops.gelu_fusion import fused_with_gelu
from lowprec.ops.gemm_options import Tensors, decoded, encoded
from lowprec.ops.quantization import quantize
from lowprec.packing import Packing, code_dtype
from lowprec.platform import real_target

# With fewer, a GEMM is short, and gains more from starting beside its own quantizer.
_FEWEST_ROWS = 256
# Inductor makes a row twice, for its maximum and for its codes. A wider one costs more than our launch.
_WIDEST_FUSED = 8192
_INFINITY_BITS = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00}
_MAGNITUDE_BITS = 0x7FFF
_BY_TOKENS = Packing(Format.FP8_TOKEN, LINEAR, None)

Quantized = tuple[torch.Tensor, torch.Tensor]


def _by_our_kernel(x: torch.Tensor) -> Quantized:
    q = quantize(x, Format.FP8_TOKEN, fp8_dtype=FN)
    return q.data, q.scale


def _by_torch(x: torch.Tensor) -> Quantized:
    """Inductor skips the rounding of a fused value, unless its bits are read.

    It also divides float32 approximately. A float64 product with the reciprocal rounds to the exact quotient.
    """
    bits = x.view(torch.int16)
    is_finite = bits & _MAGNITUDE_BITS < _INFINITY_BITS[x.dtype]
    values = torch.where(is_finite, bits, 0).view(x.dtype).float()
    amax = values.abs().amax(-1, keepdim=True).clamp(min=FP8_AMAX_FLOOR)
    scale = (amax.double() / FP8_MAX[FN]).float()
    scaled = (values.double() * scale.double().reciprocal()).float()
    return torch.where(is_finite, scaled, torch.nan).to(FN).contiguous(), scale


def _quantizes_by_tokens(node: Node) -> bool:
    # An annotation may put the GEMM on another stream than the nodes that would be added.
    if node.target is not torch.ops.lowprec.gemm.default or node.meta.get("custom"):
        return False
    arguments: Any = node.args
    text, *given = arguments
    options = decoded(text)
    tensors = Tensors(*given)
    is_dynamic = tensors.a_scale is None and tensors.a_global is None
    if options.activations is not Format.FP8_TOKEN or options.group_size is not None or not is_dynamic:
        return False
    w = tensors.w.meta["val"]
    takes_fn = not options.w.format.spec.follows_chip or code_dtype(options.w.format, w) == FN
    return takes_fn and len(options.w.shape or w.shape) == 2


def _has_fusable_producer(node: Any) -> bool:
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or node.target in (
        torch.ops.prims.convert_element_type.default,
        torch.ops.aten.cat.default,
    )


def _inserted(quantizer: Callable[..., Quantized], inputs: list[Node], before: Node) -> Any:
    traced = torch_shims.graph_for_inductor(quantizer, *(each.meta["val"] for each in inputs))
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(
            traced, dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
        )


def _is_worthwhile(x: torch.Tensor) -> bool:
    """By the call that is being traced. That needs no guard, since the graph is right for any sizes."""
    sizes = torch_shims.traced_sizes(x)
    is_large = all(sizes) and math.prod(sizes[:-1]) >= _FEWEST_ROWS
    return is_large and x.dtype in _INFINITY_BITS and real_target(x.device).sm == 90


def _quantizer(source: Node, gemms: int) -> tuple[Callable[..., Quantized], list[Node]] | None:
    """And its arguments. None if the one GEMM may as well quantize for itself."""
    if _has_fusable_producer(source):
        if torch_shims.traced_sizes(source.meta["val"])[-1] <= _WIDEST_FUSED:
            return _by_torch, [source]
        if len(source.users) == gemms and (fused := fused_with_gelu(source)):
            return fused
    return (_by_our_kernel, [source]) if gemms > 1 else None


def _rewrite(node: Node) -> None:
    source: Any = node.args[1]
    x = source.meta.get("val")
    if x is None or not _is_worthwhile(x) or not _quantizes_by_tokens(node):
        return
    gemms = sorted(user for user in source.users if _quantizes_by_tokens(user) and user.args[1] is source)
    if (quantizer := _quantizer(source, len(gemms))) is None:
        return
    data, scale = _inserted(*quantizer, gemms[0])
    for gemm in gemms:
        options = decoded(gemm.args[0])
        options = options._replace(a=_BY_TOKENS, activations=None, out_dtype=options.out_dtype or x.dtype)
        gemm.args = (encoded(options), data, scale, *gemm.args[3:])
        # Inductor would give the new arguments the old ones' strides.
        gemm.meta.pop("eager_input_vals", None)


@functools.cache
def _register() -> None:
    torch_shims.rewrite_in_inductor(torch.ops.lowprec.gemm.default, _rewrite)


def register_with_inductor() -> None:
    """Once something else has imported it, which takes seconds. It traces each operator again after that."""
    if torch_shims.inductor_is_imported():
        _register()
