"""The activation between an MLP's two GEMMs."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from lowprec.errors import ArgumentError, suggest

GATES = ("silu", "gelu", "gelu_tanh")
NAMED = (*GATES, "relu2")
# By the `approximate` of torch's GELU.
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


@dataclass(frozen=True)
class SwiGLU:
    """`(clamp(up, -limit, limit) + up_offset) * g * sigmoid(alpha * g)`, where `g = min(gate, limit)`.

    gpt-oss has `SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        given = {"alpha": self.alpha, "up_offset": self.up_offset}
        for name, value in (given if self.limit is None else given | {"limit": self.limit}).items():
            if (
                isinstance(value, bool)
                or not isinstance(value, (int, float, Real))
                or not abs(value) < math.inf
            ):
                raise ArgumentError(f"SwiGLU's {name} must be a finite number, not {value!r}.")
        if self.limit is not None and self.limit <= 0:
            raise ArgumentError(f"SwiGLU's limit must be positive, or None for no limit, not {self.limit}.")


class Activation(NamedTuple):
    """An `act_fn`, checked. The numbers are a SwiGLU's, whose name is "swiglu"."""

    name: str
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.name != "relu2"


def parse_activation(act_fn: str | SwiGLU) -> Activation:
    if isinstance(act_fn, SwiGLU):
        limit = math.inf if act_fn.limit is None else float(act_fn.limit)
        return Activation("swiglu", float(act_fn.alpha), limit, float(act_fn.up_offset))
    if not isinstance(act_fn, str) or act_fn not in NAMED:
        raise ArgumentError(
            f"Unknown act_fn {act_fn!r:.100}, which is no lowprec.SwiGLU: {suggest(act_fn, NAMED)}"
        )
    return Activation(act_fn)
