"""Loading a compiled kernel on a device, and starting it."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from lowprec.backends.nvidia.hopper.nvrtc import checked
from lowprec.backends.triton.replay import recording

_WORD_BYTES, _MAP_BYTES = 8, 128
_KEPT = 4096


class Matrix(NamedTuple):
    """A matrix as TMA sees it, and the box that one copy takes. Its rows are 16-byte aligned."""

    element_bytes: int
    shape: tuple[int, int]
    row_bytes: int
    box: tuple[int, int]
    swizzled: bool  # as WGMMA reads it, in rows of 128 bytes


def _tensor_map(address: int, matrix: Matrix) -> bytes:
    """It holds these numbers and nothing else, so it stays right when the memory changes hands."""
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * matrix.element_bytes}"),
            *(2, address, [driver.cuuint64_t(size) for size in reversed(matrix.shape)]),
            [driver.cuuint64_t(matrix.row_bytes)],
            [driver.cuuint32_t(size) for size in reversed(matrix.box)],
            [driver.cuuint32_t(1)] * 2,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(
                driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{'128B' if matrix.swizzled else 'NONE'}"
            ),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)


_weight_map = functools.lru_cache(_KEPT)(_tensor_map)


@functools.lru_cache(_KEPT)
def _configuration(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    overlaps = driver.CUlaunchAttribute()
    overlaps.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlaps.value.programmaticStreamSerializationAllowed = 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = blocks, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = threads, 1, 1
    launch.sharedMemBytes, launch.hStream = shared_bytes, driver.CUstream(stream)
    launch.attrs, launch.numAttrs = [overlaps], 1
    return launch


def _arguments(matrices: tuple[Matrix, ...], values: tuple[int, ...]) -> ctypes.Array[ctypes.c_char]:
    """A list of their addresses, as the driver takes it, and then the arguments themselves.

    Each number has a whole word. For a 32-bit parameter the driver reads its first half, the low one.
    """
    parts = [_tensor_map(values[0], matrices[0]), *map(_weight_map, values[1:], matrices[1:])]
    parts += (struct.pack("<q", value) for value in values[len(matrices) :])
    *starts, size = itertools.accumulate(map(len, parts), initial=len(parts) * _WORD_BYTES)
    buffer = ctypes.create_string_buffer(size)
    addresses = (struct.pack("<Q", ctypes.addressof(buffer) + start) for start in starts)
    buffer.raw = b"".join((*addresses, *parts))
    return buffer


# torch's allocator gives a layer the same addresses again and again, and packing takes longer than a launch.
_replayed_arguments = functools.lru_cache(_KEPT)(_arguments)
_Packer = Callable[[tuple[Matrix, ...], tuple[int, ...]], Any]


class Kernel:
    """The function `gemm` of some machine code. It takes tensor maps, and then pointers and integers."""

    def __init__(self, code: bytes, device: int, threads: int, shared_bytes: int) -> None:
        self._device, self._block = device, (threads, shared_bytes)
        self._context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device))))
        self._function = self._in_context(self._load, code)

    def _in_context(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """A thread may have another device's context, or none yet."""
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            return call(*arguments)
        finally:
            driver.cuCtxPopCurrent()

    def _load(self, code: bytes) -> Any:
        function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(code)), b"gemm"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, self._block[1]))
        return function

    def clusters_at_once(self, size: int) -> int:
        """How many of its clusters, which are of `size` CTAs, the device can hold."""
        launch = _configuration(size, *self._block, 0)
        return checked(self._in_context(driver.cuOccupancyMaxActiveClusters, self._function, launch))

    def _launch(
        self, launch: Any, pack: _Packer, matrices: tuple[Matrix, ...], values: tuple[int, ...]
    ) -> None:
        arguments = pack(matrices, values)
        checked(driver.cuLaunchKernelEx(launch, self._function, ctypes.addressof(arguments), 0))

    def _start(
        self, blocks: int, pack: _Packer, matrices: tuple[Matrix, ...], *values: int, stream: int
    ) -> None:
        self._in_context(self._launch, _configuration(blocks, *self._block, stream), pack, matrices, values)

    def __call__(self, blocks: int, matrices: tuple[Matrix, ...], *values: torch.Tensor | int | None) -> None:
        """Run in the device's current stream.

        The first values are the tensors that `matrices` describe: the input, and then the weight's.
        """
        given = [0 if each is None else each for each in values]
        numbers = (each.data_ptr() if isinstance(each, torch.Tensor) else each for each in given)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        self._start(blocks, _arguments, matrices, *numbers, stream=stream)
        if (record := recording.get()) is not None:
            record.note(functools.partial(self._start, blocks, _replayed_arguments, matrices), given)
