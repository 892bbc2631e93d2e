"""The table of chips, and the tiles that follow from it."""

import pytest
import torch

import lowprec
from lowprec.backends.triton.gemm.tiles import choose_tile
from lowprec.ops import gemm_problems
from lowprec.platform import CHIPS, parse_target
from lowprec.testing import pretend
from tests.helpers.support import BF16, FP16, needs_triton
from tests.targets.chips import OWN_TILES, SAMPLED, TARGETS

X = torch.empty(256, 256, dtype=BF16, device="meta")


@pytest.mark.parametrize(
    ("name", "arch", "sms"),
    [
        ("MI300X", "gfx942", 304),
        ("AMD Instinct MI300X", "gfx942", 304),
        ("AMD_Instinct_MI325X", "gfx942", 304),
        (" b200 ", "sm_100", 148),
        ("NVIDIA GB200", "sm_100", 152),
        ("dgx-spark", "sm_121", 48),
        ("rtx5090", "sm_120", 170),
        ("NVIDIA GeForce RTX 5090", "sm_120", 170),
        ("AMD Radeon AI PRO R9700", "gfx1201", 32),
        ("Jetson AGX Thor", "sm_110", 20),
    ],
)
def test_a_product_is_known_however_it_is_written(name, arch, sms):
    assert (parse_target(name).arch, parse_target(name).num_sms) == (arch, sms)


def test_every_product_is_its_own_chip():
    for arch, chip in CHIPS.items():
        assert [name for name in chip.products if parse_target(name).arch != arch] == []


@pytest.mark.parametrize("name", ["MI300", "RTX 6000", "A1000", "", "NVIDIA"])
def test_a_name_that_is_only_near_a_product_is_refused(name):
    with pytest.raises(lowprec.LowprecError, match="Choose from A100"):
        parse_target(name)


def test_every_listed_chip_is_compiled_for():
    # gfx1200 is a smaller gfx1201.
    assert CHIPS.keys() - {"gfx1200"} == TARGETS.keys() | SAMPLED.keys()


@needs_triton
@pytest.mark.nvidia
@pytest.mark.parametrize("arch", ["sm_107", "sm_110"])
@pytest.mark.usefixtures("mended_torch")
def test_rubin_and_thor_get_the_native_gemms(arch):
    with pretend(arch), lowprec.override(lowprec_disabled_backends="flashinfer"):
        for format in ("nvfp4", "fp8_token"):
            w = lowprec.prepare(lowprec.quantize(X, format))
            assert lowprec.explain(lowprec.scaled_mm, w, w).backend == "torch"


@needs_triton
@pytest.mark.nvidia
def test_a_triton_whose_ptxas_lacks_the_chip_says_so(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.8.0")
    # Importing FlashInfer sets it.
    monkeypatch.delenv("TRITON_PTXAS_BLACKWELL_PATH", raising=False)
    with pretend("sm_107"):
        assert (
            "ptxas does not know sm_107"
            in lowprec.explain(lowprec.quantize, X, "nvfp4").rejected["triton"][0]
        )
        monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", "ptxas")
        assert lowprec.explain(lowprec.quantize, X, "nvfp4").backend == "triton"


@pytest.mark.parametrize(("version", "takes"), [((2, 11), False), ((2, 14), True)])
@pytest.mark.parametrize("arch", ["sm_89", "sm_100", "sm_120", "gfx1250"])
def test_current_torch_gets_float16_row_scaled_gemms_on_nvidia(arch, version, takes, monkeypatch):
    monkeypatch.setattr("lowprec.backends.torch_mm._TORCH", version)
    with pretend(arch):
        w = lowprec.quantize(X, "fp8_token")
        choice = lowprec.explain(lowprec.scaled_mm, w, w, out_dtype=FP16)
    assert (choice.backend == "torch") == (takes and arch != "gfx1250")


@pytest.mark.parametrize("arch", OWN_TILES)
def test_a_chips_own_tiles_keep_it_busy_at_a_models_sizes(arch):
    target = parse_target(next(iter(CHIPS[arch].products)))
    w = lowprec.quantize(X.new_empty(4096, 4096), "nvfp4")
    for rows in (32, 64, 256, 1024, 4096):
        tile = choose_tile(gemm_problems.mm_problem(target, X.new_empty(rows, 4096), w, None, BF16))
        programs = rows // tile.block_m * 4096 // tile.block_n * tile.split_k
        assert programs >= 0.8 * target.num_sms and (rows < 4096 or tile.block_m >= 128), (rows, tile)
