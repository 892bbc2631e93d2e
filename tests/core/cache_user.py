"""Gets our kernels from Triton's cache: `python -m tests.core.cache_user race|damage|unusable`.

With a GPU it runs them. Without one it compiles them for Hopper, and their binaries stand for the results.
"""

import hashlib
import json
import logging.handlers
import sys
from pathlib import Path

import torch
import triton

import lowprec
from lowprec.backends.triton.quantize import amax, fp8
from lowprec.ops.quantization import checked_request, quantize_problem
from lowprec.platform import parse_target, real_target
from tests.helpers.support import DEVICE, assert_same_bytes, cpu_reference, raw
from tests.targets.offline import Driver

X = torch.linspace(-3, 9, 512, device=DEVICE).view(4, 128)
TARGET = real_target(X.device) if X.is_cuda else parse_target("sm_90")
LOG, BINARIES = logging.handlers.BufferingHandler(1000), []


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def fewer_warps(content):
    return json.dumps(json.loads(content) | {"num_warps": 1}).encode()


BINARY, METADATA, INDEX = "*.cubin" if TARGET.sm else "*.hsaco", "_quantize*.json", "__grp__*"
DAMAGES = {
    "a flipped bit": (BINARY, flipped),
    "half a binary": (BINARY, lambda content: content[: len(content) // 2]),
    "no binary": (BINARY, None),
    "other metadata": (METADATA, fewer_warps),
    "empty metadata": (METADATA, lambda content: b""),
    "an index that is no JSON": (INDEX, lambda content: b"\xff" * 9),
    "an index that is no object": (INDEX, lambda content: b"[]"),
}


def compile_only(kernel, grid):
    return lambda *arguments, **options: BINARIES.append(
        kernel.warmup(*arguments, grid=grid, **options).kernel
    )


def use(format="fp8_token"):
    """As a new process would, with nothing in memory. Returns a checksum, and what was logged."""
    for kernel in (fp8._quantize_fp8_kernel, amax._amax_kernel):
        kernel.device_caches.clear()
    BINARIES.clear()
    LOG.flush()
    q = fp8.plan(quantize_problem(TARGET, X, checked_request(X, format)))(X, None)
    if X.is_cuda:
        assert_same_bytes(q, cpu_reference(X, format))
    result = bytes(raw(q.data).tolist()) if X.is_cuda else b"".join(BINARIES)
    return hashlib.sha256(result).hexdigest(), [record.getMessage() for record in LOG.buffer]


def race(folder):
    print(flush=True)
    input()
    return [[use(format) for format in ("fp8_token", "fp8_tensor", "fp8_block")] for _ in range(2)]


def damage(folder):
    report = {"whole": [use(), use()]}
    for name, (pattern, change) in DAMAGES.items():
        (file,) = folder.glob(f"*/{pattern}")
        file.unlink() if change is None else file.write_bytes(change(file.read_bytes()))
        report[name] = [use(), use()]
    return report


def unusable(folder):
    try:
        use()
    except lowprec.LowprecError as error:
        folder.parent.unlink()
        return str(error), use()


if __name__ == "__main__":
    logging.getLogger("lowprec").addHandler(LOG)
    if not X.is_cuda:
        triton.JITFunction.__getitem__ = compile_only
        triton.runtime.driver.set_active(Driver(TARGET))
    scenario = {"race": race, "damage": damage, "unusable": unusable}[sys.argv[1]]
    print(json.dumps(scenario(Path(triton.knobs.cache.dir))))
