"""Launching a Triton kernel: once, or again and again on other tensors."""

from collections.abc import Callable
from functools import partial
from json import JSONDecodeError
from typing import Any

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import sm_of
from lowprec.backends.triton.support import has_known_launcher
from lowprec.errors import UnsupportedError
from lowprec.formats import next_power_of_2
from lowprec.platform import Target, made_current
from lowprec.torch_shims import stream_getter

# Where kernels use programmatic dependent launch (PDL). Blackwell could too; that is untested.
_PDL_SM = tl.constexpr(90)


@triton.jit
def wait_for_previous_kernel(SM: tl.constexpr) -> None:
    """Every kernel calls this before it touches memory."""
    if SM == _PDL_SM:
        tl.extra.cuda.gdc_wait()


def _chip_options(target: Target) -> dict[str, Any]:
    sm = sm_of(target)
    return {"SM": sm, "launch_pdl": True} if sm == _PDL_SM.value else {"SM": sm}


def _through_jit(kernel: Any, grid: tuple[int, ...], *positional: Any, **named: Any) -> Any:
    """Returns the compiled kernel, or None in the interpreter."""
    try:
        return kernel[grid](*positional, **named)
    except OSError as error:
        raise UnsupportedError(
            f"Triton could not build a kernel in its cache, {triton.knobs.cache.dir} ({error}). Set "
            "TRITON_CACHE_DIR to a folder that can be written and has room."
        ) from error
    except (JSONDecodeError, UnicodeDecodeError) as error:
        raise UnsupportedError(
            f"Triton's cache, {triton.knobs.cache.dir}, has a damaged entry ({error}). Delete that folder."
        ) from error


def launch(kernel: Any, grid: tuple[int, ...], target: Target, *positional: Any, **named: Any) -> None:
    """Run on the first tensor's device, in its current stream. Triton would use the current device."""
    first = next(each for each in (*positional, *named.values()) if isinstance(each, torch.Tensor))
    with made_current(first.device):
        _through_jit(kernel, grid, *positional, **named, **_chip_options(target))


def _starter(compiled: Any, grid: tuple[int, ...], gpu: int) -> Callable[[list[Any]], None]:
    """`compiled[grid]` spends microseconds on describing each launch, even if no profiler listens."""
    described = compiled[grid]
    stream = stream_getter(gpu)
    if not has_known_launcher():
        return lambda arguments: described(*arguments, stream=stream())
    runtime = triton.knobs.runtime
    run = partial(compiled.run, *grid)
    handles = (compiled.function, compiled.packed_metadata, None, None, None)

    def start(arguments: list[Any]) -> None:
        before = runtime.launch_enter_hook
        after = runtime.launch_exit_hook
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            described(*arguments, stream=stream())
        else:
            run(stream(), *handles, *arguments)

    return start


class Launch:
    """A kernel with its grid and every argument but its tensors, for the current device.

    `pointers` names the tensors, in the order in which a call takes them, each with the dtype that the
    kernel reads it as (None: its own). The first call goes through Triton's JIT, which picks the variant
    for those tensors. Later calls start that variant directly, so theirs must have the same alignment.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        target: Target,
        pointers: dict[str, torch.dtype | None],
        **arguments: Any,
    ) -> None:
        self._kernel = kernel
        self._grid = grid
        self._pointers = pointers
        self._named = arguments | _chip_options(target)
        self._compiled: Any = None
        self._direct: tuple[Callable[[list[Any]], None], list[Any], list[int]] | None = None

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if self._direct is None:
            if self._compiled is None:
                self._compiled = _through_jit(self._kernel, self._grid, **self._typed(tensors), **self._named)
                return
            self._direct = self._resolved()
        start, template, positions = self._direct
        arguments = template.copy()
        for position, tensor in zip(positions, tensors):  # noqa: B905 (the first call counted them)
            if tensor is not None:
                arguments[position] = tensor.data_ptr()
        start(arguments)

    def _typed(self, tensors: tuple[torch.Tensor | None, ...]) -> dict[str, torch.Tensor | None]:
        return {
            name: tensor if tensor is None or dtype is None else tensor.view(dtype)
            for (name, dtype), tensor in zip(self._pointers.items(), tensors, strict=True)
        }

    def _resolved(self) -> tuple[Callable[[list[Any]], None], list[Any], list[int]]:
        names = self._kernel.arg_names
        template = [None if name in self._pointers else self._named[name] for name in names]
        start = _starter(self._compiled, (*self._grid, 1, 1)[:3], torch.cuda.current_device())
        return start, template, [names.index(name) for name in self._pointers]


def tile_columns(k: int, widest: int) -> int:
    """The widest power of two up to `widest` whose tiles overhang a row of `k` by at most an eighth."""
    columns = min(widest, next_power_of_2(k))
    while columns > 64 and -k % columns > k // 8:
        columns //= 2
    return columns
