import pytest

from tests.targets.hazards import overwritten_operands, unset_descriptors

LOAD, PRODUCT = "LDS.64 R6, [R1]", "HGMMA.64x64x16.F32 R24, R4, gdesc[UR12], R24, gsb0"


def loop(*instructions):
    lines = (
        f"  /*00{at}0*/ {each} ;" for at, each in enumerate((*instructions, "@P0 BRA `(.L_x_0)", "EXIT"))
    )
    return "\n".join((".L_x_0:", *lines))


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, [LOAD]), (7, [LOAD])])
def test_a_load_under_the_last_steps_product_is_found(pending, found):
    assembly = loop(LOAD, PRODUCT, f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}")
    assert [each.strip() for each in overwritten_operands(assembly)] == found


def test_other_registers_are_free():
    assert overwritten_operands(loop("LDS.128 R8, [R4]", "STS [R5], R4", PRODUCT)) == []


@pytest.mark.parametrize(
    ("before", "is_found"),
    [("UMOV UR12, UR8", False), ("ULDC.64 UR11, c[0x0][0x240]", False), ("UMOV UR11, UR12", True)],
)
def test_a_descriptor_that_starts_from_nothing_is_found(before, is_found):
    step = "UIADD3 UR12, UP0, UR12, 0x40, URZ"
    assert [each.strip() for each in unset_descriptors(loop(before, step, PRODUCT))] == [step] * is_found
