import re
from pathlib import Path

from tests.helpers.faults import KINDS


def test_each_kind_of_fault_has_a_test_and_each_mark_names_a_kind():
    """It reads the source, because a run may collect only some of the tests."""
    sources = (file.read_text() for file in Path(__file__).parents[1].rglob("test_*.py"))
    marks = {mark for source in sources for mark in re.findall(r"^@pytest.mark.fault\((.*)\)$", source, re.M)}
    assert marks == {f'kind="{kind}"' for kind in KINDS}
