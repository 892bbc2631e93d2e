"""What vLLM asks about the platform. The answers are for the current GPU, and import nothing."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from lowprec import validation
from lowprec.backends.amd.aiter import package
from lowprec.backends.common import padding
from lowprec.envconfig.state import reload, settings
from lowprec.platform import Target, target_of

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _never_traced(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Flags and files are read between graphs. Plain `torch.compiler.disable` would import the compiler."""

    @wraps(function)
    def call(*arguments: _P.args, **options: _P.kwargs) -> _T:
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*arguments, **options)

    return call


def _target() -> Target:
    has_gpu = torch.cuda.is_available()
    return target_of(torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu"))


def fp8_dtype() -> torch.dtype:
    return _target().fp8_dtype


@_never_traced
def is_aiter_found_and_supported() -> bool:
    """Whatever the flags say."""
    return not (package.wrong_chip(_target(), package.CHIPS) or package.not_installed())


@_never_traced
def is_fp8bmm_enabled() -> bool:
    return not package.switched_off(settings(), package.FP8BMM) and is_aiter_found_and_supported()


@_never_traced
def refresh_env_variables() -> None:
    reload()


@_never_traced
def maybe_pad_fp8_weight(weight: torch.Tensor) -> torch.Tensor:
    validation.check_tensor("weight", weight)
    return padding.padded(weight, target_of(weight.device), settings())
