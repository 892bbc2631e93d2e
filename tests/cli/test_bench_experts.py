"""The rivals of the experts' benchmark compute one thing. Only a GPU times them."""

import pytest
import torch

import lowprec
from lowprec.accuracy.experts import skewed
from lowprec.bench import experts
from tests.helpers.support import DEVICE


@pytest.mark.parametrize("recipe", sorted({case.recipe for case in experts.CASES}))
def test_the_bf16_peer_agrees_and_a_wrong_one_is_not_timed(recipe):
    layer = experts.Layer(experts.Case("tiny", recipe, 4, 2, 256, 128), torch.empty(0, device=DEVICE).device)
    rivals, _ = layer.checked_rivals("tiny", 9, skewed)
    assert {"lowprec", "bf16"} <= rivals.keys() and lowprec.explain(rivals["lowprec"][0]).backend
    layer.floats[1] *= 2
    with pytest.raises(lowprec.LowprecError, match="bf16 has a row error"):
        layer.checked_rivals("tiny", 9, skewed)


def test_the_best_peer_is_the_fastest_other_library():
    ours = {"lowprec": 1.0, "bf16": 2.0}
    assert experts.with_best_peer(ours) == ours
    assert experts.with_best_peer(ours | {"humming": 4.0, "triton_kernels at 4 warps": 3.0})["best peer"] == 3
