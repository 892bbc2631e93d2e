"""Launching a Triton kernel: once, or again and again on other tensors."""

from collections.abc import Callable
from json import JSONDecodeError
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from lowprec.backends.triton.codecs.numerics import sm_of
from lowprec.backends.triton.support import triton_version
from lowprec.errors import UnsupportedError
from lowprec.formats import next_power_of_2
from lowprec.platform import Target, made_current
from lowprec.torch_shims import stream_getter

# Where kernels use programmatic dependent launch (PDL). Blackwell could too; that is untested.
_PDL_SM = tl.constexpr(90)
_KNOWN_LAUNCHERS = ((3, 6), (3, 7), (3, 8))
_STREAM_POSITION = 3
# Triton's default until 3.9. A kernel whose bits must not depend on it turns it off.
_FUSION = {"enable_fp_fusion": True}
_runtime = triton.knobs.runtime


@triton.jit
def wait_for_previous_kernel(SM: tl.constexpr) -> None:
    """Every kernel calls this before it touches memory that the kernel before it may use."""
    if SM == _PDL_SM:
        tl.extra.cuda.gdc_wait()


@triton.jit
def let_next_kernel_start(SM: tl.constexpr) -> None:
    """Only after the wait. If that kernel is a GEMM of small CTAs, they crowd onto the first free SMs."""
    if SM == _PDL_SM:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch_to_l2(first: tl.tensor, BYTES: tl.constexpr) -> None:
    """From sm_90 on. `first` and BYTES are multiples of 16."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred leads; .reg .u32 thread;
        mov.u32 thread, %tid.x;
        setp.eq.u32 leads, thread, 0;
        @leads cp.async.bulk.prefetch.L2.global [$1], $2;
        } // $0""",
        "=r,l,r",
        [first, tl.full((), BYTES, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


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


def launch(kernel: Any, grid: tuple[int, ...], target: Target, *positional: Any, **named: Any) -> Any:
    """Run on the first tensor's device, in its current stream. Triton would use the current device.

    Returns the compiled kernel, or None in the interpreter.
    """
    first = next(each for each in (*positional, *named.values()) if isinstance(each, torch.Tensor))
    with made_current(first.device):
        return _through_jit(kernel, grid, *positional, **_FUSION | named, **_chip_options(target))


def _private_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """A function, and its arguments between the stream and the kernel's own. None for an unknown Triton.

    The public way, `compiled[grid]`, spends microseconds on describing each launch to profilers.
    """
    version = triton_version()
    if version not in _KNOWN_LAUNCHERS:
        return None
    launcher = compiled.run
    no_hooks = (None, None, None)
    is_cuda_3_6 = version == (3, 6) and compiled.metadata.target.backend == "cuda"
    if is_cuda_3_6 and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        # Its wrapper only allocates scratch memory.
        modes = (launcher.launch_cooperative_grid, launcher.launch_pdl)
        return launcher.launch, (compiled.function, *modes, None, None, compiled.packed_metadata, *no_hooks)
    return launcher, (compiled.function, compiled.packed_metadata, *no_hooks)


def starter(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """A function of all the kernel's arguments, for the current device. It takes tensors by address."""
    grid = (*grid, 1, 1)[:3]
    launcher, its_own = _private_launcher(compiled) or (None, ())
    stream = stream_getter(torch.cuda.current_device())

    def start(*arguments: Any) -> None:
        if launcher is None or _has_launch_hooks():
            compiled[grid](*arguments, stream=stream())
        else:
            launcher(*grid, stream(), *its_own, *arguments)

    return start


def _has_launch_hooks() -> bool:
    before = _runtime.launch_enter_hook
    after = _runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


class _Resolved(NamedTuple):
    """A compiled variant, ready to be started."""

    launcher: Callable[..., None] | None
    arguments: list[Any]  # the launcher's: the grid, the stream, its own, and last the kernel's
    positions: list[tuple[int, int]]  # of each tensor but the Nones: in a call, and in those from the end
    stream: Callable[[], int]


class Launch:
    """A kernel with its grid and every argument but its tensors, for the current device.

    `pointers` names the tensors, in the order in which a call takes them, each with the dtype that the
    kernel reads it as (None: its own). The first call goes through Triton's JIT, which picks the variant
    for those tensors. Later calls start that variant directly, so theirs must have the same alignment,
    and be None in the same places.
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
        self._grid = (*grid, 1, 1)[:3]
        self._pointers = pointers
        self._named = _FUSION | arguments | _chip_options(target)
        self._compiled: Any = None
        self._resolved: _Resolved | None = None

    def __call__(self, *tensors: Any) -> None:
        if self._resolved is None:
            if self._compiled is None:
                self._compiled = _through_jit(self._kernel, self._grid, **self._typed(tensors), **self._named)
                return
            self._resolved = self._resolve(tensors)
        launcher, template, positions, stream = self._resolved
        arguments = template.copy()
        for index, position in positions:
            arguments[position] = tensors[index].data_ptr()
        if launcher is None or _has_launch_hooks():
            self._compiled[self._grid](*arguments[-len(self._kernel.arg_names) :], stream=stream())
        else:
            arguments[_STREAM_POSITION] = stream()
            launcher(*arguments)

    def _typed(self, tensors: tuple[torch.Tensor | None, ...]) -> dict[str, torch.Tensor | None]:
        return {
            name: tensor if tensor is None or dtype is None else tensor.view(dtype)
            for (name, dtype), tensor in zip(self._pointers.items(), tensors, strict=True)
        }

    def _resolve(self, tensors: tuple[torch.Tensor | None, ...]) -> _Resolved:
        names = self._kernel.arg_names
        launcher, its_own = _private_launcher(self._compiled) or (None, ())
        kernels = [None if name in self._pointers else self._named[name] for name in names]
        return _Resolved(
            launcher,
            [*self._grid, None, *its_own, *kernels],
            [
                (index, names.index(name) - len(names))
                for index, name in enumerate(self._pointers)
                if tensors[index] is not None
            ],
            stream_getter(torch.cuda.current_device()),
        )


def tile_columns(k: int, widest: int) -> int:
    """The widest power of two up to `widest` whose tiles overhang a row of `k` by at most an eighth."""
    columns = min(widest, next_power_of_2(k))
    while columns > 64 and -k % columns > k // 8:
        columns //= 2
    return columns
