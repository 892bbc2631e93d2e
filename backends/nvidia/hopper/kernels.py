"""What the callers of the kernels share: macros, loading, and the tensor maps of weights."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from lowprec.backends.nvidia.hopper.launch import Kernel, Matrix
from lowprec.backends.nvidia.hopper.nvrtc import machine_code
from lowprec.backends.nvidia.hopper.tiles import BLOCK_K
from lowprec.formats.layouts import FRAGMENT_ROWS
from lowprec.tensor import QuantizedTensor

_ROW_BYTES = 128
WARPGROUP = 128
_INPUTS = 6


class Variant(NamedTuple):
    """A file of csrc/ and its macros. The first word of its name is that of its function.

    It is launched with SHARED_BYTES of dynamic shared memory, if it has that macro.
    """

    file: str
    macros: Mapping[str, object]
    warpgroups: int


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _wgmma_operands(width: int) -> str:
    count = width // 2
    sums = ", ".join(f"%{at}" for at in range(count))
    inputs = ", ".join(f'"%{count + at}"' for at in range(_INPUTS))
    constraints = ", ".join(f'"+f"(sums[{at}])' for at in range(count))
    return f'DO({width}, "{{{sums}}}", {inputs}, {constraints})'


def wgmma_macros(widths: Iterable[int]) -> dict[str, object]:
    """For csrc/wgmma.cuh."""
    return {"EACH_WIDTH(DO)": " ".join(map(_wgmma_operands, sorted(set(widths))))}


@functools.cache
def _loaded(file: str, macros: tuple[tuple[str, object], ...], gpu: int, threads: int, shared: int) -> Kernel:
    function = file.removesuffix(".cu").partition("_")[0]
    return Kernel(machine_code(file, dict(macros)), function, gpu, threads, shared)


def loaded(variant: Variant, device: torch.device) -> Kernel:
    macros = tuple(variant.macros.items())
    shared = variant.macros.get("SHARED_BYTES", 0)
    return _loaded(variant.file, macros, device.index, WARPGROUP * variant.warpgroups, shared)


def swizzled_rows(values: torch.Tensor, box_rows: int) -> Matrix:
    """A box is as wide as WGMMA's rows."""
    rows, columns = values.shape
    size = values.element_size()
    # torch gives a single row any stride.
    stride = values.stride(0) if rows > 1 else columns
    return Matrix(size, (rows, columns), stride * size, (box_rows, _ROW_BYTES // size), swizzled=True)


def prepared_maps(w: QuantizedTensor, box_rows: int) -> tuple[Matrix, Matrix]:
    """Of the codes and the scales of a dense 4-bit matrix or stack. A row of theirs is a band of w's rows."""
    k = w.shape[-1]
    bands = w.shape[:-1].numel() // FRAGMENT_ROWS
    box_bands = box_rows // FRAGMENT_ROWS
    scales = w.scale.numel() // bands
    return (
        # A band has 8 bytes of codes for each column.
        Matrix(8, (bands, k), 8 * k, (box_bands, BLOCK_K), swizzled=False),
        Matrix(1, (bands, scales), scales, (box_bands, scales * BLOCK_K // k), swizzled=False),
    )
