"""What the suite needs, and other users of the plug-in do not."""

import os

import pytest
import torch

_PLUGIN = "lowprec.testing.plugin"


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_PLUGIN):
        raise pytest.UsageError(f"lowprec's suite needs its plug-in: add -p {_PLUGIN}.")
    config.addinivalue_line("markers", "slow: takes long, or repeats a quick test on one more chip")
    config.addinivalue_line("markers", "fault(kind): rules out one kind of fault")
    # Triton reads this when it is first imported.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
