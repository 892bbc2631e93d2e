"""The entry point of lowprec's plug-in for vLLM.

Every vLLM process imports it, whatever it serves. So it lies outside the package, and imports that only
when one of its methods is chosen.
"""

from typing import Any

METHOD = "lowprec"
_RECIPES = (
    "nvfp4_w4a16",
    "nvfp4_w4a4",
    "fp8_w8a16",
    "fp8_w8a8",
    "fp8_w8a8_tensor",
    "fp8_w8a8_block",
    "mxfp4_w4a16",
    "mxfp4_w4a8",
    "mxfp4_w4a8_token",
    "mxfp4_w4a4",
    "mxfp8_w8a16",
    "mxfp8_w8a8",
)
# The values of --quantization, each with the recipe that it applies to a 16-bit checkpoint.
METHODS: dict[str, str | None] = {METHOD: None} | {f"{METHOD}_{recipe}": recipe for recipe in _RECIPES}


def _register(method: str) -> None:
    from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

    @register_quantization_config(method)
    class Choice(QuantizationConfig):
        """It answers what vLLM asks of every method. Making one gives the real config."""

        def __new__(cls) -> Any:
            from lowprec.integrations.vllm.config import LowprecConfig

            return LowprecConfig(method, METHODS[method])

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return cls()

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(
            cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
        ) -> str | None:
            return method if user_quant == method else None


def register() -> None:
    for method in METHODS:
        _register(method)
