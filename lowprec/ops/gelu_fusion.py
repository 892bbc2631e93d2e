"""Finding a GELU before a GEMM in Inductor's graph, and the operator that quantizes as it computes it.

It serves rows that are too wide for Inductor's own fusion, as in a diffusion transformer's MLP.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from lowprec import torch_shims
from lowprec.activations import GELUS
from lowprec.binding import meta
from lowprec.formats import FN
from lowprec.ops import calls
from lowprec.ops.library import define
from lowprec.platform import real_target

# A program holds a row in its registers.
_WIDEST = 2**15


def _empty(x: torch.Tensor, prefix: torch.Tensor | None, gelu: str) -> tuple[torch.Tensor, torch.Tensor]:
    width = x.shape[-1] + (0 if prefix is None else prefix.shape[-1])
    return x.new_empty((*x.shape[:-1], width), dtype=FN), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


def _bind(gelu: str, x: torch.Tensor, prefix: torch.Tensor | None) -> calls.Bound:
    from lowprec.backends.triton.quantize.wide_rows import bind_gelu_quantize

    quantize = bind_gelu_quantize(real_target(x.device), gelu, x, prefix)
    new_data, new_scale = (
        torch_shims.allocator(like, x.device) for like in _empty(meta(x.shape, x.dtype), prefix, gelu)
    )

    def run(x: torch.Tensor, prefix: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        data, scale = new_data(), new_scale()
        quantize(x, prefix, data, scale)
        return data, scale

    return run


def _body(x: torch.Tensor, prefix: torch.Tensor | None, gelu: str) -> tuple[torch.Tensor, torch.Tensor]:
    return calls.run(_bind, gelu, (x, prefix))


define("gelu_quantize", "(Tensor x, Tensor? prefix, str gelu) -> (Tensor, Tensor)", _body, _empty)


def _matches(pattern: Any, actual: Any, found: dict[Node, Node]) -> bool:
    if not isinstance(pattern, Node) or not isinstance(actual, Node):
        return type(pattern) is type(actual) and pattern == actual
    if found.setdefault(pattern, actual) is not actual:
        return False
    if pattern.op == "placeholder":
        return True
    is_alike = (pattern.target, len(pattern.args), pattern.kwargs) == (
        actual.target,
        len(actual.args),
        actual.kwargs,
    )
    return is_alike and all(_matches(*pair, found) for pair in zip(pattern.args, actual.args, strict=True))


def _undone(node: Node) -> tuple[Node, str] | None:
    """The input and the name of the GELU that makes `node`. Inductor has decomposed it by now."""
    for approximate, name in GELUS.items():
        pattern = torch_shims.graph_for_inductor(partial(F.gelu, approximate=approximate), node.meta["val"])
        found: dict[Node, Node] = {}
        if _matches(pattern.output_node().all_input_nodes[0], node, found):
            return found[pattern.find_nodes(op="placeholder")[0]], name
    return None


def fused_with_gelu(source: Any) -> tuple[Any, list[Node]] | None:
    """A quantizer and its arguments, if `source` is a GELU, or another tensor and a GELU side by side."""
    value = source.meta["val"]
    prefix = []
    if source.target is torch.ops.aten.cat.default and source.args[1:] in ((-1,), (value.ndim - 1,)):
        *prefix, source = source.args[0]
    # The kernel is compiled for one width.
    is_fixed = isinstance(value.shape[-1], int) and value.shape[-1] <= _WIDEST
    if not is_fixed or len(prefix) > 1 or (gelu := _undone(source)) is None:
        return None
    x, name = gelu
    inputs = [each.meta["val"] for each in (x, *prefix)]
    if any(each.dtype != value.dtype or 0 in torch_shims.traced_sizes(each) for each in inputs):
        return None
    operator = torch.ops.lowprec.gelu_quantize
    if prefix:
        return lambda x, prefix: operator(x, prefix, name), [x, *prefix]
    return lambda x: operator(x, None, name), [x]
