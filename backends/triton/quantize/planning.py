"""The quantizer of each family of formats."""

from lowprec.backends.triton.quantize import fp8, mx, nvfp4
from lowprec.backends.triton.quantize.base import RowQuantizer
from lowprec.interfaces import QuantizeProblem

_QUANTIZERS = {"nvfp4": nvfp4.Nvfp4Quantizer, "fp8": fp8.Fp8Quantizer, "mx": mx.MxQuantizer}


def quantizer_for(problem: QuantizeProblem, pdl_trigger: bool = False) -> RowQuantizer:
    if pdl_trigger and problem.result.spec.family == "fp8":
        return fp8.Fp8Quantizer(problem, pdl_trigger=True)
    return _QUANTIZERS[problem.result.spec.family](problem)
