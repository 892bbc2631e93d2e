"""The operator that Inductor's pattern inserts. test_fusion.py has the pattern itself, and is slow."""

import torch

from lowprec.formats import FN, Format
from lowprec.testing import trial
from lowprec.testing.cases.quantize_kinds import CompiledGelu
from tests.helpers.support import DEVICE, needs_triton


@needs_triton
def test_a_prefix_wider_than_its_gelu_gets_the_usual_bytes():
    case = CompiledGelu(Format.FP8_TOKEN, FN, (3, 4200), prefix=4101)
    assert trial.run(trial.Trial("triton", case), torch.device(DEVICE)) == trial.Outcome("passed")
