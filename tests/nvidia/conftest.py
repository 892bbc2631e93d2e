import sys

import pytest
import torch

import lowprec
from lowprec.platform import parse_target
from tests.helpers.support import DEVICE
from tests.nvidia.stand_ins import FlashInfer


@pytest.fixture
def become(monkeypatch):
    """Make the real device pass for another chip, so that its adapters run. Triton is ruled out."""

    def chip(arch):
        device = torch.empty(0, device=DEVICE).device
        monkeypatch.setitem(lowprec.platform.detected, device, parse_target(arch))
        lowprec.reload()

    with lowprec.override(lowprec_backend="reference"):
        yield chip
    lowprec.reload()


@pytest.fixture
def install(monkeypatch):
    """Put a stand-in, or None for no package, in FlashInfer's place."""

    def library(module):
        monkeypatch.setitem(sys.modules, "flashinfer", module)
        lowprec.reload()
        return module

    yield library
    lowprec.reload()


@pytest.fixture
def flashinfer(install):
    return install(FlashInfer())


@pytest.fixture
def synchronized(monkeypatch):
    """What was waited for: each stream on a GPU, each device on a CPU."""
    waits = []
    if DEVICE == "cuda":
        wait = torch.cuda.Stream.synchronize
        monkeypatch.setattr(
            torch.cuda.Stream, "synchronize", lambda stream: waits.append(stream) or wait(stream)
        )
    else:
        monkeypatch.setattr(lowprec.backends.nvidia.spark, "_synchronize", waits.append)
    return waits
