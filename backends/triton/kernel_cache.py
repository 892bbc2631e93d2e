"""Guarding our kernels against a damaged entry in Triton's cache, which Triton would load as it is.

An entry that has compiled gets a seal: an empty file, named for the checksum of what will run.
"""

import glob
import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton

from lowprec.errors import UnsupportedError

_SEAL = "lowprec-seal-"
# What Triton raises when an entry's index or metadata is not the JSON that it wrote.
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, StopIteration)


def unusable(error: OSError) -> UnsupportedError:
    return UnsupportedError(
        f"Triton could not build a kernel in its cache, {triton.knobs.cache.dir} ({error}). Set "
        "TRITON_CACHE_DIR to a folder that can be written and has room."
    )


def _entry(compiled: Any) -> Path:
    return Path(triton.runtime.cache.get_cache_manager(compiled.hash).cache_dir)


def _seal(compiled: Any) -> Path:
    checksum = hashlib.sha256(compiled.kernel + repr(compiled.metadata).encode())
    return _entry(compiled) / (_SEAL + checksum.hexdigest())


def _sealed(compiled: Any) -> Any:
    # A full cache that is read-only is fine.
    with suppress(OSError):
        _seal(compiled).touch()
    return compiled


def _compile(source: Any, **options: Any) -> Any:
    """Without its index an entry counts as missing, and Triton writes each of its files anew."""
    entries, index = "*", glob.escape(f"__grp__{source.name}.json")
    with suppress(*_UNREADABLE):
        compiled = triton.compile(source, **options)
        seals = list(_entry(compiled).glob(f"{_SEAL}*"))
        if not seals or _seal(compiled) in seals:
            return compiled if seals else _sealed(compiled)
        entries = glob.escape(_entry(compiled).name)
    folder = Path(triton.knobs.cache.dir)
    for file in list(folder.glob(f"{entries}/{index}")):
        file.unlink(missing_ok=True)
    compiled = _sealed(triton.compile(source, **options))
    logging.getLogger("lowprec").warning("%s was damaged in %s, and was compiled again.", source.name, folder)
    return compiled


def guard(kernel: Any) -> None:
    """Check each variant of `kernel` as it is compiled or read. The interpreter has nothing to check."""
    compile_variant = getattr(type(kernel), "_do_compile", None)

    def checked(*arguments: Any, **options: Any) -> Any:
        # Triton sets this again for each new device. A remote cache is not ours to mend.
        if triton.knobs.cache.manager_class is None:
            kernel.compile = _compile
        return compile_variant(kernel, *arguments, **options)  # type: ignore[misc]

    if compile_variant is not None:
        kernel._do_compile = checked
    kernel.is_guarded = True
