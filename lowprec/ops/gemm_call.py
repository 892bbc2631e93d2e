"""The one path of every GEMM, from a layer, a function or a compiled graph."""

from typing import Any

import torch

from lowprec import torch_shims, validation
from lowprec.activations import Activation
from lowprec.backends.reference.activations import activate
from lowprec.binding import BindableGemm, BoundGemm, GemmOperands, TwoSteps, are_views, bind_gemm
from lowprec.dispatch import plan_for
from lowprec.errors import UnsupportedError
from lowprec.interfaces import MMProblem
from lowprec.ops import calls
from lowprec.ops.gemm_fusion import register_with_inductor
from lowprec.ops.gemm_options import Options, Tensors, decoded, encoded
from lowprec.ops.gemm_problems import Gemm, activation_request, as_matrix, check_operands, resolve_out_dtype
from lowprec.ops.library import refuse_tangents
from lowprec.ops.operation import Operator
from lowprec.packing import check_parts, unpacked
from lowprec.platform import Target, real_target
from lowprec.tensor import QuantizedTensor, without_matrix_scales

_STATIC_SCALES = {
    Tensors._fields.index("a_scale"): "input_scale",
    Tensors._fields.index("a_global"): "input_global_scale",
}


def _checked(options: Options, *given: Any) -> Gemm:
    tensors = Tensors(*given)
    a = tensors.a
    if options.a is None:
        validation.check_float_tensor("x", a)
    out_dtype = resolve_out_dtype(a, options.out_dtype)
    if options.a is not None:
        a = without_matrix_scales(unpacked(options.a, a, tensors.a_scale, tensors.a_global, out_dtype))
    w = without_matrix_scales(unpacked(options.w, tensors.w, tensors.w_scale, tensors.w_global, out_dtype))
    check_operands("x" if options.out_dtype is None else "a", a, w, tensors.bias)
    request = None
    if options.a is None:
        static = (tensors.a_scale, tensors.a_global)
        request = activation_request(a, w, options.activations, *static, options.group_size)
    return Gemm(a, request, w, tensors.bias, out_dtype, options.gate)


def problem(target: Target, options: Options, *tensors: Any) -> MMProblem:
    return _checked(options, *tensors).problem(target)


def run_plan(plan: Any, gemm: Gemm, out: torch.Tensor | None = None) -> torch.Tensor:
    """Unbound. A fused plan writes into `out`, if there is one. Others return a tensor of their own."""
    a, request, w, bias, out_dtype, _ = gemm
    if request is None:
        result = plan(as_matrix(a, w), w, bias)
    elif isinstance(plan, TwoSteps):
        result = plan.gemm(as_matrix(plan.quantize(a, request.given), w), w, bias)
    else:
        out = a.new_empty(gemm.shape, dtype=out_dtype) if out is None else out
        plan(as_matrix(a, w), request.given, w, bias, as_matrix(out, w))
        return out
    return result if result.ndim == len(gemm.shape) else result.view(gemm.shape)


def _of_nothing(gemm: Gemm) -> torch.Tensor:
    out = gemm.w.data.new_zeros(gemm.shape, dtype=gemm.out_dtype)
    if gemm.bias is None:
        return out
    bias = gemm.bias.to(out.dtype)
    return out.copy_(activate(bias, Activation(gemm.gate)) if gemm.gate else bias)


def _bound_in_place(plan: Any, gemm: Gemm, problem: MMProblem, tensors: Tensors) -> BoundGemm | None:
    """None if each call needs a copy of an operand, or a look at its values."""
    static_scale = None if gemm.request is None else gemm.request.given
    operands = GemmOperands(as_matrix(gemm.a, gemm.w), gemm.w, gemm.bias, static_scale, tensors)
    if gemm.request is not None and tensors.a_global is not None:
        tensors = tensors._replace(a_scale=tensors.a_global, a_global=None)
    if not are_views(operands.tensors(), tensors):
        return None
    if problem.quantize is None:
        return bind_gemm(plan, operands, gemm.shape)
    is_as_quantized = problem.a == problem.quantize.result
    bound = (
        plan.bind(operands, gemm.shape)
        if is_as_quantized and isinstance(plan, BindableGemm | TwoSteps)
        else None
    )
    return None if bound is None else calls.with_scales_checked(bound, _STATIC_SCALES, static_scale)


def _bind(given: Options | str, *tensors: Any) -> BoundGemm:
    options = decoded(given) if isinstance(given, str) else given
    gemm = _checked(options, *tensors)
    check_parts("w", gemm.w)
    if isinstance(gemm.a, QuantizedTensor):
        check_parts("a", gemm.a)
    if gemm.is_empty:
        return lambda *tensors: _of_nothing(_checked(options, *tensors))
    described = gemm.problem(real_target(gemm.w.device))
    plan = plan_for(described)
    bound = _bound_in_place(plan, gemm, described, Tensors(*tensors))
    return bound or (lambda *tensors: run_plan(plan, _checked(options, *tensors)))


_WEIGHT = Tensors._fields.index("w")
# The options may be encoded, as the operator takes them.
_without_dispatcher = calls.shortcut(_bind, _WEIGHT)


def _body(text: str, *tensors: Any) -> torch.Tensor:
    refuse_tangents(_WHAT, tensors)
    return calls.run(_bind, text, tensors, _WEIGHT)


def _fake(text: str, *tensors: Any) -> torch.Tensor:
    register_with_inductor()
    options = decoded(text)
    a, _, _, w, *_ = tensors
    leading = a.shape[:-1] if options.a is None or options.a.shape is None else options.a.shape[:-1]
    columns = [n // 2 if options.gate else n for n in (options.w.shape or w.shape)[-2:-1]]
    return a.new_empty((*leading, *columns), dtype=options.out_dtype or a.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    text, *given = inputs
    tensors = Tensors(*given)
    if tensors.a.requires_grad:
        ctx.save_for_backward(tensors.w, tensors.w_scale, tensors.w_global)
    ctx.options = decoded(text)
    ctx.input_dtype = tensors.a.dtype
    ctx.bias = None if tensors.bias is None else (tensors.bias.shape, tensors.bias.dtype)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """To the bias and a float input. It passes straight through the input's quantize."""
    if ctx.options.gate:
        raise UnsupportedError("gated_linear was traced without gradients, so trace it again with them.")
    needed = Tensors(*ctx.needs_input_grad[1:])
    results = Tensors(*[None] * len(needed))
    if needed.bias:
        shape, dtype = ctx.bias
        results = results._replace(bias=gradient.float().sum_to_size(shape).to(dtype))
    if needed.a:
        data, scale, global_scale = ctx.saved_tensors
        w = unpacked(ctx.options.w, data, scale, global_scale, ctx.input_dtype)
        results = results._replace(a=gradient.to(ctx.input_dtype) @ w.dequantize(ctx.input_dtype))
    return None, *results


_WHAT = "a quantized GEMM"
_SCHEMA = (
    "(str options, Tensor a, Tensor? a_scale, Tensor? a_global, Tensor w, Tensor w_scale, Tensor? w_global, "
    "Tensor? bias) -> Tensor"
)
OPERATOR = Operator("gemm", _SCHEMA, _body, _fake, shortcut=_without_dispatcher)
torch.library.register_autograd("lowprec::gemm", _backward, setup_context=_remember)


def _leaves_checks_to_body(tensors: Tensors) -> bool:
    """The body checks again. Traced, the checks would cost every compiled call hundreds of guards."""
    if not torch.compiler.is_dynamo_compiling():
        # The TorchScript tracer cannot record their views.
        return torch_shims.is_jit_tracing()
    given = [each for each in tensors if each is not None]
    are_tensors = all(isinstance(each, torch.Tensor) for each in given)
    return are_tensors and all(each.device == tensors.w.device for each in given)


def _through_operator(options: Options, *given: Any) -> torch.Tensor:
    tensors = Tensors(*given)
    if not _leaves_checks_to_body(tensors) and (request := _checked(options, *given).request):
        name = "a_scale" if tensors.a_global is None else "a_global"
        tensors = tensors._replace(**{name: request.given})
    refuse_tangents(_WHAT, tensors)
    return torch.ops.lowprec.gemm.default(encoded(options), *tensors)


def multiply(options: Options, *tensors: Any) -> torch.Tensor:
    out = _without_dispatcher(options, *tensors)
    return _through_operator(options, *tensors) if out is None else out
