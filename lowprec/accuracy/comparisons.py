"""Comparing results on the CPU. A mismatch says how much is wrong, and where it starts."""

import torch

from lowprec.tensor import QuantizedTensor


class Mismatch(AssertionError):
    """A result is not what it must be."""


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of each element, along a new last dimension."""
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return flat.view(*tensor.shape, tensor.itemsize)


def float64(value: torch.Tensor | QuantizedTensor) -> torch.Tensor:
    return (value if isinstance(value, torch.Tensor) else value.dequantize()).double()


def _first(wrong: torch.Tensor) -> tuple[int, ...]:
    return tuple(wrong.nonzero()[0].tolist())


def same_kind(name: str, actual: object, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if not isinstance(actual, torch.Tensor):
        raise Mismatch(f"{name} is a {type(actual).__name__}, not a tensor")
    if (actual.dtype, actual.shape) != (dtype, shape):
        raise Mismatch(f"{name} is {actual.dtype} {tuple(actual.shape)}, not {dtype} {tuple(shape)}")


def same_bytes(name: str, actual: torch.Tensor, expected: torch.Tensor, share: float = 0.0) -> None:
    """All elements have the same bytes, or all but `share` of them."""
    same_kind(name, actual, expected.dtype, expected.shape)
    ours, theirs = raw(actual), raw(expected)
    wrong = (ours != theirs).any(-1)
    if (count := int(wrong.sum())) > share * wrong.numel():
        at = _first(wrong)
        got, wanted = (bytes(reversed(part[at].tolist())).hex() for part in (ours, theirs))
        raise Mismatch(
            f"{count} of {wrong.numel()} elements of {name} differ; {list(at)} is 0x{got}, not 0x{wanted}"
        )


def _none_wrong(wrong: torch.Tensor, what: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if wrong.any():
        at = _first(wrong)
        raise Mismatch(
            f"{int(wrong.sum())} of {wrong.numel()} values {what}; "
            f"{list(at)} is {actual[at].item():.9g}, not {expected[at].item():.9g}"
        )


def same_values(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Any NaN equals any other, and -0 equals 0."""
    same_kind("the result", actual, expected.dtype, expected.shape)
    _none_wrong((actual != expected) & ~(actual.isnan() & expected.isnan()), "differ", actual, expected)


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Relative to each row's norm. Where a row must be 0, anything else is infinitely wrong."""
    errors = (actual - expected).norm(dim=-1)
    return (errors / expected.norm(dim=-1)).masked_fill(errors == 0, 0)


def _within(errors: torch.Tensor, bound: float | torch.Tensor, what: str) -> None:
    bounds = torch.as_tensor(bound, dtype=errors.dtype, device="cpu").expand_as(errors)
    if (wrong := ~(errors <= bounds)).any():
        at = _first(wrong)
        raise Mismatch(
            f"{int(wrong.sum())} of {wrong.numel()} {what} are wrong; {list(at)} has a relative error of "
            f"{errors[at].item():.2g}, and {bounds[at].item():.2g} is allowed"
        )


def _finite_parts(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both in float64, with 0 for each NaN or Inf, which they must share."""
    if actual.shape != expected.shape:
        raise Mismatch(f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    actual, expected = actual.double(), expected.double()
    is_bad = ~expected.isfinite()
    _none_wrong(actual.isfinite() == is_bad, "are NaN or Inf on one side alone", actual, expected)
    return actual.masked_fill(is_bad, 0), expected.masked_fill(is_bad, 0)


def rows_close(
    actual: torch.Tensor, expected: torch.Tensor, bound: float | torch.Tensor, what: str = "rows"
) -> None:
    """The same values are NaN or Inf, and the rest of each row is within `bound`."""
    _within(row_errors(*_finite_parts(actual, expected)), bound, what)


def most_rows_close(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    """The median of the rows' errors is within `bound`."""
    _within(row_errors(*_finite_parts(actual, expected)).median()[None], bound, "medians of the rows")


def values_close(actual: torch.Tensor, expected: torch.Tensor, sizes: torch.Tensor, bound: float) -> None:
    """The same values are NaN or Inf, and each of the others is within `bound` of its own size."""
    actual, expected = _finite_parts(actual, expected)
    errors = (actual - expected).abs()
    _within((errors / sizes).masked_fill(errors == 0, 0), bound, "values")


def columns_close(
    actual: torch.Tensor, expected: torch.Tensor, bound: float, usual_sizes: torch.Tensor
) -> None:
    """Each column's root mean square of relative errors is within `bound`.

    A value whose terms cancel is judged by `usual_sizes`, since a column may have only a few values.
    """
    errors = (actual - expected) / expected.abs().maximum(usual_sizes)
    _within(errors.flatten(0, -2).square().mean(0).sqrt(), bound, "columns")
