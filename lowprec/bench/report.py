"""The benchmark's results as tables, JSON and a plot."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from lowprec.bench.results import BF16, HUMMING, OURS, TORCH, W4A16, Comparison, ProductResult, QuantizeResult

_PEERS = (BF16, TORCH, HUMMING, W4A16)
_COLOURS = {BF16: "tab:blue", TORCH: "tab:orange", HUMMING: "tab:green", W4A16: "tab:red"}


@dataclass(frozen=True)
class Speedup:
    """A peer's time over ours, across the shapes."""

    recipe: str
    m: int
    peer: str
    geometric_mean: float
    worst: float


def speedups(products: Sequence[ProductResult]) -> list[Speedup]:
    ratios = defaultdict(list)
    for result in products:
        for peer in _PEERS:
            if peer in result.microseconds:
                ratios[result.recipe, result.m, peer].append(
                    result.microseconds[peer] / result.microseconds[OURS]
                )
    return [Speedup(*key, statistics.geometric_mean(values), min(values)) for key, values in ratios.items()]


@dataclass(frozen=True)
class GroupSpeedup:
    group: str
    peer: str
    geometric_mean: float
    worst: float


def group_speedups(comparisons: Sequence[Comparison]) -> list[GroupSpeedup]:
    ratios = defaultdict(list)
    for result in comparisons:
        for group, peer in itertools.product(result.groups, sorted(result.microseconds.keys() - {OURS})):
            ratios[group, peer].append(result.microseconds[peer] / result.microseconds[OURS])
    return [GroupSpeedup(*key, statistics.geometric_mean(each), min(each)) for key, each in ratios.items()]


def as_json(
    machine: dict[str, Any],
    quantizers: Sequence[QuantizeResult],
    products: Sequence[ProductResult],
    comparisons: Sequence[Comparison],
) -> dict[str, Any]:
    sections: dict[str, Sequence[Any]] = {
        "quantize": quantizers,
        "products": products,
        "speedups": speedups(products),
        "comparisons": comparisons,
        "group_speedups": group_speedups(comparisons),
    }
    return {"machine": machine} | {name: [asdict(row) for row in rows] for name, rows in sections.items()}


def comparison_tables(comparisons: Sequence[Comparison]) -> Iterator[Table]:
    table = Table("case", "backend", "us", "peers, us", "row error", "of a copy", box=box.SIMPLE_HEAD)
    for c in comparisons:
        others = ", ".join(f"{name} {time:.1f}" for name, time in c.microseconds.items() if name != OURS)
        share = "" if c.share_of_copy is None else f"{c.share_of_copy:.0%}"
        table.add_row(c.case, c.backend, f"{c.microseconds[OURS]:.1f}", others, f"{c.row_error:.1e}", share)
    yield table

    table = Table("cases", "peer", "our speed: geometric mean (worst)", box=box.SIMPLE_HEAD)
    for s in group_speedups(comparisons):
        table.add_row(s.group, s.peer, f"{s.geometric_mean:.2f} ({s.worst:.2f})")
    yield table


def tables(quantizers: Sequence[QuantizeResult], products: Sequence[ProductResult]) -> Iterator[Table]:
    table = Table("case", "backend", "us", "TB/s", "of a copy", title="Quantize", box=box.SIMPLE_HEAD)
    for q in quantizers:
        table.add_row(
            q.case,
            q.backend,
            f"{q.microseconds:.1f}",
            f"{q.terabytes_per_second:.2f}",
            f"{q.share_of_copy:.0%}",
        )
    yield table

    table = Table("recipe", "N x K", "M", "backend", OURS, *_PEERS, title="Products, us", box=box.SIMPLE_HEAD)
    for p in products:
        times = (f"{p.microseconds[name]:.1f}" if name in p.microseconds else "" for name in (OURS, *_PEERS))
        table.add_row(p.recipe, f"{p.n}x{p.k}", str(p.m), p.backend, *times)
    yield table

    cells: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for s in speedups(products):
        cells[s.recipe, s.m][s.peer] = f"{s.geometric_mean:.2f} ({s.worst:.2f})"
    title = "Our speed over each peer's: geometric mean (worst shape)"
    table = Table("recipe", "M", *_PEERS, title=title, box=box.SIMPLE_HEAD)
    for (recipe, m), row in cells.items():
        table.add_row(recipe, str(m), *(row.get(peer, "") for peer in _PEERS))
    yield table


def _memory_limits(products: Sequence[ProductResult]) -> list[tuple[int, float]]:
    ratios = defaultdict(list)
    for result in products:
        ratios[result.m].append(result.microseconds[BF16] / result.memory_microseconds)
    return sorted((m, statistics.geometric_mean(each)) for m, each in ratios.items())


def plot(products: Sequence[ProductResult], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    results = speedups(products)
    recipes = list(dict.fromkeys(s.recipe for s in results))
    columns = min(len(recipes), 3)
    rows = -(-len(recipes) // columns)
    figure = Figure(figsize=(3.6 * columns, 2.8 * rows + 0.8), layout="constrained")
    figure.suptitle(title)
    for index, recipe in enumerate(recipes, start=1):
        axes = figure.add_subplot(rows, columns, index, title=recipe, xscale="log", xlabel="rows (M)")
        for peer in _PEERS:
            if points := sorted(
                (s.m, s.geometric_mean) for s in results if (s.recipe, s.peer) == (recipe, peer)
            ):
                axes.plot(*zip(*points, strict=True), marker="o", color=_COLOURS[peer], label=f"over {peer}")
        ticks = sorted({s.m for s in results})
        axes.set_xticks(ticks, [str(m) for m in ticks])
        axes.minorticks_off()
        axes.axhline(1, color="grey", linewidth=0.8)
        limits = _memory_limits([result for result in products if result.recipe == recipe])
        axes.plot(*zip(*limits, strict=True), "--", color=_COLOURS[BF16], label="memory limit, over bf16")
        highest = max(limits[0][1], *(s.geometric_mean for s in results if s.recipe == recipe))
        axes.set(ylabel="speed of lowprec", ylim=(0, 1.3 * highest))
    lines = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(
        handles=list(lines.values()), loc="outside lower center", ncols=min(len(lines), 2 * columns - 1)
    )
    figure.savefig(path, dpi=100)
