"""Steps of arithmetic that give the same bits on every device."""

import torch


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot index or fill every FP8 type on every device."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def divide(top: torch.Tensor | float, bottom: torch.Tensor | float) -> torch.Tensor:
    """IEEE division. With a number on either side, torch may multiply by a reciprocal instead."""
    like = top if isinstance(top, torch.Tensor) else bottom
    assert isinstance(like, torch.Tensor)
    top, bottom = (
        side if isinstance(side, torch.Tensor) else like.new_full((), side) for side in (top, bottom)
    )
    return top / bottom


def finite_magnitudes(x: torch.Tensor) -> torch.Tensor:
    return x.abs().nan_to_num_(nan=0.0, posinf=0.0)


def largest(magnitudes: torch.Tensor) -> torch.Tensor:
    return magnitudes.amax() if magnitudes.numel() else magnitudes.new_zeros(())
