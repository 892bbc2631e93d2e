"""lowprec in diffusers. Importing this is enough to load what lowprec has saved."""

from packaging.version import Version

from lowprec.errors import UnsupportedError

try:
    import diffusers
except ImportError:
    raise UnsupportedError("This needs diffusers; install lowprec's diffusers extra.") from None

_OLDEST = "0.43"
if Version(diffusers.__version__).release < Version(_OLDEST).release:
    raise UnsupportedError(
        f"lowprec needs diffusers {_OLDEST} or later, and this is {diffusers.__version__}."
    )

from lowprec.integrations import transformers as text_encoders
from lowprec.integrations.diffusers import fusion, lora, registration, saving, single_file
from lowprec.integrations.diffusers.config import LowprecConfig

__all__ = ["LowprecConfig", "disable", "enable"]

for _part in (registration, saving, single_file, fusion, lora):
    _part.install()


def enable() -> None:
    """Until `disable`, other tools' FP8 and NVFP4 folders and ComfyUI's files stay packed as they load."""
    registration.enable()
    text_encoders.enable()


def disable() -> None:
    registration.disable()
    text_encoders.disable()
