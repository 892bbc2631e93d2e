"""Starting a kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from lowprec.backends.triton import kernel_cache
from lowprec.backends.triton.codecs.numerics import sm_of
from lowprec.backends.triton.replay import recording
from lowprec.formats import next_power_of_2
from lowprec.platform import Target

# Where a kernel is launched while the one before it finishes. Blackwell could too; that is untested.
_OVERLAPS_SM = tl.constexpr(90)


@triton.jit
def wait_for_previous_kernel(SM: tl.constexpr) -> None:
    """Every kernel calls this before it touches memory."""
    if SM == _OVERLAPS_SM:
        tl.extra.cuda.gdc_wait()


def _starter(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`compiled[grid]`, which spends microseconds on describing each launch even if no profiler listens."""
    described, runtime = compiled[grid], triton.knobs.runtime
    run, handles = partial(compiled.run, *grid), (compiled.function, compiled.packed_metadata)

    def start(*arguments: Any, stream: int) -> None:
        before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            described(*arguments, stream=stream)
        else:
            run(stream, *handles, None, None, None, *arguments)

    return start


def launch(kernel: Any, grid: tuple[int, ...], target: Target, *arguments: Any, **options: Any) -> None:
    """Run on the first argument's device, in its current stream. Triton would use the current device."""
    first, options["SM"] = arguments[0], sm_of(target)
    if options["SM"] == _OVERLAPS_SM.value:
        options["launch_pdl"] = True
    if not hasattr(kernel, "is_guarded"):
        kernel_cache.guard(kernel)
    try:
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device(first.device):
                compiled = kernel[grid](*arguments, **options)
        else:
            compiled = kernel[grid](*arguments, **options)
    except OSError as error:
        raise kernel_cache.unusable(error) from error
    if (record := recording.get()) is not None:
        call = kernel.signature.bind(
            *arguments, **{name: options[name] for name in options.keys() & kernel.arg_names}
        )
        call.apply_defaults()
        record.note(_starter(compiled, (*grid, 1, 1)[:3]), list(call.args))


def tile_columns(k: int, widest: int) -> int:
    """The widest power of two up to `widest` whose tiles overhang a row of `k` by at most an eighth."""
    columns = min(widest, next_power_of_2(k))
    while columns > 64 and -k % columns > k // 8:
        columns //= 2
    return columns
