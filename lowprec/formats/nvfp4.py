"""NVFP4: E2M1 codes, an E4M3 scale for each 16, and a float32 scale for the tensor."""

import torch

from lowprec.formats.fp8 import E4M3_MAX, FN
from lowprec.formats.layouts import PUBLIC_LAYOUTS
from lowprec.formats.numerics import divide, largest
from lowprec.formats.spec import Element, FormatSpec

E2M1 = Element("e2m1", 4, (torch.uint8,))
E2M1_MAX = 6.0
NVFP4_MAX = E2M1_MAX * E4M3_MAX
NVFP4_AMAX_FLOOR = 1e-12
NVFP4_BLOCK = 16
# The scale bytes that a search tries, from the nearest one. The first wins a tie.
NVFP4_SEARCH_STEPS = (0, -2, -1, 1, 2, 3, 4, 5, 6)

SPEC = FormatSpec(
    "nvfp4",
    E2M1,
    block_rows=1,
    block_columns=NVFP4_BLOCK,
    scale_dtype=FN,
    layouts=PUBLIC_LAYOUTS,
    has_global_scale=True,
    needs_whole_blocks=True,
    can_search=True,
)


def global_scale_for(magnitudes: torch.Tensor) -> torch.Tensor:
    return divide(NVFP4_MAX, largest(magnitudes).float().clamp(min=NVFP4_AMAX_FLOOR))
