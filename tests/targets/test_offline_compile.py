"""Every kernel compiles for every chip, to its matrix instruction and within its resources."""

import json
import re

import pytest

from tests.helpers.processes import python
from tests.helpers.support import needs_triton, triton_version
from tests.targets.chips import MMA_16, OWN_TILES, SAMPLE, SAMPLED, TARGETS

FP4 = {
    **dict.fromkeys(("sm_100", "sm_103", "sm_107", "sm_110"), r"tcgen05\.mma.*kind::mxf4nvf4"),
    **dict.fromkeys(("sm_120", "sm_121"), r"mma\.sync.*kind::mxf4nvf4"),
}
MX = {
    **{
        arch: {
            "mxfp4_w4a4": r"tcgen05\.mma.*kind::mxf4",
            **dict.fromkeys(("mxfp4_w4a8", "mxfp8_w8a8"), r"tcgen05\.mma.*kind::mxf8f6f4"),
        }
        for arch in ("sm_100", "sm_103", "sm_107", "sm_110")
    },
    **{
        arch: {"mxfp4_w4a4": r"mma\.sync.*kind::mxf4", "mxfp8_w8a8": r"mma\.sync.*kind::mxf8f6f4"}
        for arch in ("sm_120", "sm_121")
    },
    "gfx950": dict.fromkeys(("mxfp4_w4a4", "mxfp4_w4a8", "mxfp8_w8a8"), r"v_mfma_scale_f32_\w+_f8f6f4"),
    "gfx1250": {"mxfp4_w4a4": r"v_wmma_scale_f32_\w+"},
}
# An earlier Triton cannot compile for the chip, or does not know its matrix instructions.
TRITON_SINCE = {"sm_107": (3, 9), "sm_110": (3, 8), "gfx1250": (3, 8)}


@needs_triton
@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=pytest.mark.amd if "gfx" in arch else pytest.mark.nvidia)
        for arch in TARGETS | SAMPLED
    ],
)
@pytest.mark.slow
def test_kernels_compile_to_the_right_instructions_and_fit(arch, monkeypatch):
    if triton_version() < TRITON_SINCE.get(arch, ()):
        pytest.skip(f"this Triton is too old for {arch}")
    # Libraries that earlier tests import point these at another ptxas, whose register allocation differs.
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    result = python("-m", "tests.targets.offline", arch, *SAMPLE * (arch in SAMPLED), TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr[-3000:]
    report, (shared_memory, wide, narrow) = json.loads(result.stdout), (TARGETS | SAMPLED)[arch]
    assert len(report) >= len(SAMPLE)
    assert {name: case["shared"] for name, case in report.items() if case["shared"] > shared_memory} == {}
    assert {name: case["hazards"] for name, case in report.items() if case["hazards"]} == {}
    if arch in OWN_TILES:
        assert {name: case["spills"] for name, case in report.items() if case["spills"]} == {}
    if arch in ("sm_80", "sm_90"):
        # Decoded weights go straight to the tensor core, if their order is the one that this Triton expects.
        assert not report["nvfp4_w4a16 1 torch.bfloat16 prepared"]["stages_values"]
    if arch == "sm_121" and triton_version() < (3, 8):
        narrow += f"|{MMA_16}"  # 3.6 does not know that this chip has an FP8 unit, and widens exactly
    for name, case in report.items():
        kind, rows, *_ = name.split()
        if "quantize" in kind:
            converts = any("e2m1x2" in found for found in case["instructions"])
            assert converts == (arch in FP4 and rows in ("nvfp4", "mxfp4") and kind != "dequantize"), (
                name,
                case,
            )
        elif kind == "nvfp4_w4a4" and arch in FP4 and (arch != "sm_121" or triton_version() >= (3, 8)):
            assert any(re.match(FP4[arch], found) for found in case["instructions"]), (name, case)
        elif kind in MX.get(arch, ()) and (arch != "sm_121" or triton_version() >= (3, 8)):
            assert any(re.match(MX[arch][kind], found) for found in case["instructions"]), (name, case)
        else:
            expected = narrow if "w8a8" in kind and not kind.startswith("mx") else wide
            if arch.startswith("sm") and int(rows) <= 16:
                expected += f"|{MMA_16}"  # the sliced tiles
            assert any(re.match(expected, found) for found in case["instructions"]), (name, case)
