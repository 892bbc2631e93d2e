"""What holds of the plug-in for vLLM with no vLLM. tests/serving has the engine."""

import ast
import re
from pathlib import Path

import lowprec_vllm
from lowprec.formats.recipes import RECIPES
from tests.helpers.processes import ROOT, python


def test_every_recipe_has_a_method():
    assert {"lowprec": None} | {f"lowprec_{name}": name for name in RECIPES} == lowprec_vllm.METHODS


def test_the_entry_point_imports_nothing():
    result = python("-c", "import lowprec_vllm, sys; print({'lowprec', 'torch', 'vllm'} & set(sys.modules))")
    assert result.stdout.strip() == "set()", result.stderr


def test_the_versions_that_are_served_are_those_that_are_installed_and_tested():
    source = Path(ROOT, "lowprec/integrations/vllm/__init__.py").read_text()
    served = ast.literal_eval(re.search(r"SpecifierSet\((.+)\)", source)[1])
    oldest, newest = (
        int(re.search(rf"^{name} [:?]= 0\.(\d+)\.", Path(ROOT, "Makefile").read_text(), re.M)[1])
        for name in ("OLDEST_VLLM", "VLLM")
    )
    assert served == f">=0.{oldest},<0.{newest + 1}"
    assert f'"vllm{served}"' in Path(ROOT, "pyproject.toml").read_text()
