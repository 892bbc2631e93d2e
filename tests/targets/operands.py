"""Operands with no memory, for the offline compiles."""

import torch

SIDE = 4096


def empty(rows, dtype=torch.bfloat16):
    return torch.empty(rows, SIDE, dtype=dtype, device="meta")
