"""lowprec in transformers. Once this is imported, `from_pretrained` reads what lowprec has saved."""

import functools
from pathlib import Path
from typing import Any, ClassVar

from lowprec.checkpoints.dialects import DIALECTS, dialect_of
from lowprec.checkpoints.dialects.compressed_tensors import PRODUCER, CompressedTensors
from lowprec.checkpoints.dialects.mxfp4 import Mxfp4
from lowprec.checkpoints.host import require_transformers
from lowprec.errors import ArgumentError

require_transformers()

from transformers import PreTrainedConfig  # noqa: E402
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as _TABLE  # noqa: E402

import lowprec.checkpoints.pretrained.quantizer  # noqa: E402, F401  (it registers itself)
from lowprec.checkpoints.pretrained.config import LowprecConfig, StoredConfig  # noqa: E402

__all__ = ["LowprecConfig", "disable", "enable"]

_FIELD = "quantization_config"
_WRITTEN_BY_US = {CompressedTensors.title, Mxfp4.title}


def _is_readable(section: dict[str, Any]) -> bool:
    try:
        dialect_of(Path(), {"quantization_config": section})
    except ArgumentError:
        return False
    return True


class _Switch:
    """In transformers' table of configs, it takes our checkpoints and leaves the rest to the old entry."""

    takes_all: ClassVar[bool] = False

    def __init__(self, old: Any) -> None:
        self.old = old

    def from_dict(self, section: dict[str, Any]) -> Any:
        if self.old is None or self.takes(section):
            return StoredConfig(section)
        return self.old.from_dict(section)

    @classmethod
    def takes(cls, section: dict[str, Any]) -> bool:
        return section.get("producer") == PRODUCER or (cls.takes_all and _is_readable(section))


def _keep_stored_sections() -> None:
    """Auto classes and pipelines let `quantization_config=None` erase the checkpoint's own section.

    The codes would then load as weights, with no error. transformers has no hook that runs in time.
    """
    original = vars(PreTrainedConfig)["from_dict"].__func__

    @functools.wraps(original)
    def from_dict(cls: type, config_dict: dict[str, Any], **options: Any) -> Any:
        section = config_dict.get(_FIELD)
        if options.get(_FIELD) is None and isinstance(section, dict) and _Switch.takes(section):
            options.pop(_FIELD, None)
        return original(cls, config_dict, **options)

    PreTrainedConfig.from_dict = classmethod(from_dict)  # type: ignore[arg-type]


def _take_over(method: str) -> None:
    if not isinstance(old := _TABLE.get(method), _Switch):
        _TABLE[method] = _Switch(old)


def enable() -> None:
    """Until `disable`, `from_pretrained` keeps other tools' checkpoints packed, on lowprec's kernels."""
    _Switch.takes_all = True
    for method in DIALECTS:
        _take_over(method)


def disable() -> None:
    """Give other tools' checkpoints back to transformers. Models that are loaded stay as they are."""
    _Switch.takes_all = False
    for method in DIALECTS.keys() - _WRITTEN_BY_US:
        if isinstance(switch := _TABLE.get(method), _Switch):
            _TABLE[method] = switch.old
            if switch.old is None:
                del _TABLE[method]


for _method in _WRITTEN_BY_US:
    _take_over(_method)
_keep_stored_sections()
