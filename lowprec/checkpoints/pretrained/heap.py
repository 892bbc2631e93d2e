"""Handing the memory of a CPU quantizer's temporaries back to the system."""

import ctypes
import sys

# glibc keeps freed blocks that lie between live ones, as temporaries do between the weights made from them.
# Other C libraries lack this function.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
# A trim visits every free block, which is not worth it after less than this.
_FEWEST_BYTES = 2**18


def trim_after(quantized_bytes: int) -> None:
    if _malloc_trim is not None and quantized_bytes >= _FEWEST_BYTES:
        _malloc_trim(ctypes.c_size_t(0))
