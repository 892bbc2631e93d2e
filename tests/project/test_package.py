from tests.helpers.processes import python


def test_importing_starts_no_gpu_and_loads_no_kernel_library():
    heavy = "{'triton', 'transformers', 'flashinfer', 'aiter', 'torch._dynamo'}"
    result = python(
        "-c", f"import lowprec, sys, torch; print({heavy} & set(sys.modules), torch.cuda.is_initialized())"
    )
    assert result.stdout.split() == ["set()", "False"], result.stderr


def test_the_main_job_runs_without_triton():
    result = python(
        "-c",
        "import sys; sys.modules['triton'] = None; import lowprec, torch;"
        "model = lowprec.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8)), 'nvfp4_w4a4');"
        "print(*model(torch.ones(3, 32)).shape)",
    )
    assert result.stdout.split() == ["3", "8"], result.stderr


def test_a_bad_flag_ends_the_command_with_one_line():
    result = python("-m", "lowprec", "info", VLLM_ROCM_USE_AITER="enabled")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "VLLM_ROCM_USE_AITER cannot be 'enabled'" in result.stderr
