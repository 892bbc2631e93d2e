"""What a state dict says about a quantized layer, beside its codes and scales.

It is JSON in a uint8 buffer of a fixed length, since hosts handle nothing in a state dict but tensors that
a module owns, and some load them in place.
"""

from typing import Annotated

import pydantic
import torch

from lowprec.errors import ArgumentError
from lowprec.formats import FLOAT_DTYPES, Format

RECORD = "recipe_record"
_BYTES = 128


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _float_dtype(given: object) -> torch.dtype:
    for dtype in FLOAT_DTYPES:
        if _name_of(dtype) == _name_of(given):
            return dtype
    raise ValueError("unknown dtype")


class Record(pydantic.BaseModel, frozen=True, extra="forbid"):
    weights: Format
    group_size: int | None
    activations: Format | None
    dtype: Annotated[
        torch.dtype,
        pydantic.PlainValidator(_float_dtype),
        pydantic.PlainSerializer(_name_of),
    ]
    # Whether the weight's FP8 codes, and a static FP8 input scale, are for fnuz.
    is_fnuz: bool = False

    @classmethod
    def read(cls, key: str, stored: object) -> "Record":
        if not isinstance(stored, torch.Tensor) or (stored.dtype, stored.shape) != (torch.uint8, (_BYTES,)):
            raise ArgumentError(f"{key} must be {_BYTES} values of uint8; do not cast a state dict.")
        try:
            return cls.model_validate_json(bytes(stored.tolist()))
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise ArgumentError(
                f"{key} is damaged, or from a newer lowprec: {fault['msg']} ({fault['input']!r:.40})."
            ) from None

    def tensor(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(
            list(self.model_dump_json().encode().ljust(_BYTES)), dtype=torch.uint8, device=device
        )

    def arithmetic(self, is_static: bool) -> str:
        """All that decides a layer's results, in words."""
        groups = f" in groups of {self.group_size}" if self.weights.spec.takes_group_size else ""
        activations = "unquantized" if self.activations is None else self.activations.value
        return f"{self.weights.value} weights{groups} and {'static ' * is_static}{activations} activations"
