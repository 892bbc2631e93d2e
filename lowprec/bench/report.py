"""The benchmark's results as tables and JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Table

from lowprec.bench.results import OURS, Comparison, GemmResult, QuantizeResult
from lowprec.bench.speedups import GEMM_PEERS, group_speedups, speedups


def as_json(
    machine: dict[str, Any],
    quantizers: Sequence[QuantizeResult],
    gemms: Sequence[GemmResult],
    comparisons: Sequence[Comparison],
) -> dict[str, Any]:
    sections: dict[str, Sequence[Any]] = {
        "quantize": quantizers,
        "products": gemms,
        "speedups": speedups(gemms),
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


def tables(quantizers: Sequence[QuantizeResult], gemms: Sequence[GemmResult]) -> Iterator[Table]:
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

    peers = [peer for peer in GEMM_PEERS if any(peer in p.microseconds for p in gemms)]
    columns = ("recipe", "N x K", "bits a weight", "M", "backend", OURS, *peers)
    table = Table(*columns, title="GEMMs, us", box=box.SIMPLE_HEAD)
    for p in gemms:
        times = (f"{p.microseconds[name]:.1f}" if name in p.microseconds else "" for name in (OURS, *peers))
        table.add_row(p.recipe, f"{p.n}x{p.k}", f"{p.bits_per_weight:.2f}", str(p.m), p.backend, *times)
    yield table

    cells: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for s in speedups(gemms):
        cells[s.recipe, s.m][s.peer] = f"{s.geometric_mean:.2f} ({s.worst:.2f})"
    title = "Our speed over each peer's: geometric mean (worst shape)"
    table = Table("recipe", "M", *peers, title=title, box=box.SIMPLE_HEAD)
    for (recipe, m), row in cells.items():
        table.add_row(recipe, str(m), *(row.get(peer, "") for peer in peers))
    yield table
