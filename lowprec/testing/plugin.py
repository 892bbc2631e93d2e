"""A pytest plug-in for testing by vendor. It is opt-in: `pytest -p lowprec.testing.plugin`.

It gives a project the markers `nvidia`, `amd` and `gpu`, the option `--chip` and the fixture `chip`.
"""

import argparse
from collections.abc import Iterator

import pytest
import torch

from lowprec.errors import ArgumentError
from lowprec.platform import parse_target, real_target
from lowprec.testing.chips import CHIPS, default_device, on_chip

_MARKERS = {
    "nvidia": "behaviour on NVIDIA chips, as far as this machine can show it",
    "amd": "behaviour on AMD chips, as far as this machine can show it",
    "gpu": "needs a GPU, and is skipped without one",
}
_VENDORS = ("nvidia", "amd")


def _chip_name(text: str) -> str:
    try:
        target = parse_target(text)
    except ArgumentError:
        target = None
    if target is None or target.vendor is None:
        raise argparse.ArgumentTypeError(f"{text!r} is no GPU's chip: name one, as in {', '.join(CHIPS)}.")
    return target.arch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("lowprec").addoption(
        "--chip",
        action="append",
        default=[],
        type=_chip_name,
        help=f"only this chip; repeatable. Default: {', '.join(CHIPS)} and this machine's",
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def chosen_chips(config: pytest.Config) -> list[str]:
    here = real_target(default_device())
    every_chip = [*CHIPS, here.arch] if here.vendor else CHIPS
    return list(dict.fromkeys(config.getoption("chip") or every_chip))


def vendor_mark(chip: str) -> pytest.MarkDecorator:
    return getattr(pytest.mark, str(parse_target(chip).vendor))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_chip_param" not in metafunc.fixturenames:
        return
    vendors = [name for name in _VENDORS if metafunc.definition.get_closest_marker(name)] or _VENDORS
    chips = [chip for chip in chosen_chips(metafunc.config) if parse_target(chip).vendor in vendors]
    params = [pytest.param(chip, marks=vendor_mark(chip)) for chip in chips]
    no_chip = pytest.param(None, marks=pytest.mark.skip(f"--chip names no {vendors[0]} chip"))
    metafunc.parametrize("_chip_param", params or [no_chip])


@pytest.fixture
def chip(_chip_param: str) -> Iterator[str]:
    """The name of each chip of the test's vendor, or of both if it is marked with neither.

    The test runs on the real chip where that is here, and under `pretend` where not.
    """
    # A project may have its own `chip`, so it is the other name that is parametrized.
    with on_chip(_chip_param):
        yield _chip_param
