"""Install vLLM and lowprec into this Python's environment, to run the engine on a CPU.

python .ci/install_vllm.py VLLM_VERSION

vLLM publishes only a CUDA wheel on PyPI. It runs on any recent torch without its GPU libraries, which would
be most of the download. Triton's interpreter runs its model runner's kernels.
"""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH, TRITON = "torch==2.13.0", "triton==3.9.0"
FOR_GPUS = (
    "torch",
    "PyNv",
    "flashinfer",
    "apache-tvm",
    "tilelang",
    "nvidia",
    "nvtx",
    "fastsafe",
    "instanttensor",
    "quack",
    "tokenspeed",
    "humming",
)


def install(*arguments: str) -> None:
    # Compiling every module takes longer than importing the few that run.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, *arguments], check=True)


def main(version: str) -> None:
    install("--no-deps", f"vllm=={version}", TRITON)
    required = [each for each in metadata.requires("vllm") or () if "extra ==" not in each]
    needed = [each for each in required if not each.startswith(FOR_GPUS)]
    install(*needed, TORCH, "pytest-xdist", "--editable", f"{ROOT}[peft,test]")


if __name__ == "__main__":
    main(sys.argv[1])
