"""A rank on a CPU that fuses as one on Hopper does. A test's own patches do not reach its process."""

import pytest
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.serving.engines import fuse_as_on


class FusingWorker(CPUWorker):
    def load_model(self, **options):
        with pytest.MonkeyPatch.context() as patch:
            fuse_as_on("sm_90", patch)
            super().load_model(**options)
