"""Code asks a format for its properties. A branch on a name would take a new format for an old one."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
# NVFP4's own files, and those that speak another library's language.
EXEMPT = ("nvfp4", "compat", "flashinfer", "aiter", "torch_mm")


def names_nvfp4(node):
    return getattr(node, "attr", None) == "NVFP4" or getattr(node, "value", None) == "nvfp4"


def comparisons_by_name(source):
    compared = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare))
    return [node.lineno for node in compared if any(map(names_nvfp4, ast.walk(node)))]


def test_every_spelling_of_the_comparison_is_found():
    source = 'a is Format.NVFP4\nb.family != "nvfp4"\nc in (None, Format.NVFP4)\nquantize(x, "nvfp4")'
    assert comparisons_by_name(source) == [1, 2, 3]


def test_at_most_ten_comparisons_name_nvfp4():
    files = {file.resolve() for folder in ("lowprec", "backends") for file in (ROOT / folder).rglob("*.py")}
    names = sorted(str(file.relative_to(ROOT.resolve())) for file in files)
    found = [
        f"{name}:{line}"
        for name in names
        if not any(word in name for word in EXEMPT)
        for line in comparisons_by_name((ROOT / name).read_text())
    ]
    assert len(names) > 100 and len(found) <= 10, found
