import pytest

from tests.targets.hazards import overwritten_operands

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
