"""MXFP4 and MXFP8: E2M1 or E4M3 codes, and a power of two (E8M0) as the scale of each 32."""

import math

import torch

from lowprec.formats.fp8 import E4M3, E4M3_MAX, FN
from lowprec.formats.layouts import LINEAR, SWIZZLED
from lowprec.formats.nvfp4 import E2M1, E2M1_MAX
from lowprec.formats.spec import Element, FormatSpec

MX_BLOCK = 32
E8M0 = torch.float8_e8m0fnu
E8M0_NAN = 0xFF
SCALE_RULES = ("floor", "even", "rceil")
# The scale bytes that a search tries, from the rule's own. The first wins a tie.
MX_SEARCH_STEPS = (0, -1, 1)
_LARGEST = {E2M1.name: E2M1_MAX, E4M3.name: E4M3_MAX}
_MANTISSA_BITS = {E2M1.name: 1, E4M3.name: 3}
_EXPONENT_STEP = 1 << 23  # in the bits of a float32


def _spec(element: Element, scale_rule: str) -> FormatSpec:
    return FormatSpec(
        "mx",
        element,
        block_rows=1,
        block_columns=MX_BLOCK,
        scale_dtype=E8M0,
        layouts=(LINEAR, SWIZZLED),
        needs_whole_blocks=True,
        can_search=True,
        scale_rule=scale_rule,
    )


MXFP4 = _spec(E2M1, "even")
# The specification has no fnuz, so the codes are fn on every chip.
MXFP8 = _spec(E4M3._replace(dtypes=(FN,)), "rceil")


def rule_offset(spec: FormatSpec, scale_rule: str | None = None) -> int:
    """Added to the float32 bits of a block's amax, it leaves the scale byte in the exponent field.

    It takes away the exponent of the largest code, and carries 1 from the mantissas that the rule rounds up.
    """
    fraction, exponent = math.frexp(_LARGEST[spec.element.name])
    carries = {
        "floor": 0,
        "even": _EXPONENT_STEP >> (_MANTISSA_BITS[spec.element.name] + 1),
        "rceil": int((2 - 2 * fraction) * _EXPONENT_STEP) - 1,
    }
    return carries[scale_rule or str(spec.scale_rule)] - (exponent - 1) * _EXPONENT_STEP
