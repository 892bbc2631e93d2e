"""The calls that are timed. Each is a small description, from which a worker builds the operands."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lowprec import ops
from lowprec.accuracy import bounds
from lowprec.backends import REFERENCE
from lowprec.dispatch import implementations_of
from lowprec.formats.recipes import RECIPES, Recipe
from lowprec.interfaces import MoE, ScaledMM, row_bucket
from lowprec.interfaces.tuning import Tunable
from lowprec.joining import stack
from lowprec.ops.operation import Operation

# Every bucket. The sizes of decode and of prefill come first, in case the time runs out.
ROWS = (1, 16, 256, 64, 4096, 8, 32, 128, 512, 1024, 2048, 4, 2)
_DISTINCT_EXPERTS = 4


class Built(NamedTuple):
    operation: Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    bound: float  # on a row's error, against the reference


def _operation(name: str) -> Operation:
    return next(operation for operation in ops.OPERATIONS if operation.name == name)


def _uneven(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Rows and columns differ in size, so that a misread scale shows. A row's norm is about 1."""
    sizes = [torch.rand(shape, device=device) + 0.5 for shape in ((rows, 1), (columns,))]
    return (torch.randn(rows, columns, device=device) * sizes[0] * (sizes[1] * columns**-0.5)).to(dtype)


def _name(recipe: Recipe) -> str:
    known = (name for name, each in RECIPES.items() if each == recipe)
    return next(known, f"{recipe.activations or '16-bit'} by {recipe.weights}")


class LinearCall(NamedTuple):
    recipe: Recipe
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    has_bias: bool = False
    rows: int = 1

    def __str__(self) -> str:
        return f"{_name(self.recipe)} {self.n}x{self.k}{' with a bias' * self.has_bias}, M={self.rows}"

    def build(self, device: torch.device) -> Built:
        w = ops.prepare(ops.quantize(_uneven(self.n, self.k, self.dtype, device), self.recipe.weights))
        x = _uneven(self.rows, self.k, self.dtype, device) * self.k**0.5
        bias = torch.randn(self.n, dtype=self.dtype, device=device) if self.has_bias else None
        bound = bounds.GEMM_ERROR[self.dtype] * bounds.TWO_ROUNDINGS
        return Built(_operation("linear"), (x, w, bias), {"activations": self.recipe.activations}, bound)


class ExpertsCall(NamedTuple):
    recipe: Recipe
    experts: int
    hidden: int
    inner: int
    top_k: int
    dtype: torch.dtype = torch.bfloat16
    rows: int = 1

    def __str__(self) -> str:
        return f"{_name(self.recipe)}, {self.experts} experts of {self.inner}x{self.hidden}, M={self.rows}"

    def _stack(self, n: int, k: int, device: torch.device) -> Any:
        few = [
            ops.quantize(_uneven(n, k, self.dtype, device), self.recipe.weights)
            for _ in range(_DISTINCT_EXPERTS)
        ]
        return ops.prepare(stack(few[expert % len(few)] for expert in range(self.experts)))

    def build(self, device: torch.device) -> Built:
        x = _uneven(self.rows, self.hidden, self.dtype, device) * self.hidden**0.5
        gate_up = self._stack(2 * self.inner, self.hidden, device)
        down = self._stack(self.hidden, self.inner, device)
        weights, ids = torch.randn(self.rows, self.experts, device=device).softmax(-1).topk(self.top_k)
        options = {"activations": self.recipe.activations}
        return Built(_operation("moe"), (x, gate_up, down, ids, weights), options, _bound_of(options))


class ExampleCall(NamedTuple):
    """One of an operation's own examples."""

    operation: str
    label: str

    def __str__(self) -> str:
        return f"{self.operation}, {self.label}"

    def build(self, device: torch.device) -> Built:
        operation = _operation(self.operation)
        _, args, kwargs = next(each for each in operation.examples(device) if each.label == self.label)
        bound = _bound_of(kwargs) if operation.interface is MoE else bounds.KNOWN_ANSWER_ERROR
        return Built(operation, args, kwargs, bound)


Call = LinearCall | ExpertsCall | ExampleCall


def _bound_of(options: dict[str, Any]) -> float:
    """A value that is quantized between two GEMMs may round the other way."""
    format = options.get("activations")
    return bounds.RECODED_ERROR[format.spec.element.bits] if format else bounds.KNOWN_ANSWER_ERROR


def at_rows(layers: Sequence[LinearCall | ExpertsCall], rows: Sequence[int]) -> Iterator[Call]:
    """One choice serves a whole bucket of row counts, so both of its ends are timed."""
    for most in dict.fromkeys(map(row_bucket, rows)):
        for layer in layers:
            yield from (layer._replace(rows=count) for count in dict.fromkeys((most, most // 2 + 1)))


def _has_choices(operation: Operation) -> bool:
    found = implementations_of(operation.interface.operation)
    fast = [implementation for name, implementation in found.items() if name != REFERENCE]
    return len(fast) > 1 or any(isinstance(each, Tunable) for each in fast)


def examples(recipes: Sequence[str]) -> Iterator[Call]:
    """Of each operation but the GEMM, which has calls of its own, and the quantizers, which are not tuned."""
    for operation in filter(_has_choices, ops.OPERATIONS):
        if operation.interface is ScaledMM or operation.name.endswith("quantize"):
            continue
        for label, *_ in operation.examples("meta"):
            recipe = label.partition(",")[0]
            if recipe in recipes or recipe not in RECIPES:
                yield ExampleCall(operation.name, label)
