"""What an implementation adds so that `lowprec tune` can time its tiles."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

# A NamedTuple of whole numbers and switches.
AnyTile = Any


class Tunable(ABC):
    """A mix-in. Tiles may differ in the order of a sum, and in nothing else that the result shows."""

    @abstractmethod
    def tiles(self, problem: Any) -> Iterable[AnyTile]:
        """Every tile that may run the problem. A tuning file cannot make it run another."""

    @abstractmethod
    def likely_tiles(self, problem: Any) -> Iterable[AnyTile]:
        """A few of those, for a search to start from."""

    @abstractmethod
    def plan_with(self, problem: Any, tile: AnyTile) -> Any:
        """As `plan`, with one of `tiles(problem)`."""
