"""The flags and their spellings. A field's name is its variable in lower case."""

import os
import re
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from lowprec.errors import FlagError, LowprecWarning, suggest

AUTO = "auto"
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
BACKEND_NAME = re.compile(r"[a-z][a-z0-9_-]*")


def _stripped(text: str) -> str:
    """The text less the whitespace and quotes that shells and .env files leave."""
    return re.sub(r"""^[\s"']+|[\s"']+$""", "", text)


def _bare(text: str) -> str:
    return _stripped(text).lower()


def _boolean(value: object) -> bool:
    word = str(value).lower()
    if word not in _ON + _OFF:
        raise ValueError("use 1/0, true/false, yes/no or on/off")
    return word in _ON


def _auto_or_boolean(value: object) -> str:
    word = str(value).lower()
    if word not in (AUTO, *_ON, *_OFF):
        raise ValueError("use auto, on or off")
    if word == AUTO:
        return AUTO
    return "on" if word in _ON else "off"


def _items(value: object) -> list[str]:
    parts = value if isinstance(value, list | tuple | set | frozenset) else str(value).split(",")
    return [item for part in parts if (item := _bare(str(part)))]


def _backend_names(value: object) -> tuple[str, ...]:
    names = _items(value)
    if not all(BACKEND_NAME.fullmatch(name) for name in names):
        raise ValueError("use backend names with commas between them, as in torch,triton")
    return tuple(names)


def _forced_backends(value: object) -> dict[str, str]:
    forced: dict[str, str] = {}
    for item in _items(value):
        scope, equals, name = (_bare(part) for part in item.rpartition("="))
        if not BACKEND_NAME.fullmatch(name) or (equals and not scope):
            raise ValueError("use a backend's name, or pairs as in quantize=triton,nvfp4=reference")
        if forced.setdefault(scope, name) != name:
            raise ValueError(f"it names two backends for {scope or 'everything'}; keep one")
    return forced


def _backend_flag(value: object) -> str:
    pairs = _forced_backends(value).items()
    return ",".join(f"{scope}={name}" if scope else name for scope, name in pairs) or AUTO


def _switch_or_path(value: object) -> str:
    text = str(value) if isinstance(value, bool | int | os.PathLike) else value
    if not isinstance(text, str) or not text.isprintable():
        raise ValueError("use auto, off, or the path of a folder or a .json file")
    return _stripped(text) or AUTO


Switch = Annotated[bool, BeforeValidator(_boolean)]


class Settings(BaseSettings):
    """One validated, unchanging value for every flag."""

    model_config = SettingsConfigDict(frozen=True, case_sensitive=True, alias_generator=str.upper)

    lowprec_backend: Annotated[str, BeforeValidator(_backend_flag)] = AUTO
    lowprec_cuda_graphs: Switch = False
    lowprec_disabled_backends: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_backend_names)] = ()
    lowprec_spark_fence: Annotated[Literal["auto", "on", "off"], BeforeValidator(_auto_or_boolean)] = "auto"
    lowprec_tuning: Annotated[str, BeforeValidator(_switch_or_path)] = AUTO
    vllm_rocm_use_aiter: Switch = False
    vllm_rocm_use_aiter_linear: Switch = True
    vllm_rocm_use_aiter_mha: Switch = True
    vllm_rocm_use_aiter_fp8bmm: Switch = True
    vllm_rocm_use_aiter_moe: Switch = True
    vllm_rocm_fp8_padding: Switch = True
    vllm_rocm_moe_padding: Switch = True
    vllm_rocm_fp8_mfma_page_attn: Switch = False

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, values: dict[str, Any]) -> dict[str, Any]:
        bare = {name: _stripped(value) if isinstance(value, str) else value for name, value in values.items()}
        return {name: value for name, value in bare.items() if value is not None and value != ""}


def forced_backends(settings: Settings) -> dict[str, str]:
    """LOWPREC_BACKEND as {operation or format: backend}. The key "" covers everything else."""
    return _forced_backends(settings.lowprec_backend)


def forced_backend(settings: Settings, operation: str, format: object) -> str | None:
    """The backend that LOWPREC_BACKEND names for a call: by its operation, else its format, else for all."""
    forced = forced_backends(settings)
    name = forced.get(operation) or forced.get(str(format)) or forced.get("", AUTO)
    return None if name == AUTO else name


def tuning_path(settings: Settings) -> Path | None:
    """The folder or the file that LOWPREC_TUNING means. None if it is off."""
    word = settings.lowprec_tuning.lower()
    if word in _OFF:
        return None
    usual = os.path.join(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "lowprec")
    return Path(os.path.expanduser(usual if word in (AUTO, *_ON) else settings.lowprec_tuning))


def _validated(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**{name.upper(): value for name, value in values.items()})
    except ValidationError as error:
        faults = [
            f"{fault['loc'][0]} cannot be {fault['input']!r}: " + fault["msg"].removeprefix("Value error, ")
            for fault in error.errors()
        ]
        raise FlagError("; ".join(faults) + ".") from None


def from_environment() -> Settings:
    ours = [name.upper() for name in Settings.model_fields]
    for name in list(os.environ):
        if name not in ours and (name.upper().startswith("LOWPREC_") or name.upper() in ours):
            message = f"{name} is not a lowprec flag and is ignored: {suggest(name.upper(), ours)}"
            warnings.warn(message, LowprecWarning, stacklevel=2)
    return _validated({})


def replaced(settings: Settings, values: dict[str, Any]) -> Settings:
    """`settings` with some fields changed, validated as variables would be."""
    for name in values:
        if name not in Settings.model_fields:
            raise FlagError(f"{name!r} is not a lowprec flag: {suggest(name.lower(), Settings.model_fields)}")
    return _validated(settings.model_dump() | values)
