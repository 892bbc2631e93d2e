"""Help for testing programs that use lowprec."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lowprec.accuracy import bounds, comparisons
from lowprec.envconfig import state
from lowprec.errors import ArgumentError, suggest
from lowprec.formats import FP8_DTYPES, Format
from lowprec.platform import Target, TargetOverride, parse_device, parse_target, pretences, real_target
from lowprec.tensor import QuantizedTensor
from lowprec.validation import check_float_dtype

__all__ = ["assert_gemm_close", "assert_rows_close", "assert_within_budget", "pretend", "row_error_bound"]


@contextmanager
def pretend(target: str, device: torch.device | str | int | None = None) -> Iterator[Target]:
    """Treat `device`, or every device, as the chip or the product `target`, in all threads.

    The target sets the default FP8 type, what `prepare` does and what `explain` says. Operations still
    run, on a backend that the real device can run.
    """
    with pretending(parse_target(target), None if device is None else parse_device(device)) as chip:
        yield chip


@contextmanager
def pretending(target: Target, device: torch.device | None = None) -> Iterator[Target]:
    pretence = TargetOverride(target, device)
    pretences.insert(0, pretence)
    state.forget_plans()
    try:
        yield pretence.target
    finally:
        pretences.remove(pretence)
        state.forget_plans()


def _values(name: str, value: torch.Tensor | QuantizedTensor) -> torch.Tensor:
    if not isinstance(value, torch.Tensor | QuantizedTensor):
        raise ArgumentError(f"{name} must be a tensor or a QuantizedTensor, not {type(value).__name__}.")
    return (value if isinstance(value, torch.Tensor) else value.dequantize()).detach().cpu().double()


def row_error_bound(dtype: torch.dtype, operation: str = "scaled_mm") -> float:
    """The most that a row of a result in `dtype` is off, relative to its norm, on ordinary data."""
    check_float_dtype("dtype", dtype)
    gemm = bounds.GEMM_ERROR[dtype]
    known = {"scaled_mm": gemm, "linear": gemm, "paged_attention": bounds.ATTENTION_ERROR}
    if operation not in known:
        raise ArgumentError(f"{operation!r} has no bound for a row: {suggest(operation, known)}")
    return known[operation]


def assert_rows_close(
    actual: torch.Tensor | QuantizedTensor,
    expected: torch.Tensor | QuantizedTensor,
    bound: float | None = None,
) -> None:
    """Each row is within `bound` of its norm, which defaults to a GEMM's in the dtype of `actual`.

    A NaN or Inf that the other side lacks always fails, and a row that must be 0 may be nothing else.
    """
    ours, theirs = _values("actual", actual), _values("expected", expected)
    if bound is not None and not bound >= 0:
        raise ArgumentError(f"bound must be at least 0, not {bound}.")
    comparisons.rows_close(ours, theirs, row_error_bound(actual.dtype) if bound is None else bound)


def _may_use_fp8_mma(a: torch.Tensor | QuantizedTensor, w: torch.Tensor | QuantizedTensor) -> bool:
    if not isinstance(a, QuantizedTensor) or not isinstance(w, QuantizedTensor):
        return False
    is_w4a8 = (a.format, w.format) == (Format.FP8_TOKEN, Format.MXFP4)
    return is_w4a8 or (a.data.dtype in FP8_DTYPES and w.data.dtype in FP8_DTYPES)


def assert_gemm_close(
    actual: torch.Tensor,
    a: torch.Tensor | QuantizedTensor,
    w: torch.Tensor | QuantizedTensor,
    bias: torch.Tensor | None = None,
) -> None:
    """`actual` is `a @ w.T + bias` within the bound that holds on any data, outliers included.

    That bound is on each element, relative to the summed magnitudes of its terms.
    """
    ours = _values("actual", actual)
    rows, channels = _values("a", a), _values("w", w).mT
    added = ours.new_zeros(()) if bias is None else _values("bias", bias)
    check_float_dtype("the dtype of actual", actual.dtype)
    bound = bounds.GEMM_TERMS_ERROR[actual.dtype]
    if (
        _may_use_fp8_mma(a, w)
        and actual.dtype != torch.float32
        and real_target(actual.device).fp8_sums_are_coarse
    ):
        bound += bounds.COARSE_FP8_ERROR
    comparisons.values_close(ours, rows @ channels + added, rows.abs() @ channels.abs() + added.abs(), bound)


def _statistics(errors: torch.Tensor) -> str:
    p99, p999 = (errors.kthvalue(math.ceil(share * len(errors))).values for share in (0.99, 0.999))
    return f"max {errors.max():.3g}, mean {errors.mean():.3g}, p99 {p99:.3g}, p99.9 {p999:.3g}"


def assert_within_budget(
    actual: torch.Tensor | QuantizedTensor,
    expected: torch.Tensor | QuantizedTensor,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    share: float = 1.0,
    hard_atol: float | None = None,
    hard_rtol: float | None = None,
    share_past_hard: float = 0.0,
) -> None:
    """At least `share` of the elements are within atol + rtol * |expected|, and at most `share_past_hard`
    are past the hard bound, if there is one. A NaN or Inf that the other side lacks always fails.
    """
    limits = {"atol": atol, "rtol": rtol, "hard_atol": hard_atol or 0.0, "hard_rtol": hard_rtol or 0.0}
    for name, value in (limits | {"share": share, "share_past_hard": share_past_hard}).items():
        most = 1 if "share" in name else math.inf
        if not 0 <= value <= most:
            raise ArgumentError(f"{name} must be from 0 to {most}, not {value}.")
    ours, theirs = _values("actual", actual), _values("expected", expected)
    if ours.shape != theirs.shape:
        raise AssertionError(f"The shapes differ: {tuple(ours.shape)} and {tuple(theirs.shape)}.")
    ours, theirs = ours.flatten(), theirs.flatten()
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    errors = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    sizes, count = theirs.abs().nan_to_num(0, 0), len(errors)
    has_hard_bound = hard_atol is not None or hard_rtol is not None
    within, broken = int((errors <= atol + rtol * sizes).sum()), int(errors.isinf().sum())
    past = int((errors > limits["hard_atol"] + limits["hard_rtol"] * sizes).sum()) if has_hard_bound else 0
    if count and (within / count < share or past / count > share_past_hard or broken):
        hard = f"{past} ({past / count:.3%}) are past the hard bound, and {share_past_hard:.3%} may be. "
        raise AssertionError(
            f"Of {count} elements, {within} ({within / count:.3%}) are within atol={atol}, rtol={rtol}, and "
            f"{share:.3%} must be. {hard * has_hard_bound}{broken} are NaN or Inf on one side alone.\n"
            f"Absolute error: {_statistics(errors)}\n"
            f"Relative error: {_statistics((errors / sizes).masked_fill(same, 0))}"
        )
