"""A real vLLM engine, on this machine's GPU or on its CPU. `make test-vllm` builds the environment."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

import lowprec

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]

# vLLM would send usage statistics, and find its address by aiming a socket at a public one.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# One process, so that a test can look into the model. Ranks get its functions pickled.
_ENGINE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
# With no visible device, vLLM leaves Triton on for the interpreter.
_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="package", autouse=True)
def _vllm_environment(tmp_path_factory):
    """Tests import vLLM only under this, since it reads some variables as it is imported."""
    folder = tmp_path_factory.mktemp("vllm")
    variables = _PRIVATE | _ENGINE | {"VLLM_CACHE_ROOT": str(folder), "VLLM_CONFIG_ROOT": str(folder)}
    if not torch.cuda.is_available():
        variables |= _ON_A_CPU
        distribution = folder / "cpu_kernels-0.dist-info"
        distribution.mkdir()
        (distribution / "METADATA").write_text("Name: cpu-kernels\nVersion: 0\n")
        (distribution / "entry_points.txt").write_text(
            f"[vllm.general_plugins]\ncpu_kernels = {__package__}.cpu_kernels:register\n"
        )
    paths = [str(folder), str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(folder)])
        for name, value in (variables | {"PYTHONPATH": os.pathsep.join(paths)}).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True)
def _flags_of_an_engine():
    """An engine sets a flag for its whole process."""
    yield
    if os.environ.pop("LOWPREC_CUDA_GRAPHS", None):
        lowprec.reload()
