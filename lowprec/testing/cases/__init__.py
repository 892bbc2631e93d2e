"""The cases that `lowprec check` and `lowprec.testing.suite` run."""

from lowprec.platform import Target
from lowprec.testing.cases import attention, dequantize, experts, gemm, quantize
from lowprec.testing.cases.base import Case


def cases_for(target: Target) -> list[Case]:
    """The same on every chip, but for the FP8 type that most of them use, and AMD's FP8 attention."""
    return [
        case for module in (quantize, dequantize, gemm, attention, experts) for case in module.cases(target)
    ]
