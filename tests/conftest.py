import os
from importlib.util import find_spec

import pytest
import torch

# Before anything imports Triton, which reads this once.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if name.upper().startswith(("LOWPREC_", "VLLM_ROCM_"))]:
    del os.environ[name]
# The developer's own tuning file must change no test.
os.environ["XDG_DATA_HOME"] = os.devnull
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.helpers.support", "tests.helpers.paged", "tests.helpers.commands")

from tests.helpers.commands import fail, folder, run, text  # noqa: E402, F401
from tests.helpers.faults import KINDS  # noqa: E402


def pytest_configure():
    if not torch.cuda.is_available() and find_spec("triton"):
        from tests.helpers.interpreter import speed_up

        speed_up()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("amd") and item.get_closest_marker("nvidia"):
            raise pytest.UsageError(f"{item.nodeid} is marked for both vendors.")
        if unknown := {mark.kwargs["kind"] for mark in item.iter_markers("fault")} - KINDS.keys():
            raise pytest.UsageError(f"{item.nodeid} names no kind in tests/helpers/faults.py: {unknown}")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def environment():
    """Sets variables, and afterwards puts them and lowprec's settings back."""
    import lowprec

    with pytest.MonkeyPatch.context() as patch:
        yield patch.setenv
    lowprec.reload()


@pytest.fixture
def register():
    """`lowprec.register_backend`, undone afterwards."""
    import lowprec

    removers = []
    yield lambda *arguments: removers.append(lowprec.register_backend(*arguments))
    for remove in removers:
        remove()


@pytest.fixture
def mended_torch(monkeypatch):
    """As a torch whose GEMMs race on no chip, so that the choices are the same on every version."""
    monkeypatch.setattr("lowprec.backends.torch_mm._TORCH", (2, 14))
