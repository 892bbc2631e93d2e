"""lowprec in vLLM. The entry point, in lowprec_vllm.py, imports this when `--quantization` asks for it.

vLLM builds the model, and cuts and joins its weights. lowprec reads each quantized layer on the way from the
checkpoint to vLLM's loaders, and then runs it.
"""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from lowprec.errors import UnsupportedError

VERSIONS = SpecifierSet(">=0.35,<0.37")

try:
    _installed = metadata.version("vllm")
except metadata.PackageNotFoundError:
    raise UnsupportedError("This needs vLLM; install lowprec's vllm extra.") from None
if Version(_installed).base_version not in VERSIONS:
    raise UnsupportedError(f"lowprec works with vllm{VERSIONS}, and {_installed} is installed.")
