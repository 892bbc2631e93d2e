"""The DGX Spark fence.

On GB10, a FlashInfer quantize that is queued together with the GEMM after it can give different
results from run to run. Its users found that waiting for the quantize on the host cures that.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lowprec.envconfig.settings import Settings
from lowprec.errors import UnsupportedError
from lowprec.platform import Target, is_capturing

_SPARK = 121


class _Fences(threading.local):
    completed = 0


_fences = _Fences()


def is_fenced(target: Target, settings: Settings) -> bool:
    flag = settings.lowprec_spark_fence
    return flag == "on" or (flag == "auto" and target.sm == _SPARK)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def fence(device: torch.device) -> Iterator[None]:
    """Wait for the block's work on the device's current stream, unless a fence inside it has."""
    if is_capturing(device):
        raise UnsupportedError(
            "This NVFP4 quantize needs the DGX Spark completion fence, which a CUDA graph cannot capture. "
            "Use lowprec.quantize with LOWPREC_BACKEND=quantize=triton, which needs no fence; or run "
            "outside the graph; or accept the risk with LOWPREC_SPARK_FENCE=off."
        )
    before = _fences.completed
    yield
    if _fences.completed == before:
        _synchronize(device)
        _fences.completed += 1
