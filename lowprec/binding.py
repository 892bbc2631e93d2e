"""Plans that are bound to one call's shapes, strides, dtypes and alignment.

Binding does all that depends on those once: it chooses the kernel's variant, its grid and its integer
arguments. A bound call only allocates, patches pointers and launches. It reads its tensors by their
addresses, so it takes any tensor that starts where the bound one did: a layer's integer parameters, or
an input with more leading dimensions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import Any, NamedTuple

import torch

from lowprec.platform import made_current
from lowprec.tensor import QuantizedTensor

Part = torch.Tensor | None
# run(a, a_scale, a_global, w, w_scale, w_global, bias) -> out. A float `a` may have a static scale there.
BoundGemm = Callable[..., torch.Tensor]


def meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Stands for a tensor that each call will allocate."""
    return torch.empty(shape, dtype=dtype, device="meta")


def parts_of(value: torch.Tensor | QuantizedTensor) -> tuple[torch.Tensor, Part, Part]:
    if isinstance(value, QuantizedTensor):
        return value.data, value.scale, value.global_scale
    return value, None, None


def are_views(ours: Iterable[Part], theirs: Iterable[Part]) -> bool:
    """Whether each of `ours` starts where its twin does, so that no copy was made."""

    def is_view(one: Part, other: Part) -> bool:
        if one is None or other is None:
            return one is other
        return one.untyped_storage() is other.untyped_storage() and one.data_ptr() == other.data_ptr()

    return all(map(is_view, ours, theirs))


def viewer(like: Part, given: Part = None) -> Callable[[Any], Any]:
    """Gives a tensor that starts where `like` did the same dtype, shape and strides again.

    With `given`, all such tensors have its form, so the steps that it needs are chosen here.
    """
    if like is None:
        return _unchanged
    dtype = like.dtype
    shape = like.shape
    strides = like.stride()
    needs_dtype = given is None or given.dtype != dtype
    if given is not None and (given.shape, given.stride()) == (shape, strides):
        return methodcaller("view", dtype) if needs_dtype else _unchanged
    if not needs_dtype:
        return methodcaller("as_strided", shape, strides)
    return lambda tensor: tensor.view(dtype).as_strided(shape, strides)


def _unchanged(tensor: Part) -> Part:
    return tensor


def operand_viewer(
    like: torch.Tensor | QuantizedTensor, given: Sequence[Part] = (None, None, None)
) -> Callable[[Any, Part, Part], Any]:
    """The same for the three parts of an operand."""
    view_data, view_scale, view_global = map(viewer, parts_of(like), given)
    if not isinstance(like, QuantizedTensor):
        return lambda data, scale, global_scale: view_data(data)
    # `like` itself is not kept, since it may be a weight that its owner will free.
    facts = (like.format, like.layout, like.group_size, like.dtype, like._shape)
    return lambda data, scale, global_scale: QuantizedTensor(
        view_data(data), view_scale(scale), view_global(global_scale), *facts
    )


class BoundQuantizer(NamedTuple):
    run: Callable[[torch.Tensor, Part], tuple[torch.Tensor, torch.Tensor, Part]]  # (x, static scale)
    result: QuantizedTensor  # on meta


class BindableQuantizer(ABC):
    """A QuantizePlan that can also be bound."""

    @abstractmethod
    def readable(self, x: torch.Tensor, static_scale: Part) -> tuple[torch.Tensor, Part]:
        """The arguments, or copies where the kernel cannot read them in place."""

    @abstractmethod
    def bind_readable(self, x: torch.Tensor, static_scale: Part) -> BoundQuantizer: ...

    def bind(self, x: torch.Tensor, static_scale: Part) -> BoundQuantizer | None:
        """None if each call would need a copy."""
        readable = self.readable(x, static_scale)
        return self.bind_readable(*readable) if are_views(readable, (x, static_scale)) else None

    def __call__(self, x: torch.Tensor, static_scale: Part) -> QuantizedTensor:
        with made_current(x.device):
            readable = self.readable(x, static_scale)
            bound = self.bind_readable(*readable)
            data, scale, global_scale = bound.run(*readable)
        return replace(bound.result, data=data, scale=scale, global_scale=global_scale)


class BindableNorm(ABC):
    """A NormPlan that can also be bound. A bound one takes the four tensors."""

    @abstractmethod
    def readable(
        self, x: torch.Tensor, weight: torch.Tensor, residual: Part, static_scale: Part
    ) -> tuple[torch.Tensor, torch.Tensor, Part, Part]:
        """The arguments, or copies where the kernel cannot read them in place."""

    @abstractmethod
    def bind_readable(
        self, x: torch.Tensor, weight: torch.Tensor, residual: Part, static_scale: Part, eps: float
    ) -> tuple[Callable[..., tuple[Any, ...]], QuantizedTensor]:
        """A function that gives the result's three parts and the sum, and that result on meta."""

    @abstractmethod
    def bind_floats(
        self, x: torch.Tensor, residual: Part, eps: float
    ) -> Callable[..., tuple[torch.Tensor, Part]]:
        """The norm with no quantize: a function of a readable x, weight and residual, with the sum."""

    def __call__(
        self, x: torch.Tensor, weight: torch.Tensor, residual: Part, static_scale: Part, eps: float
    ) -> tuple[QuantizedTensor, Part]:
        with made_current(x.device):
            readable = self.readable(x, weight, residual, static_scale)
            run, result = self.bind_readable(*readable, eps)
            data, scale, global_scale, summed = run(*readable)
        return replace(result, data=data, scale=scale, global_scale=global_scale), summed


class GemmOperands(NamedTuple):
    a: Any  # a float tensor or a QuantizedTensor, of w's rank
    w: QuantizedTensor
    bias: Part
    static_scale: Part = None  # of a float `a` that the plan quantizes
    given: Sequence[Part] | None = None  # what a bound call gets in place of `tensors()`

    def as_given(self) -> Sequence[Part]:
        return self.given or self.tensors()

    def tensors(self) -> tuple[Part, ...]:
        """In a BoundGemm's order."""
        a, a_scale, a_global = parts_of(self.a)
        return a, self.static_scale if a_scale is None else a_scale, a_global, *parts_of(self.w), self.bias


class BindableGemm(ABC):
    """An MMPlan that can also be bound. `shape` has the result's leading dimensions, and then N."""

    @abstractmethod
    def readable(self, operands: GemmOperands) -> GemmOperands:
        """The operands, or copies where the kernel cannot read them in place."""

    @abstractmethod
    def bind_readable(self, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm: ...

    def bind(self, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm | None:
        """None if each call would need a copy."""
        readable = self.readable(operands)._replace(given=operands.as_given())
        return (
            self.bind_readable(readable, shape) if are_views(readable.tensors(), operands.tensors()) else None
        )

    def __call__(self, a: Any, w: QuantizedTensor, bias: Part) -> torch.Tensor:
        with made_current(w.device):
            operands = self.readable(GemmOperands(a, w, bias))
            return self.bind_readable(operands, (*a.shape[:-1], w.shape[-2]))(*operands.tensors())


def bind_gemm(plan: Any, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm:
    """Any MMPlan. One that cannot be bound is handed its operands as they were here."""
    if isinstance(plan, BindableGemm) and (bound := plan.bind(operands, shape)):
        return bound
    view_a = operand_viewer(operands.a, operands.as_given()[:3])
    view_w = operand_viewer(operands.w, operands.as_given()[3:6])

    def run(*tensors: Any) -> torch.Tensor:
        out = plan(view_a(*tensors[:3]), view_w(*tensors[3:6]), tensors[6])
        return out if out.ndim == len(shape) else out.view(shape)

    return run


class TwoSteps(NamedTuple):
    """A QuantizePlan and an MMPlan, where no backend fuses the two."""

    quantize: Any
    gemm: Any

    def bind(self, operands: GemmOperands, shape: Sequence[int]) -> BoundGemm | None:
        x, w, bias, static_scale, _ = operands
        bound = self.quantize.bind(x, static_scale) if isinstance(self.quantize, BindableQuantizer) else None
        if bound is None:
            return None
        quantize = bound.run
        given = (*parts_of(bound.result), *operands.as_given()[3:])
        multiply = bind_gemm(self.gemm, GemmOperands(bound.result, w, bias, given=given), shape)

        def run(x: torch.Tensor, scale: Part, global_scale: Part, *weight_and_bias: Part) -> torch.Tensor:
            return multiply(*quantize(x, global_scale if scale is None else scale), *weight_and_bias)

        return run


class BindableMoE(ABC):
    """A MoEPlan that can also be bound. A bound one takes what `tensors` gives."""

    @staticmethod
    def tensors(x: torch.Tensor, routing: Sequence[torch.Tensor], *projections: Any) -> list[Part]:
        parts = [(*parts_of(w), bias, input_scale) for w, bias, input_scale in projections]
        return [x, *routing, *parts[0], *parts[1]]

    @abstractmethod
    def readable(self, x: torch.Tensor, routing: Any, gate_up: Any, down: Any) -> tuple[Any, ...]:
        """The arguments, or copies where the kernels cannot read them in place."""

    @abstractmethod
    def bind_readable(
        self, x: torch.Tensor, routing: Any, gate_up: Any, down: Any
    ) -> Callable[..., torch.Tensor]: ...

    def __call__(self, x: torch.Tensor, routing: Any, gate_up: Any, down: Any) -> torch.Tensor:
        with made_current(x.device):
            readable = self.readable(x, routing, gate_up, down)
            return self.bind_readable(*readable)(*self.tensors(*readable))
