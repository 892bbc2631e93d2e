"""The row-scaled FP8 GEMM of the cuBLASLt that torch has loaded, with its descriptors kept.

torch builds them, asks the heuristic and clears a workspace at every call, which doubles its host time.
The numbers are the enums of cublasLt.h. Its matrices are column-major, so this computes out.T = w @ a.T.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import torch

from lowprec.binding import BoundGemm, meta
from lowprec.formats import FN
from lowprec.torch_shims import allocator, stream_getter

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, FN: 28}
_COMPUTE_32F = 68
_TRANSPOSE_A = 3
_EPILOGUE = 7
_BIAS_TYPE = 26
_A_SCALE_MODE = 31
_B_SCALE_MODE = 32
_BIAS_POINTER = 8
_A_SCALE_POINTER = 17
_B_SCALE_POINTER = 18
_ADD_BIAS = 4
_SCALE_BY_ROW = 3
_MOST_WORKSPACE = 1
_A_ALIGNMENT = 5
_B_ALIGNMENT = 6
_ALIGNMENT_BYTES = 16
# With this much workspace the heuristic may split K. A kernel that does not asks for a counter at most.
_AMPLE_WORKSPACE_BYTES = 2**25
_COUNTER_BYTES = 64

_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)


class _Choice(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


@functools.cache
def _library() -> Any:
    """None where torch was built with no shared cuBLASLt."""
    try:
        library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError:
        return None
    library.cublasLtMatmulDescSetAttribute.argtypes = (c_void_p, c_int, c_void_p, c_size_t)
    library.cublasLtMatmul.argtypes = (*[c_void_p] * 14, c_size_t, c_void_p)
    return library


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLASLt failed with status {status} in an FP8 GEMM of the torch backend.")


@functools.cache
def _handle(gpu: int) -> c_void_p:
    """It belongs to the current GPU."""
    handle = c_void_p()
    _check(_library().cublasLtCreate(byref(handle)))
    return handle


class _Descriptors:
    """One thread's, since each call writes its pointers into them."""

    def __init__(self, m: int, n: int, k: int, dtype: torch.dtype, has_bias: bool) -> None:
        self._slot = c_uint64()
        self._slot_address = ctypes.addressof(self._slot)
        self._set = _library().cublasLtMatmulDescSetAttribute
        self.gemm = self._created("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        self.w = self._matrix(FN, k, n)
        self.a = self._matrix(FN, k, m)
        self.out = self._matrix(dtype, n, m)
        attributes = {_TRANSPOSE_A: 1, _A_SCALE_MODE: _SCALE_BY_ROW, _B_SCALE_MODE: _SCALE_BY_ROW}
        if has_bias:
            attributes |= {_EPILOGUE: _ADD_BIAS, _BIAS_TYPE: _TYPES[dtype]}
        for attribute, value in attributes.items():
            _check(self._set(self.gemm, attribute, byref(c_int32(value)), ctypes.sizeof(c_int32)))

    def _created(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        _check(getattr(_library(), f"cublasLt{kind}Create")(byref(made), *arguments))
        weakref.finalize(self, getattr(_library(), f"cublasLt{kind}Destroy"), made)
        return made

    def _matrix(self, dtype: torch.dtype, rows: int, columns: int) -> c_void_p:
        return self._created("MatrixLayout", _TYPES[dtype], c_uint64(rows), c_uint64(columns), c_int64(rows))

    def point_at(self, a_scale: int, w_scale: int, bias: int) -> None:
        for attribute, address in (
            (_A_SCALE_POINTER, w_scale),
            (_B_SCALE_POINTER, a_scale),
            (_BIAS_POINTER, bias),
        ):
            self._slot.value = address
            _check(self._set(self.gemm, attribute, self._slot_address, 8))

    def best(self, gpu: int, workspace_bytes: int) -> _Choice | None:
        wishes = self._created("MatmulPreference")
        for attribute, value in (
            (_MOST_WORKSPACE, c_uint64(workspace_bytes)),
            (_A_ALIGNMENT, c_int32(_ALIGNMENT_BYTES)),
            (_B_ALIGNMENT, c_int32(_ALIGNMENT_BYTES)),
        ):
            size = c_size_t(ctypes.sizeof(value))
            _check(_library().cublasLtMatmulPreferenceSetAttribute(wishes, attribute, byref(value), size))
        choice = _Choice()
        found = c_int()
        status = _library().cublasLtMatmulAlgoGetHeuristic(
            _handle(gpu),
            self.gemm,
            self.w,
            self.a,
            self.out,
            self.out,
            wishes,
            1,
            byref(choice),
            byref(found),
        )
        return choice if status == 0 and found.value else None


def bind(
    m: int, w: torch.Tensor, has_bias: bool, shape: Sequence[int], dtype: torch.dtype
) -> BoundGemm | None:
    """For dense, aligned operands. None if torch's own kernel for them needs a workspace."""
    if _library() is None:
        return None
    gpu = w.device.index
    n, k = w.shape
    own = threading.local()

    def describe() -> _Descriptors:
        # A new thread has no CUDA context, and cuBLASLt would not make one. This GPU is the current one.
        torch.cuda.set_device(gpu)
        own.descriptors = _Descriptors(m, n, k, dtype, has_bias)
        return own.descriptors

    probe = describe()
    # The heuristic looks at these for their alignment alone.
    probe.point_at(w.data_ptr(), w.data_ptr(), w.data_ptr() if has_bias else 0)
    ample = probe.best(gpu, _AMPLE_WORKSPACE_BYTES)
    choice = probe.best(gpu, 0)
    if ample is None or choice is None or ample.workspace_bytes > _COUNTER_BYTES:
        return None
    matmul = functools.partial(_library().cublasLtMatmul, _handle(gpu))
    one = byref(_ONE)
    zero = byref(_ZERO)
    algorithm = byref(choice)
    allocate = allocator(meta(shape, dtype), w.device)
    stream = stream_getter(gpu)

    def run(a: Any, a_scale: Any, _: None, w: Any, w_scale: Any, __: None, bias: Any) -> torch.Tensor:
        kept = getattr(own, "descriptors", None) or describe()
        kept.point_at(a_scale.data_ptr(), w_scale.data_ptr(), bias.data_ptr() if has_bias else 0)
        out = allocate()
        inputs = (one, w.data_ptr(), kept.w, a.data_ptr(), kept.a)
        result = (out.data_ptr(), kept.out)
        # C and D are the same matrix, and C counts zero times.
        _check(matmul(kept.gemm, *inputs, zero, *result, *result, algorithm, None, 0, stream()))
        return out

    return run
