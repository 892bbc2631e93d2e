"""Getting the models that commands are given."""

from pathlib import Path
from typing import Any

import torch

import lowprec
from lowprec.checkpoints.dialects import MODELOPT_FILE, dialect_of
from lowprec.checkpoints.dialects.base import Unquantized
from lowprec.checkpoints.files import CONFIG, local_folder, needed, read_json
from lowprec.errors import ArgumentError
from lowprec.log import log


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _load(kind: str, name: str, **options: Any) -> Any:
    transformers = needed("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = local_folder(name) or name
    try:
        return getattr(transformers, kind).from_pretrained(source, trust_remote_code=False, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # transformers, its hub client and safetensors each raise classes of their own.
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"Cannot load {name} as a causal language model: {cause}") from error


def original(name: str, device: torch.device) -> Any:
    model, loading = _load("AutoModelForCausalLM", name, dtype="auto", output_loading_info=True)
    if missing := sorted(loading["missing_keys"]):
        raise ArgumentError(
            f"{name} lacks {len(missing)} weights of a causal language model, such as {missing[0]}."
        )
    if unused := sorted(loading["unexpected_keys"]):
        log.warning(
            "%s leaves out %d tensors of %s, such as %s.", type(model).__name__, len(unused), name, unused[0]
        )
    return model.to(device).eval()


def is_quantized(name: str) -> bool:
    if (file := Path(name) / CONFIG).is_file():
        return not isinstance(dialect_of(file.parent, read_json(file)), Unquantized)
    if getattr(_load("AutoConfig", name), "quantization_config", None):
        return True
    # Older ModelOpt says so in this file alone, and transformers would take its codes for weights.
    try:
        return bool(needed("transformers.utils").cached_file(name, MODELOPT_FILE))
    except OSError:
        return False


def config_of(name: str) -> Any:
    config = _load("AutoConfig", name)
    if any(each.endswith("ForMaskedLM") for each in config.architectures or ()):
        raise ArgumentError(f"{name} is a masked language model, and a causal one is needed.")
    return config


def has_tokenizer(name: str) -> bool:
    """transformers makes up an empty tokenizer for a folder that has none."""
    return not Path(name).is_dir() or any(
        file.name.startswith(("tokenizer", "vocab", "spiece")) for file in Path(name).iterdir()
    )


def tokenizer_of(name: str) -> Any:
    if not has_tokenizer(name):
        raise ArgumentError(f"{name} has no tokenizer.")
    return _load("AutoTokenizer", name)


def check_quantized(model: torch.nn.Module, name: str, recipe: str) -> None:
    if not any(isinstance(module, lowprec.nn.Linear) for module in model.modules()):
        raise ArgumentError(f"{name} has no layer that {recipe} can quantize.")
