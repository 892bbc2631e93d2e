"""Starting a kernel."""

from typing import Any

import torch


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **options: Any) -> None:
    """Run on the device of `first`, in its current stream. Triton alone would use the current device."""
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[grid](first, *arguments, **options)
    else:
        kernel[grid](first, *arguments, **options)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def tile_columns(k: int, widest: int) -> int:
    """The widest power of two up to `widest` whose tiles overhang a row of `k` by at most an eighth."""
    columns = min(widest, next_power_of_2(k))
    while columns > 64 and -k % columns > k // 8:
        columns //= 2
    return columns
