"""Loading a compiled kernel on a device, and launching it."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from lowprec.backends.nvidia.hopper.nvrtc import checked
from lowprec.torch_shims import stream_getter

_WORD_BYTES = 8
_MAP_BYTES = 128
_MAP_ALIGNMENT = 64


class Tensor(IntEnum):
    """A kernel's subclass numbers its tensors, in the order in which a launch takes them."""


Parameter = Tensor | int | float


def _word(value: Parameter) -> bytes:
    return struct.pack("<f4x" if isinstance(value, float) else "<q", value)


class Matrix(NamedTuple):
    """A matrix as TMA sees it, and the box that one copy takes. Its rows are 16-byte aligned."""

    element_bytes: int
    shape: tuple[int, int]
    row_bytes: int
    box: tuple[int, int]
    swizzled: bool  # as WGMMA reads it, in rows of 128 bytes


def _tensor_map(address: int, matrix: Matrix) -> bytes:
    swizzle = "128B" if matrix.swizzled else "NONE"
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * matrix.element_bytes}"),
            len(matrix.shape),
            address,
            [driver.cuuint64_t(size) for size in reversed(matrix.shape)],
            [driver.cuuint64_t(matrix.row_bytes)],
            [driver.cuuint32_t(size) for size in reversed(matrix.box)],
            [driver.cuuint32_t(1)] * len(matrix.shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), _MAP_BYTES)


class Kernel:
    """A function of some machine code, loaded on one GPU."""

    def __init__(self, code: bytes, name: str, gpu: int, threads: int, shared_bytes: int) -> None:
        self.gpu = gpu
        self._threads = threads
        self._shared_bytes = shared_bytes
        self.context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(gpu))))
        with self._in_context():
            self.function = checked(
                driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(code)), name.encode())
            )
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """The GPU's primary context. A thread may have another GPU's, or none yet."""
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def configuration(self, ctas: int) -> Any:
        """For the default stream, with programmatic dependent launch."""
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        launch = driver.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = ctas, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = self._threads, 1, 1
        launch.sharedMemBytes = self._shared_bytes
        launch.hStream = driver.CUstream(0)
        launch.attrs = [pdl]
        launch.numAttrs = 1
        return launch

    def clusters_at_once(self, size: int) -> int:
        """How many of its clusters, which are of `size` CTAs, the device can hold."""
        with self._in_context():
            return checked(driver.cuOccupancyMaxActiveClusters(self.function, self.configuration(size)))


class _Arguments:
    """A launch's arguments as the driver takes them: a list of pointers, each to one value.

        [tensor maps] [the tensors' addresses] [the numbers] [the list]

    Each number has a whole word. For a 32-bit parameter the driver reads its first half, the low one.
    """

    def __init__(
        self, maps: Mapping[Any, Matrix], parameters: Sequence[Parameter], addresses: Sequence[int]
    ) -> None:
        encoded = b"".join(_tensor_map(addresses[tensor], matrix) for tensor, matrix in maps.items())
        words = len(addresses) + 2 * len(parameters) + len(maps)
        self.buffer = ctypes.create_string_buffer(_MAP_ALIGNMENT + len(encoded) + words * _WORD_BYTES)
        skipped = -ctypes.addressof(self.buffer) % _MAP_ALIGNMENT
        start = ctypes.addressof(self.buffer) + skipped
        first_address = start + len(encoded)
        first_number = first_address + len(addresses) * _WORD_BYTES
        pointers = [start + index * _MAP_BYTES for index in range(len(maps))]
        self.maps = [
            (int(tensor), driver.CUtensorMap(_ptr=at)) for tensor, at in zip(maps, pointers, strict=True)
        ]
        for index, value in enumerate(parameters):
            if isinstance(value, Tensor):
                pointers.append(first_address + value * _WORD_BYTES)
            else:
                pointers.append(first_number + index * _WORD_BYTES)
        content = encoded + b"".join(map(_word, (*addresses, *parameters, *pointers)))
        ctypes.memmove(start, content, len(content))
        pack = struct.Struct(f"<{len(addresses)}Q").pack_into
        self.set_addresses = functools.partial(pack, self.buffer, skipped + len(encoded))
        self.list = first_number + len(parameters) * _WORD_BYTES


class Launch:
    """A kernel with all but its tensors. It takes a tensor map for each of `maps`, then `parameters`."""

    def __init__(
        self, kernel: Kernel, ctas: int, maps: Mapping[Any, Matrix], parameters: Sequence[Parameter]
    ) -> None:
        self._kernel = kernel
        self._ctas = ctas
        self._maps = maps
        self._parameters = parameters
        self._stream = stream_getter(kernel.gpu)
        # The driver reads the arguments with the interpreter's lock released, so each thread has its own.
        self._own = threading.local()

    def _prepared(self, addresses: Sequence[int]) -> tuple[_Arguments, Any]:
        self._own.state = (
            _Arguments(self._maps, self._parameters, addresses),
            self._kernel.configuration(self._ctas),
        )
        return self._own.state

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        self.start([0 if tensor is None else tensor.data_ptr() for tensor in tensors])

    def start(self, addresses: Sequence[int]) -> None:
        # A context of this GPU stays current. It may be a green one, with its own SMs and default stream.
        failed, gpu = driver.cuCtxGetDevice()
        if pushes := bool(failed) or int(gpu) != self._kernel.gpu:
            checked(driver.cuCtxPushCurrent(self._kernel.context))
        try:
            arguments, configuration = getattr(self._own, "state", None) or self._prepared(addresses)
            for tensor, tensor_map in arguments.maps:
                checked(driver.cuTensorMapReplaceAddress(tensor_map, addresses[tensor]))
            arguments.set_addresses(*addresses)
            configuration.hStream = self._stream()
            checked(driver.cuLaunchKernelEx(configuration, self._kernel.function, arguments.list, 0))
        finally:
            if pushes:
                driver.cuCtxPopCurrent()
