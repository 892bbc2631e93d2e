"""What the quantizers' plans share."""

import torch

from lowprec.backends.common.contiguity import as_rows
from lowprec.binding import BindableQuantizer, Part
from lowprec.interfaces import QuantizeProblem


class RowQuantizer(BindableQuantizer):
    """Its kernel reads x as rows of one stride with adjacent columns, and a contiguous static scale."""

    def __init__(self, problem: QuantizeProblem) -> None:
        self.problem = problem

    def register_options(self) -> dict[str, int]:
        """Left alone, ptxas saves registers by loading the runs of a gated block one after another."""
        problem = self.problem
        is_measured = problem.target.sm == 90 and problem.dtype.itemsize == 2 and not problem.searches
        return {"maxnreg": 64} if problem.gated and is_measured else {}

    def readable(self, x: torch.Tensor, static_scale: Part) -> tuple[torch.Tensor, Part]:
        return as_rows(x).view(x.shape), None if static_scale is None else static_scale.contiguous()
