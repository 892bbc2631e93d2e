"""The table of checkpoint dialects, by `quant_method`."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lowprec.checkpoints.dialects.base import Dialect, Unquantized
from lowprec.checkpoints.dialects.compressed_tensors import CompressedTensors
from lowprec.checkpoints.dialects.fbgemm import Fbgemm
from lowprec.checkpoints.dialects.fp8 import Fp8
from lowprec.checkpoints.dialects.modelopt import ModelOpt
from lowprec.checkpoints.dialects.mxfp4 import Mxfp4
from lowprec.checkpoints.dialects.quark import Quark
from lowprec.checkpoints.files import CONFIG, MODELOPT_CONFIG, OWN_MODULE, read_json
from lowprec.errors import ArgumentError

DIALECTS: dict[str, type[Dialect]] = {
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "modelopt_fp4": ModelOpt,
    "modelopt_mixed": ModelOpt,
    "fp8": Fp8,
    "fbgemm_fp8": Fbgemm,
    "mxfp4": Mxfp4,
    "quark": Quark,
}
_FIELD = "quantization_config"


def _validated(kind: type[Dialect], section: Any, file: Path, field: str) -> Dialect:
    try:
        return kind.model_validate(section)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, (field, *fault["loc"])))
        cause = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            raise ArgumentError(f"{file}: {place} is missing.") from None
        value = "" if fault["type"] == "value_error" else f" is {fault['input']!r:.80}"
        raise ArgumentError(f"{file}: {place}{value}, which lowprec cannot load: {cause}.") from None


def _section(config: dict[str, Any]) -> Any:
    nested = config.get("text_config")
    inner = nested.get(_FIELD) if isinstance(nested, dict) else None
    return config.get(_FIELD) or config.get("compression_config") or inner


def declares_quantization(folder: Path, config: dict[str, Any]) -> bool:
    """In any tool's format, whether or not lowprec reads it."""
    return bool(_section(config)) or (folder / MODELOPT_CONFIG).is_file()


def _modelopts_own(folder: Path) -> Dialect:
    file = folder / MODELOPT_CONFIG
    return _validated(ModelOpt, read_json(file).get("quantization"), file, "quantization")


def dialect_of(folder: Path, config: dict[str, Any]) -> Dialect:
    file = folder / CONFIG
    if config.get("model_type") == OWN_MODULE:
        raise ArgumentError(f"{folder} holds a module that is not from transformers; use lowprec.load_into.")
    section = _section(config)
    if not section:
        return _modelopts_own(folder) if (folder / MODELOPT_CONFIG).is_file() else Unquantized()
    if not isinstance(section, dict):
        raise ArgumentError(f"{file}: {_FIELD} must be an object, not {section!r:.80}.")
    method = section.get("quant_method") or ("modelopt" if "quant_algo" in section else None)
    if not isinstance(method, str) or method not in DIALECTS:
        raise ArgumentError(
            f"{file}: {_FIELD}.quant_method is {method!r}, but lowprec reads {', '.join(DIALECTS)}."
        )
    if DIALECTS[method] is ModelOpt and "quant_algo" not in section:
        if "quantization" in section:
            return _validated(ModelOpt, section["quantization"], file, f"{_FIELD}.quantization")
        if (folder / MODELOPT_CONFIG).is_file():
            return _modelopts_own(folder)
    return _validated(DIALECTS[method], section, file, _FIELD)
