"""Which quantizer gets a model's weight, which outlives the flags that steer the others."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from lowprec import ops
from lowprec.dispatch import is_built_in
from lowprec.envconfig.settings import AUTO, forced_backend
from lowprec.envconfig.state import override, settings
from lowprec.formats import Format
from lowprec.tensor import QuantizedTensor


def _without_vendors(format: Format, searches: bool) -> AbstractContextManager[Any]:
    """AITER's 240 is lost on other chips, and only our own quantizers search."""
    forced = forced_backend(settings(), "quantize", format)
    exempt = forced == "aiter" or (searches and forced not in (None, "triton", "reference"))
    if not (exempt or settings().vllm_rocm_use_aiter):
        return nullcontext()
    return override(vllm_rocm_use_aiter=False, **({"lowprec_backend": AUTO} if exempt else {}))


def quantize_weight(
    values: torch.Tensor, format: Format, global_scale: torch.Tensor | None, searches: bool
) -> tuple[QuantizedTensor, str | None]:
    """The weight, and the backend that took it instead of the search, if the program registered one."""
    searches = searches and format is Format.NVFP4
    chosen = ops.explain(ops.quantize, values, format).backend if searches else None
    registered = None if is_built_in(chosen) else chosen
    searches = searches and registered is None
    with _without_vendors(format, searches):
        method = "search" if searches else "nearest"
        return ops.quantize(values, format, global_scale=global_scale, method=method), registered
