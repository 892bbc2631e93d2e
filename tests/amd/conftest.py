import importlib
import shutil
import sys
from pathlib import Path

import pytest

import lowprec
from tests.nvidia.conftest import become

__all__ = ["become"]

_STAND_IN = Path(__file__).parent / "stand_in" / "aiter"
# A failed import leaves nothing in sys.modules, so each package leaves a file.
_LEAVE_TRACE = (
    "import pathlib\nwith pathlib.Path(__file__).with_name('imports').open('a') as f: f.write('.')\n"
)
_FAULTS = {
    "broken": "raise RuntimeError('no rocminfo')\n",
    "unbuildable": "raise SystemExit('no compiler')\n",
}


def _unload():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "aiter"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a kind of package in AITER's place, and return a function that counts the tries to import it."""
    folder, loaded = tmp_path / "aiter", _unload()

    def package(kind="present", version=None, distribution="amd-aiter"):
        if kind == "absent":
            sys.modules["aiter"] = None
        elif kind == "unrelated":
            folder.mkdir()
            (folder / "__init__.py").write_text(_LEAVE_TRACE)
        else:
            source = shutil.copytree(_STAND_IN, folder) / "__init__.py"
            source.write_text(_LEAVE_TRACE + _FAULTS.get(kind, source.read_text()))
        if version := version or ("0.1.4" if kind == "too old" else None):
            record = tmp_path / f"{distribution.replace('-', '_')}-{version}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        lowprec.reload()
        return lambda: len((folder / "imports").read_text()) if (folder / "imports").exists() else 0

    yield package
    _unload()
    sys.modules.update(loaded)
    lowprec.reload()


@pytest.fixture
def aiter(install, become):
    """The stand-in, forced, on a device that passes for MI300."""
    install()
    become("gfx942")
    with lowprec.override(vllm_rocm_use_aiter=True, lowprec_backend="aiter,dequantize=reference"):
        yield importlib.import_module("aiter")


@pytest.fixture(params=["gfx942", "gfx950"])
def chip(request, aiter, become):
    become(request.param)
    return request.param


@pytest.fixture
def auto(become, monkeypatch):
    """AITER if it can run, else reference: the others would launch code for a chip that is not there."""
    monkeypatch.setattr(lowprec.errors, "_warned", set())
    flags = {"lowprec_backend": "auto", "lowprec_disabled_backends": "torch,triton"}
    return lambda **more: lowprec.override(vllm_rocm_use_aiter=True, **flags | more)
