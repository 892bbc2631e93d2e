"""FlashInfer's fused experts against the stand-in."""

import pytest
import torch

import lowprec
from lowprec.errors import UnsupportedError
from tests.helpers.fused_experts import VARIANTS, assert_is_the_references, layer
from tests.helpers.support import FP16, assert_same_bytes

pytestmark = pytest.mark.nvidia
# The stand-in quantizes as lowprec does, so only a rare code differs.
RARE_CODES = 0.05


@pytest.fixture
def forced(flashinfer, become):
    become("sm_100")
    with lowprec.override(lowprec_backend="reference,moe=flashinfer"):
        yield flashinfer


@pytest.mark.parametrize("changes", [*VARIANTS.values(), {"dtype": FP16}], ids=[*VARIANTS, "float16"])
def test_it_gives_the_references_layer_with_no_copy_of_the_experts(forced, changes):
    arguments = layer("nvfp4_w4a4", **changes)
    assert_is_the_references(lowprec.moe(**arguments), arguments, RARE_CODES)
    _, given, _ = forced.calls[-1]
    stacks = (arguments["gate_up"], arguments["down"])
    assert [each.data_ptr() for each in (*given[3:5], *given[6][1::3])] == [
        *(w.data.data_ptr() for w in stacks),
        *(w.scale.data_ptr() for w in stacks),
    ]


def test_its_layout_is_lossless_and_is_made_only_on_request(forced):
    with lowprec.override(lowprec_backend="auto"):
        usual = layer("nvfp4_w4a4")
        assert "only if LOWPREC_BACKEND" in lowprec.explain(lowprec.moe, **usual).rejected["flashinfer"][0]
    ready = lowprec.prepare(usual["gate_up"])
    assert (usual["gate_up"].layout, ready.layout) == ("linear", "prepared_for_flashinfer")
    assert torch.equal(ready.data[:, :128], usual["gate_up"].data[:, 128:])
    assert_same_bytes(ready.with_layout("linear"), usual["gate_up"])
    with pytest.raises(UnsupportedError, match="must be prepared under these flags"):
        lowprec.moe(**usual)


@pytest.mark.parametrize(
    ("recipe", "changes", "reason"),
    [
        ("nvfp4_w4a16", {}, "nvfp4_w4a4 alone"),
        ("nvfp4_w4a4", {"static": False}, "static input scales"),
        ("nvfp4_w4a4", {"joined": True}, "one global scale each"),
        ("nvfp4_w4a4", {"act_fn": "relu2"}, "silu alone"),
        ("nvfp4_w4a4", {"shape": (2, 1, 2, 128, 128)}, "H must be a multiple of 256"),
    ],
)
def test_it_refuses_other_arithmetic(forced, recipe, changes, reason):
    assert reason in lowprec.explain(lowprec.moe, **layer(recipe, **changes)).rejected["flashinfer"][0]


def test_it_refuses_the_spark_and_a_version_that_adds_by_atomics(forced, monkeypatch):
    arguments = layer("nvfp4_w4a4")
    with lowprec.override(lowprec_spark_fence="on"):
        assert "fence" in lowprec.explain(lowprec.moe, **arguments).rejected["flashinfer"][0]
    monkeypatch.setattr(forced, "cutlass_fused_moe", lambda *arguments: None, raising=False)
    assert "atomics" in lowprec.explain(lowprec.moe, **arguments).rejected["flashinfer"][0]
