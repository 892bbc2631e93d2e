"""Steps whose work depends on the row count, as operators.

vLLM traces a graph once, with the rows left open, and then runs it with no guards. A branch on the row count,
in our code or in one of torch's decompositions, would keep the side that the first batch took.
"""

import torch
import torch.nn.functional as F

from lowprec.formats import as_bits, ceil_div
from lowprec.ops.library import define


def padded_rows(x: torch.Tensor, min_rows: int | None) -> torch.Tensor:
    """The matrix x, followed by rows of zeros if it has fewer than `min_rows`."""
    if not min_rows or (not torch.compiler.is_compiling() and len(x) >= min_rows):
        return x
    return torch.ops.lowprec.padded_rows(x.detach(), min_rows)


def _padded_rows_body(x: torch.Tensor, min_rows: int) -> torch.Tensor:
    return F.pad(as_bits(x), (0, 0, 0, max(min_rows - len(x), 0))).view(x.dtype).contiguous()


def _padded_rows_fake(x: torch.Tensor, min_rows: int) -> torch.Tensor:
    return x.new_empty(torch.sym_max(x.shape[0], min_rows), x.shape[1])


def column_major(scale: torch.Tensor, alignment: int) -> torch.Tensor:
    """A copy whose columns each start at a multiple of `alignment` elements. The gaps hold ones."""
    return torch.ops.lowprec.column_major(scale, alignment)


def _column_major_body(scale: torch.Tensor, alignment: int) -> torch.Tensor:
    return _column_major_like(scale, alignment).copy_(scale)


def _column_major_like(scale: torch.Tensor, alignment: int) -> torch.Tensor:
    *batch, rows, columns = scale.shape
    storage = scale.new_ones(*batch, columns, ceil_div(rows, alignment) * alignment).mT
    return storage.as_strided(scale.shape, storage.stride())


define("padded_rows", "(Tensor x, SymInt min_rows) -> Tensor", _padded_rows_body, _padded_rows_fake)
define("column_major", "(Tensor scale, int alignment) -> Tensor", _column_major_body, _column_major_like)
