"""The tensor maps, parameters and decoding of `hopper`'s weight-only kernels, compiled for the CPU."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import lowprec
from lowprec.backends import known_answers
from lowprec.backends.nvidia.hopper.dense import HopperMM
from lowprec.backends.questions import known_answer
from lowprec.ops.gemm_problems import mm_problem
from tests.helpers.support import (
    BF16,
    DEVICE,
    assert_rows_close,
    exact_product,
    gaussian,
    needs_nvrtc,
    operands,
    uneven,
)
from tests.nvidia.hopper_facts import H100, WEIGHT_ONLY, every_mx_value

pytestmark = [
    pytest.mark.nvidia,
    needs_nvrtc,
    pytest.mark.skipif(DEVICE != "cpu" or not shutil.which("g++"), reason="needs g++, and no GPU"),
]
MACROS = ("ACTIVATION", "BFLOAT", "MULTICAST_B", "BLOCK_N", "BLOCK_K", "BIAS", "OUT")


class TensorMap(ctypes.Structure):
    _fields_ = [("words", ctypes.c_int64 * 8)]


def launch_on_cpu(library, ctas, maps, parameters):
    from lowprec.backends.nvidia.hopper.launch import Tensor

    def launch(*tensors):
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        encoded = [
            TensorMap((addresses[tensor], size, *shape, row_bytes, *box, swizzled))
            for tensor, (size, shape, row_bytes, box, swizzled) in maps.items()
        ]
        words = [addresses[each] if isinstance(each, Tensor) else each for each in parameters]
        library.gemm(*encoded, *map(ctypes.c_int64, words))
        assert ctypes.c_int.in_dll(library, "faults").value == 0

    return launch


@pytest.fixture(scope="module")
def compile_for_cpu(tmp_path_factory):
    gemm = pytest.importorskip("lowprec.backends.nvidia.hopper.gemm")
    folder = tmp_path_factory.mktemp("csrc")
    for sources in (Path(gemm.__file__).parent / "csrc", Path(__file__).parent / "on_cpu"):
        shutil.copytree(sources, folder, dirs_exist_ok=True)

    @functools.cache
    def compiled(name, *defines):
        library = folder / f"{name}.{compiled.cache_info().currsize}.so"
        options = ("-std=c++20", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", *defines)
        subprocess.run(["g++", *options, "-x", "c++", folder / name, "-o", library], check=True)
        return ctypes.CDLL(library)

    return lambda variant, _: compiled(variant.file, *(f"-D{name}={variant.macros[name]}" for name in MACROS))


@pytest.fixture
def multiply(compile_for_cpu, monkeypatch):
    from lowprec.backends.nvidia.hopper import gemm, tiles

    monkeypatch.setattr(gemm, "loaded", compile_for_cpu)
    monkeypatch.setattr(gemm, "Launch", launch_on_cpu)
    monkeypatch.setattr(gemm, "_resident_ctas", lambda *_: H100)
    monkeypatch.setattr(gemm, "choose_tile", lambda *_: tiles.Tile(64, 192, warpgroups_n=3, persistent=True))

    def multiply(a, w, bias=None, gate=None):
        with lowprec.testing.pretend("sm_90") as target:
            w = lowprec.prepare(w)
        problem = mm_problem(target, a, w, bias, BF16)._replace(gate=gate)
        assert HopperMM().why_not(problem, lowprec.settings()) == []
        assert known_answers.failure(HopperMM(), known_answer(HopperMM(), problem)) is None
        return HopperMM().plan(problem)(a, w, bias)

    return multiply


@pytest.mark.parametrize("recipe", [*WEIGHT_ONLY, "mxfp4_w4a8_token", "mxfp4_w4a4", "mxfp8_w8a8"])
def test_it_gives_the_product_of_ragged_shapes(recipe, multiply):
    shapes = ((3, 260, 1152), (1, 4, 128)) if recipe.startswith("mxfp8") else ((3, 272, 320), (1, 16, 64))
    for m, n, k in shapes:
        a, w = operands(recipe, uneven(m, k), uneven(n, k))
        bias = gaussian(n)
        assert_rows_close(multiply(a, w, bias), exact_product(a, w, bias))


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "mxfp4_w4a16"])
def test_a_tile_pairs_the_gate_with_up(recipe, multiply):
    for n in (16, 112):
        a, w = operands(recipe, uneven(3, 192), uneven(2 * n, 192))
        bias = gaussian(2 * n)
        gate, up = exact_product(a, w, bias).to(BF16).double().chunk(2, 1)
        assert_rows_close(multiply(a, w, bias, "silu"), torch.nn.functional.silu(gate) * up)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_every_mx_code_is_decoded_exactly_under_every_scale(format, multiply):
    x, w, expected = every_mx_value(format)
    torch.testing.assert_close(multiply(x, w).T, expected, rtol=0, atol=0, equal_nan=True)
