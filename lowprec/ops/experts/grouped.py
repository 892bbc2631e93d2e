"""`grouped_mm`: rows that are sorted by expert, each by its own expert's weight.

A call is a GEMM's Options and tensors, and then the offsets.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from lowprec import validation
from lowprec.dispatch import plan_for
from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.formats.recipes import RECIPES
from lowprec.interfaces import GroupedMM, GroupedProblem, Operand
from lowprec.ops.experts import gradients
from lowprec.ops.experts.problems import check_bias, check_stack, grouped_problem, input_quantize
from lowprec.ops.gemm import input_parts
from lowprec.ops.gemm_options import Options, Tensors, decoded, encoded
from lowprec.ops.gemm_problems import activation_request, as_matrix, resolve_out_dtype
from lowprec.ops.library import refuse_tangents
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, Operator, example_values
from lowprec.ops.preparation import prepare
from lowprec.ops.quantization import quantize
from lowprec.packing import check_parts, packing_of, unpacked
from lowprec.platform import Target, made_current, real_target
from lowprec.tensor import QuantizedTensor, plain_data

_WHAT = "a grouped GEMM"
_EXAMPLE_EXPERTS = 8


def _arguments(
    a: Any, w: Any, offsets: Any, *, bias: Any, out_dtype: Any, activations: Any
) -> tuple[Any, ...]:
    check_stack("w", w)
    if isinstance(a, QuantizedTensor):
        packing, parts = input_parts(a)
    else:
        validation.check_float_tensor("a", a)
        packing, parts = None, (a, None, None)
    if len(a.shape) != 2 or a.shape[1] != w.shape[2]:
        raise ArgumentError(
            f"a has shape {tuple(a.shape)} and w {tuple(w.shape)}; they must be [M, K] and [E, N, K]."
        )
    validation.check_device("a", a.device, "w", w.device)
    validation.check_indices("offsets", offsets, "E", "w", w.device)
    if len(offsets) != w.shape[0]:
        raise ArgumentError(f"offsets has {len(offsets)} ends of groups, but w has {w.shape[0]} experts.")
    check_bias("bias", bias, w)
    if packing is None:
        activation_request(a, w, activations, None, None)
    elif activations is not None:
        raise ArgumentError(f"a is quantized already, to {a.format.value}; leave activations out.")
    options = Options(packing_of(w), packing, activations, resolve_out_dtype(a, out_dtype))
    return encoded(options), *parts, plain_data(w), w.scale, w.global_scale, bias, offsets


def grouped_mm(
    a: torch.Tensor | QuantizedTensor,
    w: QuantizedTensor,
    offsets: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    activations: Format | str | None = None,
) -> torch.Tensor:
    """`a[start:end] @ w[e].T + bias[e]` for each expert e, whose rows of `a` end at `offsets[e]`.

    Rows past the last offset are zero. A float `a` is first quantized to the format `activations`, if given.
    """
    arguments = _arguments(a, w, offsets, bias=bias, out_dtype=out_dtype, activations=activations)
    refuse_tangents(_WHAT, arguments)
    return _OPERATOR.run(*arguments)


class _Call(NamedTuple):
    a: Any
    w: QuantizedTensor
    bias: torch.Tensor | None
    options: Options
    out_dtype: torch.dtype

    @classmethod
    def of(cls, text: str, *given: Any) -> "_Call":
        options = decoded(text)
        tensors = Tensors(*given[:-1])
        dtype = resolve_out_dtype(tensors.a, options.out_dtype)
        a = tensors.a if options.a is None else unpacked(options.a, *tensors[:3], dtype)
        return cls(a, unpacked(options.w, *tensors[3:6], dtype), tensors.bias, options, dtype)

    def problem(self, target: Target) -> GroupedProblem:
        step = input_quantize(target, self.a.dtype, self.w, self.options.activations)
        a = Operand.of(self.a) if step is None else step.result
        return grouped_problem(target, a, self.a.shape[0], self.w, self.bias, self.out_dtype)


def _check_offsets(offsets: torch.Tensor, rows: int) -> None:
    """Those on a GPU pass unread, and bad ones make the whole result NaN."""
    if not offsets.is_cpu:
        return
    bounds = [0, *offsets.tolist()]
    for expert, end in enumerate(bounds[1:]):
        if not bounds[expert] <= end <= rows:
            raise ArgumentError(
                f"offsets[{expert}] is {end}, but that group starts at {bounds[expert]} and a has {rows} "
                "rows. Pass each group's end, which is the running sum of their sizes."
            )


def _body(text: str, *tensors: Any) -> torch.Tensor:
    refuse_tangents(_WHAT, tensors)
    call = _Call.of(text, *tensors)
    a, w, bias, options, _ = call
    offsets = tensors[-1]
    check_parts("w", w)
    _check_offsets(offsets, a.shape[0])
    if 0 in (a.shape[0], *w.shape):
        return _of_nothing(call, offsets)
    target = real_target(w.device)
    with made_current(w.device):
        if isinstance(a, QuantizedTensor):
            check_parts("a", a)
        elif step := input_quantize(target, a.dtype, w, options.activations):
            a = plan_for(step)(a, None)
        return plan_for(call.problem(target))(as_matrix(a, a), w, offsets, bias)


def _of_nothing(call: _Call, offsets: torch.Tensor) -> torch.Tensor:
    """With no K, a row is its expert's bias."""
    rows = call.a.shape[0]
    if call.bias is None or call.bias.numel() == 0:
        return offsets.new_zeros(rows, call.w.shape[1], dtype=call.out_dtype)
    experts = (torch.arange(rows, device=offsets.device)[:, None] >= offsets).sum(1)
    return torch.nn.functional.pad(call.bias, (0, 0, 0, 1))[experts].to(call.out_dtype)


def _fake(text: str, *tensors: Any) -> torch.Tensor:
    options = decoded(text)
    a, _, _, w, *_ = tensors
    rows = a.shape[0] if options.a is None or options.a.shape is None else options.a.shape[0]
    return a.new_empty((rows, (options.w.shape or w.shape)[1]), dtype=options.out_dtype)


def _weight(text: str, data: Any, scale: Any, global_scale: Any) -> QuantizedTensor:
    return unpacked(decoded(text).w, data, scale, global_scale, torch.float32)


def _input_gradient(text: str, gradient: torch.Tensor, offsets: torch.Tensor, *parts: Any) -> torch.Tensor:
    with made_current(gradient.device):
        return gradients.input_gradient(gradient, _weight(text, *parts), offsets)


def _fake_input_gradient(
    text: str, gradient: torch.Tensor, offsets: torch.Tensor, *parts: Any
) -> torch.Tensor:
    return gradient.new_empty(gradient.shape[0], _weight(text, *parts).shape[-1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.text, *given, offsets = inputs
    tensors = Tensors(*given)
    ctx.save_for_backward(offsets, *tensors[3:6])
    ctx.dtypes = (tensors.a.dtype, None if tensors.bias is None else tensors.bias.dtype)


@once_differentiable
def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    needed = Tensors(*ctx.needs_input_grad[1:-1])
    results = Tensors(*[None] * len(needed))
    offsets, *parts = ctx.saved_tensors
    input_dtype, bias_dtype = ctx.dtypes
    if needed.a:
        results = results._replace(
            a=_INPUT_GRADIENT.overload(ctx.text, gradient.to(input_dtype), offsets, *parts)
        )
    if needed.bias:
        results = results._replace(bias=_BIAS_GRADIENT.overload(gradient, offsets, bias_dtype))
    return None, *results, None


def _examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    size = EXAMPLE_SIDE // _EXAMPLE_EXPERTS
    offsets = torch.arange(size, EXAMPLE_SIDE + 1, size, dtype=torch.int32, device=device)
    for name, recipe in RECIPES.items():
        w = prepare(quantize(x.view(_EXAMPLE_EXPERTS, size, -1), recipe.weights))
        yield Example(name, (x, w, offsets), {"activations": recipe.activations})


_WEIGHT = "Tensor w, Tensor w_scale, Tensor? w_global"
_OPERATOR = Operator(
    "grouped_mm",
    f"(str options, Tensor a, Tensor? a_scale, Tensor? a_global, {_WEIGHT}, Tensor? bias, "
    "Tensor offsets) -> Tensor",
    _body,
    _fake,
)
_INPUT_GRADIENT = Operator(
    "grouped_mm_input_gradient",
    f"(str options, Tensor gradient, Tensor offsets, {_WEIGHT}) -> Tensor",
    _input_gradient,
    _fake_input_gradient,
)
_BIAS_GRADIENT = Operator(
    "grouped_mm_bias_gradient",
    "(Tensor gradient, Tensor offsets, ScalarType dtype) -> Tensor",
    gradients.bias_gradient,
    lambda gradient, offsets, dtype: gradient.new_empty(offsets.shape[0], gradient.shape[1], dtype=dtype),
)
torch.library.register_autograd("lowprec::grouped_mm", _backward, setup_context=_remember)
GROUPED_MM = Operation(
    grouped_mm,
    GroupedMM,
    _OPERATOR,
    _arguments,
    lambda target, *call: _Call.of(*call).problem(target),
    _examples,
)
