"""Which GEMMs each partial backend takes, so that one which starts to refuse more does not go untested."""

import pytest

import lowprec
from lowprec.formats.recipes import RECIPES
from lowprec.testing import pretend
from lowprec.testing.cases import cases_for
from lowprec.testing.cases.gemm_kinds import ScaledMM
from lowprec.testing.plugin import vendor_mark
from tests.conformance.backends import backends_taking
from tests.helpers.support import needs_nvrtc

W8A8 = {"fp8_w8a8", "fp8_w8a8_tensor"}
HOPPER_RECIPES = [recipe for recipe in RECIPES if not recipe.startswith("mx")]
TORCH_RECIPES = {
    "sm_80": set(),
    "sm_89": W8A8,
    "sm_90": {*W8A8, "fp8_w8a8_block"},
    "sm_100": {*W8A8, "nvfp4_w4a4", "mxfp4_w4a4", "mxfp8_w8a8"},
    "sm_120": {*W8A8, "nvfp4_w4a4", "mxfp8_w8a8"},
    "gfx90a": set(),
    "gfx942": W8A8,
    "gfx950": W8A8,
    "gfx1201": W8A8,
}


def recipes_of(backend):
    return {recipe for recipe in RECIPES if backend in backends_taking(recipe)}


@pytest.mark.parametrize("arch", [pytest.param(arch, marks=vendor_mark(arch)) for arch in TORCH_RECIPES])
@pytest.mark.usefixtures("mended_torch")
def test_torch_takes_the_recipes_that_the_chip_has_tensor_cores_for(arch):
    with pretend(arch):
        assert recipes_of("torch") == TORCH_RECIPES[arch]


@pytest.mark.nvidia
@needs_nvrtc
def test_hopper_takes_every_recipe_on_its_own_chip():
    with pretend("sm_90"):
        assert recipes_of("hopper") == set(RECIPES)


@pytest.mark.nvidia
@needs_nvrtc
@pytest.mark.parametrize("recipe", HOPPER_RECIPES)
def test_hopper_takes_the_shared_cases_that_are_sized_for_its_tiles(recipe):
    weights, activations = RECIPES[recipe]
    with pretend("sm_90") as target:
        kind = (activations, weights, (256, 1152))
        cases = [
            case
            for case in cases_for(target)
            if isinstance(case, ScaledMM) and (case.a_format, case.w_format, case.shape[1:]) == kind
        ]
        assert {case.shape[0] for case in cases} >= {1, 13, 40, 100, 300}
        for case in cases:
            with lowprec.override(lowprec_backend="reference"):
                arguments = case.on_device(case.arguments())
            with lowprec.override(lowprec_backend="scaled_mm=hopper"):
                assert lowprec.explain(case.function, **arguments).backend == "hopper", case.name
