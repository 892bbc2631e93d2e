"""Finding two faults that compilers make around Hopper's matrix instructions.

Those instructions run behind the program, and nothing in the chip guards their operands. The compiler should,
but can lose track of one that is still running when a loop comes round. The result is wrong only rarely.
It can also compute an operand's descriptor from a register that it never set.
"""

import re
import subprocess
import tempfile

_LINE = re.compile(r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(@\S+ )?([\w.]+)([^;]*);", re.M)
_OPERAND_REGISTERS = 4
_MOST_GROUPS = 8


def disassemble(machine_code):
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(machine_code)
        file.flush()
        return subprocess.run(
            [knobs.nvidia.nvdisasm.path, "-c", file.name], check=True, capture_output=True, text=True
        ).stdout


def _written(name, operands):
    predicate = r"(?:P\w, )?" if name.startswith(("SHFL", "LOP3")) else ""
    first = re.match(rf"\s*{predicate}R(\d+)", operands)
    if first is None:
        return set()
    parts = name.split(".")
    four = "128" in parts or (parts[0] == "LDSM" and parts[-1] == "4")
    two = {"64", "WIDE"} & set(parts) or name == "CS2R" or (parts[0] == "LDSM" and parts[-1] == "2")
    return set(range(int(first[1]), int(first[1]) + (4 if four else 2 if two else 1)))


def overwritten_operands(assembly):
    """The instructions that do so on some path. A path's state is the registers of each running group."""
    lines = _LINE.findall(assembly)
    labels = {label: at for at, (label, *_) in enumerate(lines) if label}
    found, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        at, groups = state = paths.pop()
        if state in seen or at == len(lines):
            continue
        seen.add(state)
        _, condition, name, operands = lines[at]
        if "GMMA" in name:
            read = re.match(r"\s*R\d+, R(\d+),", operands)
            registers = range(int(read[1]), int(read[1]) + _OPERAND_REGISTERS) if read else ()
            groups = (*groups[:-1], groups[-1].union(registers), *[frozenset()] * ("gsb0" in operands))
            if len(groups) > _MOST_GROUPS + 2:
                groups = (groups[0] | groups[1], *groups[2:])
        elif name == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(operands.rpartition(",")[2], 16) :]
        elif _written(name, operands) & frozenset().union(*groups):
            found.add(name + operands)
        if name.startswith("BRA"):
            paths.append((labels[re.search(r"\.L\w+", operands)[0]], groups))
        if condition or "," in operands or not name.startswith(("BRA", "EXIT", "RET")):
            paths.append((at + 1, groups))
    return sorted(found)


def unset_descriptors(assembly):
    """The additions that read a uniform register which no line above them writes."""
    written, found = set(), []
    for _, _, name, operands in _LINE.findall(assembly):
        first, *sources = [int(number) for number in re.findall(r"\bUR(\d+)", operands)] or [None]
        if name.startswith("UIADD3") and not written.issuperset(sources):
            found.append(name + operands)
        if re.match(r"\s*(?:U?P\w, )?UR\d", operands):
            written |= {first, first + 1} if {"64", "WIDE"} & set(name.split(".")) else {first}
    return found


def hazards_in(assembly):
    return overwritten_operands(assembly) + unset_descriptors(assembly)
