"""The pytest plug-in, in a project of a user's."""

import pytest
import torch

from lowprec.testing.chips import CHIPS

PROJECT = """
import pytest, torch, lowprec

@pytest.mark.amd
def test_amd(chip):
    q = lowprec.quantize(torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu"), "fp8_tensor")
    assert (q.data.dtype == torch.float8_e4m3fnuz) == (chip == "gfx942")

@pytest.mark.nvidia
def test_nvidia(chip):
    assert chip.startswith("sm_")

def test_both(chip):
    assert chip.startswith(("sm_", "gfx"))

@pytest.mark.parametrize("chip", ["own"])
def test_own(chip):
    assert chip == "own"

@pytest.mark.gpu
def test_gpu():
    assert torch.cuda.is_available()
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*slow reference backend")


@pytest.fixture
def passed(pytester):
    pytester.makepyfile(PROJECT)

    def names(*options):
        recorder = pytester.inline_run("-p", "lowprec.testing.plugin", "--strict-markers", *options)
        passes, _, failures = recorder.listoutcomes()
        assert not failures and recorder.ret == 0
        return {report.head_line for report in passes}

    return names


def test_a_vendors_marker_selects_its_chips_alone(passed):
    amd = {"gfx90a", "gfx942", "gfx950", "gfx1201"}
    assert passed("-m", "amd") >= {f"test_{name}[{chip}]" for name in ("amd", "both") for chip in amd}
    nvidia = passed("-m", "nvidia")
    assert nvidia >= {f"test_nvidia[{chip}]" for chip in set(CHIPS) - amd}
    assert not any("gfx" in name for name in nvidia)


def test_chip_narrows_the_run_and_leaves_other_tests_alone(passed):
    expected = {"test_amd[gfx1100]", "test_both[gfx1100]", "test_own[own]"}
    assert passed("--chip", "GFX1100") == expected | ({"test_gpu"} if torch.cuda.is_available() else set())


@pytest.mark.parametrize("name", ["hopper", "cpu"])
def test_an_unknown_chip_is_named(pytester, name):
    result = pytester.runpytest_inprocess("-p", "lowprec.testing.plugin", "--chip", name)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"{name!r} is no GPU's chip" in result.stderr.str()
