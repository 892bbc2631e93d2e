"""The GEMMs' speed against the row count, as a picture."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lowprec.bench.results import BF16, GemmResult
from lowprec.bench.speedups import GEMM_PEERS, speedups
from lowprec.formats import ceil_div

_COLOURS = {peer: f"C{index}" for index, peer in enumerate(GEMM_PEERS)}


def _memory_limits(gemms: Sequence[GemmResult]) -> list[tuple[int, float]]:
    ratios = defaultdict(list)
    for result in gemms:
        ratios[result.m].append(result.microseconds[BF16] / result.memory_microseconds)
    return sorted((m, statistics.geometric_mean(each)) for m, each in ratios.items())


def draw(gemms: Sequence[GemmResult], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    results = speedups(gemms)
    recipes = list(dict.fromkeys(s.recipe for s in results))
    columns = min(len(recipes), 3)
    rows = ceil_div(len(recipes), columns)
    figure = Figure(figsize=(3.6 * columns, 2.8 * rows + 0.8), layout="constrained")
    figure.suptitle(title)
    for index, recipe in enumerate(recipes, start=1):
        axes = figure.add_subplot(rows, columns, index, title=recipe, xscale="log", xlabel="rows (M)")
        for peer in GEMM_PEERS:
            if points := sorted(
                (s.m, s.geometric_mean) for s in results if (s.recipe, s.peer) == (recipe, peer)
            ):
                axes.plot(*zip(*points, strict=True), marker="o", color=_COLOURS[peer], label=f"over {peer}")
        ticks = sorted({s.m for s in results})
        axes.set_xticks(ticks, [str(m) for m in ticks])
        axes.minorticks_off()
        axes.axhline(1, color="grey", linewidth=0.8)
        limits = _memory_limits([result for result in gemms if result.recipe == recipe])
        axes.plot(*zip(*limits, strict=True), "--", color=_COLOURS[BF16], label="memory limit, over bf16")
        highest = max(limits[0][1], *(s.geometric_mean for s in results if s.recipe == recipe))
        axes.set(ylabel="speed of lowprec", ylim=(0, 1.3 * highest))
    lines = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(
        handles=list(lines.values()), loc="outside lower center", ncols=min(len(lines), 2 * columns - 1)
    )
    figure.savefig(path, dpi=100)
