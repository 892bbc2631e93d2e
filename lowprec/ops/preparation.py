"""prepare."""

from lowprec.formats import Format
from lowprec.layouts import FRAGMENT_COLUMNS, FRAGMENT_ROWS, LINEAR, PREPARED, SWIZZLED
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor, check_weight, rearranged


def prepare(w: QuantizedTensor) -> QuantizedTensor:
    """`w` with its bytes in the order that its device multiplies fastest. Lossless."""
    check_weight(w)
    shape, target = w.shape, target_of(w.device)
    if w.format is not Format.NVFP4:
        return w
    if target.has_fp4_unit:
        return rearranged(w, SWIZZLED)
    in_whole_tiles = len(shape) == 2 and shape[0] % FRAGMENT_ROWS == 0 and shape[1] % FRAGMENT_COLUMNS == 0
    return rearranged(w, PREPARED if in_whole_tiles and target.vendor == "nvidia" else LINEAR)
