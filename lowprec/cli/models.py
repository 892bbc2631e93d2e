"""Getting the models that commands are given."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints import file_roles
from lowprec.checkpoints.dialects import declares_quantization
from lowprec.checkpoints.files import (
    CONFIG,
    MODELOPT_CONFIG,
    Tensors,
    read_config,
    require,
    weight_files,
)
from lowprec.checkpoints.hub import local_folder
from lowprec.checkpoints.skeleton import skeleton
from lowprec.errors import ArgumentError, LowprecError
from lowprec.evaluation import inputs
from lowprec.nn.layer import QuantizedLayer


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives a quiet transformers, and turns its errors into ours."""
    transformers = require("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (torch.OutOfMemoryError, LowprecError):
        raise
    except Exception as error:
        # transformers, its hub client and safetensors each raise classes of their own.
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"Cannot load {name}: {cause}") from error


def _load(kind: str, name: str, **options: Any) -> Any:
    with _loading(name) as transformers:
        source = local_folder(name) or name
        return getattr(transformers, kind).from_pretrained(source, trust_remote_code=False, **options)


def config_folder(name: str) -> Path:
    """The model's folder, or the hub's snapshot with its configs."""
    if folder := local_folder(name):
        return folder
    with _loading(name) as transformers:
        # Older ModelOpt says in this file alone that a model is quantized.
        with suppress(OSError):
            transformers.utils.cached_file(name, MODELOPT_CONFIG)
        return Path(transformers.utils.cached_file(name, CONFIG)).parent


def is_quantized(name: str) -> bool:
    folder = config_folder(name)
    return declares_quantization(folder, read_config(folder))


def config_of(name: str) -> Any:
    read_config(config_folder(name))  # its limits come before transformers' loops
    return _load("AutoConfig", name)


def _own_class(config: Any) -> Any:
    """The class that saved the model. An Auto class might take only one tower of it."""
    transformers = require("transformers")
    known = (getattr(transformers, str(name), None) for name in config.architectures or ())
    return next((kind for kind in known if hasattr(kind, "can_generate")), None)


def original(name: str, device: torch.device, to_save: bool = False) -> Any:
    """The whole model, in its own architecture."""
    kind = _own_class(config_of(name))
    if kind and (folder := local_folder(name)) and weight_files(folder):
        # Its limits come first, since transformers allocates whatever the config describes.
        skeleton(folder, read_config(folder), None, len(Tensors(folder).entries))
    model, loading = _load(
        kind.__name__ if kind else "AutoModelForCausalLM", name, dtype="auto", output_loading_info=True
    )
    if missing := sorted(loading["missing_keys"]):
        raise ArgumentError(
            f"{name} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}."
        )
    unused = sorted(loading["unexpected_keys"])
    if unused and to_save and not weight_files(config_folder(name)):
        raise ArgumentError(
            f"{name} has tensors that transformers does not load, such as {unused[0]}, and only those in "
            "safetensors files can be carried over; convert it first."
        )
    return model.to(device).eval()


def input_kind(name: str) -> str | None:
    """What the model reads, or None for a causal language model, which reads one long text."""
    config = config_of(name)
    kind = _own_class(config)
    if not kind or (kind.can_generate() and not config.is_encoder_decoder):
        return None
    if kind.main_input_name not in inputs.KINDS:
        raise ArgumentError(
            f"{name} takes {kind.main_input_name}, which the commands cannot read from files; call "
            "lowprec.compare or lowprec.quantize_model with your own batches."
        )
    return inputs.KINDS[kind.main_input_name]


def other_towers(model: Any) -> list[str]:
    """The layers of a multimodal decoder that are outside its language model. No text calibrates them."""
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return []
    inside = {*model.get_decoder().modules(), model.get_output_embeddings()}
    towers: list[str] = []
    for name, module in model.named_modules():
        is_new = not any(name.startswith(f"{tower}.") for tower in towers)
        parts = list(module.modules())
        if is_new and inside.isdisjoint(parts) and any(isinstance(each, torch.nn.Linear) for each in parts):
            towers.append(name)
    return towers


def tokenizer_of(name: str) -> Any:
    """transformers makes up an empty tokenizer for a folder that has none."""
    folder = local_folder(name)
    if folder and not any(file.name in file_roles.TOKENIZER for file in folder.iterdir()):
        raise ArgumentError(f"{name} has no tokenizer.")
    return _load("AutoTokenizer", name)


def processor_of(name: str, kind: str) -> Any:
    if kind == inputs.TEXT:
        return tokenizer_of(name)
    return _load("AutoImageProcessor" if kind == inputs.IMAGE else "AutoFeatureExtractor", name)


def check_quantized(model: torch.nn.Module, name: str, recipe: str) -> None:
    if not any(isinstance(module, QuantizedLayer) for module in model.modules()):
        raise ArgumentError(f"{name} has no layer that {recipe} can quantize.")
