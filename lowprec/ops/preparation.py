"""prepare."""

from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.layouts import FRAGMENT_COLUMNS, FRAGMENT_ROWS, PREPARED
from lowprec.platform import target_of
from lowprec.tensor import QuantizedTensor, rearranged


def prepare(w: QuantizedTensor) -> QuantizedTensor:
    """`w` with its bytes in the order that its device multiplies fastest. Lossless, and no larger."""
    if not isinstance(w, QuantizedTensor):
        raise ArgumentError(
            f"w must be a QuantizedTensor, not {type(w).__name__}; call lowprec.quantize first."
        )
    shape = w.shape
    in_whole_tiles = len(shape) == 2 and shape[0] % FRAGMENT_ROWS == 0 and shape[1] % FRAGMENT_COLUMNS == 0
    if w.format is Format.NVFP4 and in_whole_tiles and target_of(w.device).vendor == "nvidia":
        return rearranged(w, PREPARED)
    return w
