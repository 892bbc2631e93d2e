"""`lowprec info`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

import lowprec
from lowprec.backends import tuned
from lowprec.backends.amd.aiter import package as aiter
from lowprec.cli import output
from lowprec.envconfig import state
from lowprec.ops import OPERATIONS
from lowprec.platform import Target, parse_target, real_target
from lowprec.testing import pretending

_USUAL_PACKAGES = {"nvidia": ("triton", "cuda-bindings", "flashinfer"), "amd": ("triton", "aiter"), None: ()}


def _choices() -> Iterator[dict[str, Any]]:
    """Meta tensors have the sizes of a real layer, and take no memory."""
    for operation in OPERATIONS:
        for label, args, kwargs in operation.examples("meta"):
            choice = lowprec.explain(operation.function, *args, **kwargs)
            yield {"operation": operation.interface.operation, "case": label} | {
                "backend": choice.backend,
                "rejected": choice.rejected,
            }


def _describe(device: str, name: str, target: Target, assumed: Sequence[str] = ()) -> dict[str, Any]:
    with pretending(target):
        # The end of the pretence forgets them.
        state.current().findings.assumed_packages.update(assumed)
        operations = list(_choices())
    return {
        "device": device,
        "name": name,
        "target": target.arch,
        "fp8_dtype": str(target.fp8_dtype).removeprefix("torch."),
        "tensor_cores": _tensor_cores(target),
        "assumed_packages": list(assumed),
        "operations": operations,
    }


def _tensor_cores(target: Target) -> list[str]:
    if target.vendor is None:
        return []
    return ["16-bit", *["fp8"] * bool(target.fp8_mma_dtype), *target.chip.block_scales]


def _tuning(device: torch.device) -> dict[str, Any] | None:
    path, choices, obstacle = tuned.load(lowprec.settings(), device)
    return {"file": path, "choices": len(choices), "not_used": obstacle} if path else None


def _devices() -> list[dict[str, Any]]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    names = {gpu: torch.cuda.get_device_name(gpu) for gpu in gpus} or {torch.device("cpu"): "CPU"}
    return [
        _describe(str(device), name, real_target(device)) | {"tuning": _tuning(device)}
        for device, name in names.items()
    ]


def findings(name: str | None = None, installed: bool = False) -> dict[str, Any]:
    """For this machine's devices, or for the chip `name`."""
    if name is None:
        devices = _devices()
    else:
        target = parse_target(name)
        assumed = () if installed else _USUAL_PACKAGES[target.vendor]
        devices = [_describe("pretended", name, target, assumed)]
    flags = {flag.upper(): value for flag, value in lowprec.settings()}
    return {"versions": output.versions(), "flags": flags, "devices": devices}


def _shortest(cases: dict[str, str], backend: str) -> str:
    """The backend's cases. Those that begin alike, as a recipe's do, are named once if it has them all."""
    if set(cases.values()) == {backend}:
        return "all"
    groups = defaultdict(list)
    for case in cases:
        groups[case.partition(",")[0]].append(case)
    names = []
    for start, group in groups.items():
        own = [case for case in group if cases[case] == backend]
        names += [start] if own == group and len(group) > 1 else own
    return "; ".join(names)


def _winners(rows: list[dict[str, Any]]) -> Table:
    winners: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        winners[row["operation"]][row["case"]] = row["backend"] or "none"
    table = Table("operation", "backend", "cases", box=box.SIMPLE_HEAD)
    for operation, cases in winners.items():
        for backend in dict.fromkeys(cases.values()):
            table.add_row(operation, backend, _shortest(cases, backend))
    return table


def _scope(some: list[dict[str, Any]], rows: list[dict[str, Any]]) -> str:
    """The shortest name for `some` of the rows."""
    if some == rows:
        return "everything"
    parts = []
    for operation, count in Counter(row["operation"] for row in rows).items():
        if cases := [row["case"] for row in some if row["operation"] == operation]:
            parts.append(operation if len(cases) == count else f"{operation} ({'; '.join(cases)})")
    return ", ".join(parts)


def _losers(rows: list[dict[str, Any]]) -> Table:
    """Each reason once, since most hold for many cases."""
    table = Table("backend", "why not", "for", box=box.SIMPLE_HEAD)
    for backend in dict.fromkeys(name for row in rows for name in row["rejected"]):
        reasons = defaultdict(list)
        for row in rows:
            for reason in row["rejected"].get(backend, ()):
                reasons[reason].append(row)
        for reason, some in reasons.items():
            table.add_row(backend, reason, _scope(some, rows))
    return table


def _flags(flags: dict[str, Any]) -> Table:
    table = Table("flag", "value", box=box.SIMPLE_HEAD)
    for name, value in flags.items():
        table.add_row(name, ",".join(value) or "none" if isinstance(value, tuple) else str(value))
    return table


def _notes(device: dict[str, Any]) -> Iterator[str]:
    if cores := device["tensor_cores"]:
        yield f"Its tensor cores multiply {', '.join(cores)}. Other formats are decoded exactly."
    if assumed := device["assumed_packages"]:
        yield f"This assumes current versions of {', '.join(assumed)}; --installed takes this machine's."
    if (tuning := device.get("tuning")) and tuning["not_used"]:
        yield "The tuning file {file} is not used: {not_used}.".format(**tuning)
    elif tuning:
        yield "The table is untuned. {file} changes the choice for {choices} problems.".format(**tuning)
    if device["target"] in aiter.CHIPS and aiter.switched_off(lowprec.settings()):
        yield "AITER runs only with VLLM_ROCM_USE_AITER=1."


def info(
    target: Annotated[
        str | None, typer.Option(help="Answer for this chip, such as gfx942, sm_121, MI300X or 'DGX Spark'.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, with the reasons.")] = False,
    why: Annotated[bool, typer.Option("--why", help="Also show why each other backend loses.")] = False,
    installed: Annotated[
        bool, typer.Option("--installed", help="With --target: the packages here, not the chip's usual ones.")
    ] = False,
) -> None:
    """Show the devices, the flags, and the backend that each operation would run on."""
    found = findings(target, installed)
    if json:
        output.print_json(found)
        return
    console = output.console()
    console.print(", ".join(f"{name} {version}" for name, version in found["versions"].items()))
    if target is None or why:
        console.print(_flags(found["flags"]))
    for device in found["devices"]:
        console.print("{device}: {name}, target {target}, default FP8 type {fp8_dtype}".format(**device))
        for note in _notes(device):
            console.print(note)
        console.print(_winners(device["operations"]))
        if why:
            console.print(_losers(device["operations"]))
    if not why:
        console.print("--why gives the reasons against the other backends.")
