"""The tiles of the experts' kernels that `lowprec tune` may try. A layer's two GEMMs get the same one."""

from abc import abstractmethod
from typing import Any

from lowprec.backends.triton.experts.tiles import Tiling, as_batched
from lowprec.backends.triton.gemm.tiles import Tile
from lowprec.backends.triton.gemm.tuning import as_fed, sensible_tiles
from lowprec.formats.layouts import FRAGMENT_ROWS
from lowprec.interfaces import GroupedProblem
from lowprec.interfaces.tuning import Tunable

_WIDTHS = (64, 128)


def _tiles_like(problem: GroupedProblem, usual: Tiling) -> list[Tile]:
    """Those of a dense GEMM of one group that keep the kernel's kind, and have room for gate and up."""
    dense = as_batched(problem)._replace(batched=False)
    return [
        tile
        for tile in sensible_tiles(dense if usual.is_block_scaled else as_fed(dense), usual.is_block_scaled)
        if tile.split_k == 1
        and tile.block_n >= 2 * FRAGMENT_ROWS
        and (tile.slices > 1) == (usual.tile.slices > 1)
        and (tile.block_m == usual.tile.block_m or not usual.by_slots)
    ]


class TunableExperts(Tunable):
    @abstractmethod
    def tilings(self, problem: Any) -> list[tuple[GroupedProblem, Tiling]]:
        """Each GEMM of the problem, with its tiling by the rules."""

    def tiles(self, problem: Any) -> list[Tile]:
        if getattr(problem, "transposed", False):
            return []
        first, *others = (_tiles_like(*each) for each in self.tilings(problem))
        allowed = set(first).intersection(*others)
        return [tile for tile in first if tile in allowed]

    def likely_tiles(self, problem: Any) -> list[Tile]:
        usual = [tiling.tile for _, tiling in self.tilings(problem)]
        likely = [*usual, *(usual[0]._replace(block_n=width) for width in _WIDTHS)]
        allowed = set(self.tiles(problem))
        return [tile for tile in dict.fromkeys(likely) if tile in allowed]

    def tiled(self, problem: Any, tile: Tile) -> list[GroupedProblem]:
        return [gemm._replace(tiling=usual._replace(tile=tile)) for gemm, usual in self.tilings(problem)]
