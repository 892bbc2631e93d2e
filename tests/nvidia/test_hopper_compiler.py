"""NVRTC needs no GPU, so Hopper's kernels compile wherever torch was built for CUDA."""

import re
import subprocess
import sys
import time

import pytest

from lowprec.activations import Activation
from lowprec.backends.nvidia.hopper import grouped_tiles
from lowprec.backends.nvidia.hopper.tiles import choose_tile
from lowprec.interfaces import Cache, Sequences
from lowprec.ops.attention_problems import Options, attention_problem
from lowprec.ops.gemm_problems import mm_problem
from lowprec.platform import parse_target
from tests.helpers.paged import batch
from tests.helpers.support import BF16, FP16, gaussian, needs_nvrtc, operands, prepared
from tests.nvidia.hopper_facts import EXPERTS_RECIPES, H100, RECIPES, experts_problem
from tests.targets.hazards import disassemble, hazards_in

pytestmark = [pytest.mark.nvidia, needs_nvrtc]
PROBE = ("probe.cu", {"CLUSTER": 2})
REGISTERS = 2**16
A_FEW_WORDS = 32
MORE_SHAPES = ((64, 28672), (256, 4096), (256, 6144), (4096, 4096))


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return pytest.importorskip("lowprec.backends.nvidia.hopper.nvrtc")


def spilled_bytes(compiler, variant, instruction):
    """Of a kernel that must have the instruction, and none of the faults that WGMMA is prone to."""
    # Beside a driver, NVRTC has a cache of its own, and gives no report for what it finds there.
    code, report = compiler.compile_source(variant.file, variant.macros | {"FRESH": time.time_ns()})
    assembly = disassemble(code)
    assert hazards_in(assembly) == []
    assert instruction in assembly and "serialized" not in report
    # Unless an elected lane issues them, TMA loads and barriers' inits become slow loops over the lanes.
    assert not re.search(r"(UTMALDG|SYNCS\.EXCH)([^\n]*\n){1,4}[^\n]*BRA\.U\.ANY", assembly)
    # ptxas makes this illegal instruction of a cp.async that has an L2 policy and a partly uniform address.
    assert not re.search(r"LDGSTS[^\n]*desc\[UR\d*[13579]\]", assembly)
    # A warpgroup would wait for ever for registers that the block did not start with.
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    assert "USETMAXREG" not in assembly or registers == REGISTERS // (128 * variant.warpgroups) // 8 * 8
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("rows", "n"), [(16, 4096), *(pytest.param(*shape, marks=pytest.mark.slow) for shape in MORE_SHAPES)]
)
def test_gemms_compile_to_overlapping_matrix_instructions(recipe, rows, n, compiler):
    from lowprec.backends.nvidia.hopper.gemm import specialized

    dtype = FP16 if rows == 64 and not recipe.startswith("mx") else BF16
    a, w = operands(recipe, gaussian(1, 128, dtype=dtype), gaussian(128, 128))
    problem = mm_problem(parse_target("sm_90"), a, w, None, dtype)._replace(row_bucket=rows, n=n, k=4096)
    tile = choose_tile(problem, H100)
    spills = spilled_bytes(
        compiler, specialized(problem, tile), "HGMMA" if recipe.endswith("a16") else "QGMMA"
    )
    assert spills == 0 or not recipe.endswith("a16")


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "mxfp4_w4a16"])
def test_eight_rows_by_4_bit_weights_compile_to_mma_sync(recipe, compiler):
    from lowprec.backends.nvidia.hopper.gemm import specialized

    a, w = operands(recipe, gaussian(8, 128), gaussian(128, 128))
    problem = mm_problem(parse_target("sm_90"), a, w, None, BF16)._replace(n=4096, k=4096)
    assert spilled_bytes(compiler, specialized(problem, choose_tile(problem, H100)), "HMMA.16816") == 0


def test_w4a8_compiles_to_fp8_matrix_instructions(compiler):
    from lowprec.backends.nvidia.hopper.gemm import specialized

    a, w = operands("mxfp4_w4a8_token", gaussian(1, 128), gaussian(128, 128))
    problem = mm_problem(parse_target("sm_90"), a, prepared(w), None, BF16)
    problem = problem._replace(row_bucket=256, n=28672, k=4096)
    assert spilled_bytes(compiler, specialized(problem, choose_tile(problem, H100)), "QGMMA") == 0


def test_a_gate_spills_no_register_of_the_largest_tile(compiler):
    from lowprec.backends.nvidia.hopper.gemm import specialized

    a, w = operands("nvfp4_w4a16", gaussian(1, 128, dtype=BF16), gaussian(128, 128))
    problem = mm_problem(parse_target("sm_90"), a, w, None, BF16)._replace(
        row_bucket=4096, n=8192, gate="silu"
    )
    assert spilled_bytes(compiler, specialized(problem, choose_tile(problem, H100)), "HGMMA") == 0


@pytest.mark.parametrize("recipe", EXPERTS_RECIPES)
@pytest.mark.parametrize(
    "tokens", [16, *(pytest.param(count, marks=pytest.mark.slow) for count in (256, 4096))]
)
def test_grouped_gemms_compile_to_overlapping_matrix_instructions(recipe, tokens, compiler):
    from lowprec.backends.nvidia.hopper.grouped import specialized

    problem = experts_problem(recipe)._replace(
        experts=32, n=5760, row_bucket=4 * tokens, group_bucket=tokens // 4
    )
    variant = specialized(problem, grouped_tiles.choose_tile(problem), Activation("swiglu"))
    assert spilled_bytes(compiler, variant, "HGMMA" if recipe.endswith("a16") else "QGMMA") <= A_FEW_WORDS


def attention_variant(inputs, monkeypatch):
    from lowprec.backends.nvidia.hopper import paged, paged_calls

    variants = []
    monkeypatch.setattr(paged_calls, "loaded", lambda variant, device: variants.append(variant))
    monkeypatch.setattr(paged_calls, "Launch", lambda *_: lambda *tensors: None)
    monkeypatch.setattr("lowprec.backends.triton.attention.launches.launch", lambda *_, **named: None)
    cache = Cache(inputs.key_cache, inputs.value_cache, inputs.k_scale, inputs.v_scale)
    arguments = (inputs.query, cache, Sequences(inputs.block_tables, inputs.kv_lens, inputs.cu_query_lens))
    problem = attention_problem(parse_target("sm_90"), *arguments, Options(1.0, True, None))
    paged.HopperPaged(problem)(*arguments, 1.0)
    (variant,) = variants
    return variant


@pytest.mark.parametrize(
    "head_size", [128, *(pytest.param(size, marks=pytest.mark.slow) for size in (64, 256))]
)
def test_the_prefill_compiles_to_overlapping_matrix_instructions(head_size, compiler, monkeypatch):
    variant = attention_variant(batch([40], [20], head_size=head_size), monkeypatch)
    assert spilled_bytes(compiler, variant, "HGMMA") <= A_FEW_WORDS


@pytest.mark.parametrize(("head_size", "kv_len"), [(128, 600), (48, 40)])
def test_the_decode_compiles_to_mma_sync(head_size, kv_len, compiler, monkeypatch):
    variant = attention_variant(batch([kv_len], head_size=head_size), monkeypatch)
    assert spilled_bytes(compiler, variant, "HMMA.16816") == 0


def test_the_kernels_that_move_codes_compile(compiler):
    from lowprec.backends.nvidia.hopper import grouped, recoded

    for variant in (grouped.REORDER, recoded.RECODE):
        assert "PRMT" in disassemble(compiler.machine_code(variant.file, variant.macros))


def test_a_compile_error_carries_the_compilers_words(compiler):
    with pytest.raises(RuntimeError, match=r"probe\.cu.*NO_SUCH_SIZE"):
        compiler.machine_code("probe.cu", {"CLUSTER": "NO_SUCH_SIZE"})


def test_a_kernel_is_compiled_once(compiler, monkeypatch):
    code = compiler.machine_code(*PROBE)
    assert code != compiler.machine_code("probe.cu", {"CLUSTER": 3})
    monkeypatch.delattr(compiler, "compile_source")
    assert compiler.machine_code(*PROBE) == code


@pytest.mark.parametrize(
    "damage", [lambda kept: b"", lambda kept: kept[:-1], lambda kept: kept[:99] + kept[:98:-1]]
)
def test_a_damaged_file_is_compiled_again_and_mended(damage, compiler, tmp_path):
    code, (file,) = compiler.machine_code(*PROBE), (tmp_path / "lowprec").iterdir()
    file.write_bytes(damage(whole := file.read_bytes()))
    assert compiler.machine_code(*PROBE) == code and file.read_bytes() == whole


def test_a_folder_that_cannot_be_written_only_costs_time(compiler, tmp_path):
    (tmp_path / "lowprec").write_text("in the way")
    assert compiler.machine_code(*PROBE) == compiler.compile_source(*PROBE)[0]


@pytest.mark.slow
def test_two_processes_fill_one_empty_cache(compiler, tmp_path):
    program = (
        f"import {compiler.__name__} as c\nfor n in range(1, 9): c.machine_code('probe.cu', {{'CLUSTER': n}})"
    )
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    kept = [file.read_bytes() for file in (tmp_path / "lowprec").iterdir()]
    assert len(kept) == 8 and any(each.endswith(compiler.compile_source(*PROBE)[0]) for each in kept)
