"""lowprec's entries in diffusers' tables of quantizers, for which it has no function."""

from collections.abc import Callable
from typing import Any

from diffusers.pipelines import pipeline_utils
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING as CONFIGS
from diffusers.quantizers.auto import AUTO_QUANTIZER_MAPPING as QUANTIZERS

from lowprec.checkpoints.dialects import DIALECTS
from lowprec.integrations.diffusers.config import LowprecConfig, Method, StoredConfig
from lowprec.integrations.diffusers.quantizer import LowprecQuantizer
from lowprec.integrations.diffusers.wrapping import wrap

_replaced: dict[str, Any] = {}  # diffusers' own entries, while ours are in their place


class _OtherToolsConfig(StoredConfig):
    @classmethod
    def from_dict(cls, config_dict: dict[str, Any]) -> Any:
        """diffusers' own "modelopt" is a model's training state, which only ModelOpt reads."""
        own = _replaced[config_dict["quant_method"]]
        return (
            own.from_dict(config_dict) if own and "quant_type" in config_dict else StoredConfig(config_dict)
        )


def is_enabled() -> bool:
    return bool(_replaced)


def enable() -> None:
    for method in DIALECTS.keys() - _replaced.keys():
        _replaced[method] = CONFIGS.get(method)
        CONFIGS[method] = _OtherToolsConfig


def disable() -> None:
    while _replaced:
        method, own = _replaced.popitem()
        if own is None:
            del CONFIGS[method]
        else:
            CONFIGS[method] = own


def _check_components(original: Callable[..., None], components: Any, config: Any) -> None:
    if isinstance(config, LowprecConfig):
        config.check_components(components)
    original(components, config)


def install() -> None:
    CONFIGS[Method.LOWPREC.value] = LowprecConfig
    QUANTIZERS[Method.LOWPREC.value] = LowprecQuantizer
    wrap(pipeline_utils, "_maybe_warn_for_wrong_component_in_quant_config", _check_components)
