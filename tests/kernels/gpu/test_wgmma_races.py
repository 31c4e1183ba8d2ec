"""The check for races, on small listings. `test_compiling.py` runs it on the kernels, and on a real race."""

import pytest

from tests.support.wgmma_races import find_races, parse

PRODUCT = "HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"  # It reads R8 to R11, and sums in R24 to R39.
NEXT_PRODUCT = PRODUCT.replace("R8", "R12")
WAIT_FOR_ALL = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
WAIT_FOR_ALL_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x1"


def racing_lines(*lines):
    """The numbers of the lines that race. Line n has the address 16 n."""
    listing = "\n".join(f"/*{16 * number:04x}*/  {line} ;  /* 0x00ff */" for number, line in enumerate(lines))
    return [each.address // 16 for each in find_races(parse(listing))]


@pytest.mark.parametrize(
    ("line", "races"),
    [
        ("MOV R11, R2", True),
        ("@!P0 LDS.64 R10, [R2]", True),
        ("SHFL.IDX PT, R9, R2, RZ, 0x1f", True),
        ("STS [R2], R39", True),
        ("MOV R12, R8", False),
        ("STS [R8], R40", False),
        ("ISETP.GE.AND P0, PT, R8, R9, PT", False),
        (NEXT_PRODUCT, False),
    ],
)
def test_writing_an_operand_or_touching_the_sums_races_until_the_wait(line, races):
    assert racing_lines(PRODUCT, line, WAIT_FOR_ALL, line, "EXIT") == ([1] if races else [])


def test_a_wait_leaves_the_newest_groups_and_an_open_group_unfinished():
    assert racing_lines(PRODUCT, NEXT_PRODUCT, WAIT_FOR_ALL_BUT_ONE, "MOV R8, R2", "MOV R12, R2") == [4]
    assert racing_lines(PRODUCT.removesuffix(", gsb0"), WAIT_FOR_ALL, "MOV R8, R2") == [2]


def test_a_race_with_the_last_pass_of_a_loop_is_found():
    assert racing_lines("MOV R8, R2", PRODUCT, WAIT_FOR_ALL_BUT_ONE, "@P0 BRA 0x0", "EXIT") == [0]
    assert racing_lines("MOV R8, R2", PRODUCT, WAIT_FOR_ALL, "@P0 BRA 0x0", "EXIT") == []


def test_only_paths_that_exist_are_followed():
    assert racing_lines(PRODUCT, "@P0 BRA 0x30", WAIT_FOR_ALL, "MOV R8, R2") == [3]
    assert racing_lines(PRODUCT, "BRA 0x30", "MOV R8, R2", "EXIT", "MOV R8, R2") == []
    assert racing_lines(PRODUCT, "@P0 EXIT", "MOV R8, R2") == [2]
