"""FP8 activations by prepared MXFP4 weights, on the FP8 tensor cores.

Each call recodes the weight as E4M3 with a scale for each row. That is exact while a row's scales span at
most 2^14. The channels of any other row are then computed again, from the MXFP4.
"""

import torch

from lowprec.backends.common.operands import Activations, GemmKernel, Multiply, dense_parts
from lowprec.backends.nvidia.hopper.kernels import WARPGROUP, Variant, loaded
from lowprec.backends.nvidia.hopper.launch import Launch, Tensor
from lowprec.backends.triton.gemm.redo import bind_redo
from lowprec.binding import Part, meta
from lowprec.formats import FN, Format
from lowprec.formats.layouts import FRAGMENT_ROWS, LINEAR
from lowprec.interfaces import MMProblem
from lowprec.tensor import QuantizedTensor
from lowprec.torch_shims import allocator

_WARPGROUPS = 4
RECODE = Variant("recode_mxfp4.cu", {"THREADS": _WARPGROUPS * WARPGROUP}, _WARPGROUPS)


class Given(Tensor):
    CODES = 0
    SCALES = 1
    RECODED = 2
    ROW_SCALES = 3
    INEXACT = 4


class RecodingKernel(GemmKernel):
    starts_early = True

    def __init__(self, problem: MMProblem, fp8: GemmKernel) -> None:
        self._problem = problem
        self._fp8 = fp8

    def readable_values(self, values: torch.Tensor) -> torch.Tensor:
        return self._fp8.readable_values(values)

    def readable_weight(self, w: QuantizedTensor) -> QuantizedTensor:
        return dense_parts(w)

    def bind(self, a: Activations, w: QuantizedTensor, bias: Part, out: torch.Tensor) -> Multiply:
        problem = self._problem
        n, k = w.shape
        bands = n // FRAGMENT_ROWS
        scratch = (meta((n, k), FN), meta((n, 1), torch.float32), meta((bands,), torch.int32))
        allocators = [allocator(each, problem.device) for each in scratch]
        recode = Launch(loaded(RECODE, problem.device), bands, {}, [*Given, k])
        as_fp8 = QuantizedTensor(*scratch[:2], None, Format.FP8_TOKEN, LINEAR, None, w.dtype)
        multiply = self._fp8.bind(a, as_fp8, bias, out)
        redo = bind_redo(problem, a)

        def run(values: Part, scale: Part, codes: Part, scales: Part, _: None, bias: Part, out: Part) -> None:
            recoded, row_scales, inexact = (allocate() for allocate in allocators)
            recode(codes, scales, recoded, row_scales, inexact)
            multiply(values, scale, recoded, row_scales, None, bias, out)
            redo(values, scale, codes, scales, inexact, bias, out)

        return run
