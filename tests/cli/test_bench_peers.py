"""Which peers the benchmark meets, and what it hands them. Only a GPU times them."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import lowprec
from lowprec.bench import gemm, matmul_ogs, peers, report, results, speedups
from lowprec.bench.results import BF16, DEEPGEMM, NON_MX, OURS, TRITON_KERNELS
from lowprec.cli.bench import announce_peers
from lowprec.platform import Target
from tests.helpers.support import DEVICE

HOPPER = Target("sm_90", "nvidia")


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(peers, "why_not", peers.why_not.__wrapped__)


@pytest.fixture
def stopped_clock(monkeypatch):
    """Ours takes 1 microsecond, and every peer 2."""
    monkeypatch.setattr(gemm, "gaussian", partial(results.gaussian, device=DEVICE))
    monkeypatch.setattr(gemm, "copies_past_cache", lambda nbytes: 2)
    monkeypatch.setattr(gemm, "copy_bytes_per_microsecond", lambda: 1.0)
    monkeypatch.setattr(gemm, "median_microseconds", lambda rivals: dict.fromkeys(rivals, 2.0) | {OURS: 1.0})
    monkeypatch.setattr(peers, "can_run", lambda name, device: name == DEEPGEMM)


def test_a_peer_is_left_out_with_the_reason(monkeypatch, tmp_path, capsys):
    (tmp_path / "deep_gemm.py").write_text("raise OSError('built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_gemm", raising=False)
    monkeypatch.setitem(sys.modules, "humming", None)
    assert announce_peers(["quantize", "products", "untuned"], HOPPER) == {}
    missing, broken = capsys.readouterr().err.splitlines()
    assert missing.startswith("humming is not timed: it needs a working humming-kernels")
    assert broken.startswith("deepgemm is not timed") and "built for another torch" in broken
    assert peers.why_not(DEEPGEMM, Target("sm_100", "nvidia")) == "it needs Hopper"


def test_a_peer_that_runs_has_its_version_recorded(monkeypatch):
    monkeypatch.setitem(peers.PEERS, "torchao", peers.PEERS["torchao"]._replace(load=list, package="pytest"))
    assert announce_peers(["flux"], HOPPER) == {"pytest": pytest.__version__}


def test_triton_kernels_is_found_inside_vllm_without_importing_it(monkeypatch, tmp_path):
    if "vllm" in sys.modules or peers.why_not(TRITON_KERNELS, HOPPER) is None:
        pytest.skip("the real one is here")
    package = tmp_path / "vllm/third_party/triton_kernels"
    package.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("raise ImportError('built for another torch')")
    for name in ("__init__", "routing", "swiglu"):
        (package / f"{name}.py").touch()
    (package / "matmul_ogs.py").write_text("import triton_kernels.routing")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        matmul_ogs.load()
        assert sys.modules["triton_kernels.matmul_ogs"].__file__ == str(package / "matmul_ogs.py")
    finally:
        for name in [name for name in sys.modules if name.startswith("triton_kernels")]:
            del sys.modules[name]


@pytest.mark.usefixtures("stopped_clock")
@pytest.mark.parametrize("recipe", ["mxfp4_w4a16", "mxfp8_w8a16"])
def test_a_weight_only_mx_recipe_has_a_ratio_to_our_other_format(recipe):
    found = list(gemm.results(recipe, 128, 128, [4]))
    assert {each.peer: each.worst for each in speedups.speedups(found)} == {BF16: 2, NON_MX: 2}
    _, times, ratios = report.tables([], found)
    assert [column.header for column in ratios.columns] == ["recipe", "M", BF16, NON_MX]
    assert [*times.columns[2].cells] == [{"mxfp4_w4a16": "4.25", "mxfp8_w8a16": "8.25"}[recipe]]


@pytest.mark.usefixtures("stopped_clock")
def test_deepgemm_meets_block_fp8_where_4_divides_m_and_is_checked(monkeypatch):
    def fp8_gemm_nt(a, b, d, compiled_dims, disable_ue8m0_cast):
        x = a[0].float() * a[1].repeat_interleave(128, 1)
        w = b[0].float() * b[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
        d.copy_(factor * x @ w.T)

    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))
    monkeypatch.setattr(gemm, "ROWS", (1, 4))
    factor = 1
    means = speedups.group_speedups(list(gemm.untuned("fp8_w8a8_block", (128, 256))))
    assert [each.group for each in means if each.peer == DEEPGEMM] == ["untuned, fp8_w8a8_block, M=4"]
    factor = 2
    with pytest.raises(lowprec.LowprecError, match="deepgemm has a row error"):
        next(gemm.results("fp8_w8a8_block", 128, 256, [4]))


def test_the_rows_of_gate_and_up_take_turns():
    assert matmul_ogs._interleaved(torch.arange(6).view(1, 6, 1)).flatten().tolist() == [0, 3, 1, 4, 2, 5]
