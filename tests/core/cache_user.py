"""Gets our kernels from Triton's cache: `python -m tests.core.cache_user race|damage|unusable`.

With a GPU it runs them. Without one it compiles them for Hopper, and their binaries stand for the results.
"""

import hashlib
import json
import sys
from pathlib import Path

import torch
import triton

import lowprec
from lowprec.backends.triton.quantize import amax, fp8
from lowprec.ops.quantize_requests import checked_request, quantize_problem
from lowprec.platform import parse_target, real_target
from tests.helpers.support import DEVICE, assert_same_bytes, cpu_reference, raw
from tests.targets.offline import Driver

X = torch.linspace(-3, 9, 512, device=DEVICE).view(4, 128)
TARGET = real_target(X.device) if X.is_cuda else parse_target("sm_90")
BINARIES = []


def compile_only(kernel, grid):
    return lambda *arguments, **options: BINARIES.append(
        kernel.warmup(*arguments, grid=grid, **options).kernel
    )


def use(format="fp8_token"):
    """As a new process would, with nothing in memory. Returns a checksum."""
    for kernel in (fp8._quantize_fp8_kernel, amax._amax_kernel):
        kernel.device_caches.clear()
    BINARIES.clear()
    q = fp8.Fp8Quantizer(quantize_problem(TARGET, X, checked_request(X, format)))(X, None)
    if X.is_cuda:
        assert_same_bytes(q, cpu_reference(X, format))
    result = bytes(raw(q.data).tolist()) if X.is_cuda else b"".join(BINARIES)
    return hashlib.sha256(result).hexdigest()


def race(folder):
    print(flush=True)
    input()
    return [[use(format) for format in ("fp8_token", "fp8_tensor", "fp8_block")] for _ in range(2)]


def damage(folder):
    use()
    (metadata,) = folder.glob("*/_quantize*.json")
    metadata.write_bytes(b"")
    try:
        use()
    except lowprec.LowprecError as error:
        return str(error)


def unusable(folder):
    try:
        use()
    except lowprec.LowprecError as error:
        folder.parent.unlink()
        return str(error), use()


if __name__ == "__main__":
    if not X.is_cuda:
        triton.JITFunction.__getitem__ = compile_only
        triton.runtime.driver.set_active(Driver(TARGET))
    scenario = {"race": race, "damage": damage, "unusable": unusable}[sys.argv[1]]
    print(json.dumps(scenario(Path(triton.knobs.cache.dir))))
