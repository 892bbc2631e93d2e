"""CUDA C++ to machine code through NVRTC, which torch brings. The result is kept on disk."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import triton
from cuda.bindings import nvrtc

_SOURCES = resources.files(__package__).joinpath("csrc")
_HEADERS = sorted(file.name for file in _SOURCES.iterdir() if file.name.endswith(".cuh"))
_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--ptxas-options=--verbose")
_DIGEST_BYTES = 32


def checked(result: tuple[Any, ...]) -> Any:
    """What a call to the driver or to NVRTC gave, after its status."""
    if result[0]:
        raise RuntimeError(f"CUDA error {result[0].name} in a kernel of the hopper backend.")
    return result[-1]


def _read(name: str) -> bytes:
    return _SOURCES.joinpath(name).read_bytes()


def _source(name: str, macros: Mapping[str, object]) -> bytes:
    return "".join(f"#define {macro} {value}\n" for macro, value in macros.items()).encode() + _read(name)


def compile_source(name: str, macros: Mapping[str, object]) -> tuple[bytes, str]:
    """The machine code of one of the .cu files in csrc/, and the compiler's report. It needs no GPU."""
    headers = (
        len(_HEADERS),
        [_read(header) for header in _HEADERS],
        [header.encode() for header in _HEADERS],
    )
    program = checked(nvrtc.nvrtcCreateProgram(_source(name, macros), name.encode(), *headers))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), list(_OPTIONS))
        report = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, report))
        if failed:
            raise RuntimeError(f"NVRTC could not compile {name}: {report.decode()}")
        code = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), report.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _keep(path: Path, content: bytes) -> None:
    """Other processes see the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(content)
        os.replace(Path(folder, path.name), path)


def machine_code(name: str, macros: Mapping[str, object]) -> bytes:
    """From Triton's cache folder if it is there and whole. A folder that fails only costs time."""
    parts = (_source(name, macros), *map(_read, _HEADERS), *_OPTIONS, repr(nvrtc.nvrtcVersion()).encode())
    key = hashlib.sha256(b"\0".join(parts))
    path = Path(triton.knobs.cache.dir, "lowprec", key.hexdigest())

    def seal(code: bytes) -> bytes:
        return hashlib.sha256(key.digest() + code).digest()

    with contextlib.suppress(OSError):
        kept = path.read_bytes()
        if kept[:_DIGEST_BYTES] == seal(kept[_DIGEST_BYTES:]):
            return kept[_DIGEST_BYTES:]
    code, _ = compile_source(name, macros)
    with contextlib.suppress(OSError):
        _keep(path, seal(code) + code)
    return code
