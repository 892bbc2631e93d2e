"""The result of `compare`, as a table and as a plot."""

import importlib.util
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.printing import TextConsole, printable

_SHOWN_LAYERS = 5
_WIDTH = 110
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


@dataclass(frozen=True, repr=False)
class Report:
    """`error` is the outputs' relative error, and `layers` each quantized layer's own, the largest first.

    For logits, `kl` is in nats a prediction, and `agreement` is the share with the same top class. For
    embeddings it is the share with the same nearest neighbour. Each is None where it does not apply.
    """

    error: float
    kl: float | None
    agreement: float | None
    layers: dict[str, float]

    def measures(self) -> dict[str, str]:
        """Those that apply, by their titles."""
        found = {"relative error": f"{self.error:.4f}"}
        if self.kl is not None:
            found["KL"] = f"{self.kl:.4f}"
        if self.agreement is not None:
            found["same nearest neighbour" if self.kl is None else "same top class"] = f"{self.agreement:.1%}"
        return found

    def __repr__(self) -> str:
        measures = self.measures()
        outputs = Table(*measures, box=box.SIMPLE_HEAD)
        outputs.add_row(*measures.values())
        text = StringIO()
        console = TextConsole(file=text, width=_WIDTH, color_system=None, force_jupyter=False)
        console.print(outputs, *([layer_table(self.layers)] if self.layers else []))
        return text.getvalue()

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each layer's error by its block, in a .png, .svg or .pdf file."""
        check_plot(Path(path), "plot")
        plot({"": self.layers}, "", Path(path))


def layer_table(layers: dict[str, float], title: str | None = None) -> Table:
    shown = list(layers.items())[:_SHOWN_LAYERS]
    table = Table(
        f"worst {len(shown)} of {len(layers)} layers", "own error", title=title, box=box.SIMPLE_HEAD
    )
    table.columns[0].overflow = "fold"
    for name, error in shown:
        table.add_row(name, f"{error:.4f}")
    return table


def check_plot(path: Path, option: str) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise UnsupportedError(f"{option} needs matplotlib; install lowprec's plot extra.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ArgumentError(f"{option} {path} must be a .png, .svg or .pdf file in a folder that exists.")


def plot(by_recipe: dict[str, dict[str, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.8 * len(by_recipe) + 0.4), layout="constrained")
    figure.suptitle(printable(title), **_LITERAL)
    for axes, (recipe, layers) in zip(
        figure.subplots(len(by_recipe), squeeze=False)[:, 0], by_recipe.items(), strict=True
    ):
        kinds = defaultdict(list)
        for name, error in sorted(layers.items()):
            block = re.search(r"(?<![^.])\d+(?![^.])", name)
            kind = f"{name[: block.start()]}*{name[block.end() :]}" if block else name
            kinds[kind].append((int(block[0]) if block else 0, error))
        for points in kinds.values():
            axes.plot(*zip(*sorted(points), strict=True), marker=".")
        axes.set_title(printable(recipe), **_LITERAL)
        axes.set(xlabel="block", ylabel="relative error of the output", ylim=(0, None))
        legend = axes.legend(
            list(map(printable, kinds)), fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5)
        )
        for label in legend.get_texts():
            label.set(**_LITERAL)
    figure.savefig(path, dpi=100)
