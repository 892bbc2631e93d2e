"""The adapter against AITER's own source. Put a clone of it on PYTHONPATH; `-s` shows the errors."""

import ast
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lowprec
from lowprec.backends.amd.aiter import package
from tests.amd.support import BATCHED, kernels, quantized
from tests.helpers import paged
from tests.helpers.fused_experts import layer
from tests.helpers.support import FP16, ROW_ERROR, gaussian, needs_triton, operands, triton_version, uneven

MISSING = package.not_installed()
SOURCE = None if MISSING else Path(importlib.util.find_spec("aiter").origin).parent
pytestmark = [
    pytest.mark.amd,
    pytest.mark.skipif(bool(MISSING), reason="needs AITER's source on the import path"),
]
FILES = {
    "per_tensor_quant_hip": "quant.py",
    "per_token_quant_hip": "quant.py",
    "per_group_quant_hip": "quant.py",
    "gemm_a8w8": "gemm_op_a8w8.py",
    "gemm_a8w8_bpreshuffle": "gemm_op_a8w8.py",
    "gemm_a8w8_blockscale": "gemm_op_a8w8.py",
    "flash_attn_varlen_func": "mha.py",
    "paged_attention_v1": "attention.py",
    "fused_moe": "../fused_moe.py",
    "gemm_afp4wfp4": "triton/gemm/basic/gemm_afp4wfp4.py",
    BATCHED: f"triton/gemm/batched/{BATCHED}.py",
}


@needs_triton
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_aiters_own_triton_kernels_give_the_exact_products(chip):
    if triton_version() < (3, 8):
        pytest.skip("older interpreters cannot run AITER's kernels")
    variables = {"AITER_TRITON_ONLY": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [sys.executable, "-m", "tests.amd.real_aiter", chip],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    errors = json.loads(run.stdout.splitlines()[-1])
    print(chip, {name: f"{error:.1e}" for name, error in errors.items()})
    assert len(errors) == (7 if chip == "gfx950" else 5) and all(
        error < ROW_ERROR[FP16] for error in errors.values()
    ), errors


def parameters(kernel):
    """The real function's parameters, and those of them that have no default."""
    module = ast.parse((SOURCE / "ops" / FILES[kernel]).read_text())
    arguments = [node.args for node in module.body if getattr(node, "name", None) == kernel][-1]
    names = [argument.arg for argument in arguments.args]
    return names, names[: len(names) - len(arguments.defaults)]


def test_every_call_of_the_adapter_binds_to_the_real_signature(aiter, become):
    x = uneven(2, 256)
    for format in ("fp8_tensor", "fp8_token", "fp8_group"):
        lowprec.quantize(x, format)
    for recipe in ("fp8_w8a8", "fp8_w8a8_block"):
        a, w = operands(recipe, x, uneven(256, 256))
        for form in (w, lowprec.prepare(w)):
            lowprec.scaled_mm(a, form, gaussian(256))
    lowprec.linear(x[None], quantized(uneven(1, 16, 256), "fp8_tensor"), activations="fp8_group")
    for query_lens in (None, [2]):
        paged.batch([5], query_lens).run()
    lowprec.moe(**layer("fp8_w8a8"))
    become("gfx950")
    mxfp4 = quantized(x, "mxfp4")
    lowprec.scaled_mm(mxfp4, mxfp4)
    assert kernels(aiter) == set(FILES)
    signatures = {kernel: parameters(kernel) for kernel in FILES}
    for kernel, positional, arguments in aiter.calls:
        names, required = signatures[kernel]
        assert positional == names[: len(positional)], kernel
        assert set(required) <= set(arguments) <= set(names), kernel
