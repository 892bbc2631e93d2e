"""What a model's source holds beside the weights that were loaded: other files, and unused tensors."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from lowprec.checkpoints import file_roles, renaming
from lowprec.checkpoints.dialects import declares_quantization
from lowprec.checkpoints.files import CONFIG, Tensors, read_json, require, weight_files
from lowprec.checkpoints.skeleton import architecture_of, is_computed
from lowprec.errors import ArgumentError
from lowprec.log import log

# The attribute of a model that has the folder of its weights. A hub name lacks the revision and subfolder.
READ_FROM = "_lowprec_read_from"
_WAY_OUT = "To save the model without what its source holds, set model.config.name_or_path = ''."


def _cached(name: str, read_from: str | None) -> tuple[Path, Path] | None:
    """The hub's snapshot, and the model's folder in it."""
    for snapshot in (Path(read_from), *Path(read_from).parents) if read_from else ():
        if snapshot.parent.match(f"models--{name.replace('/', '--')}/snapshots"):
            return snapshot, Path(str(read_from))
    try:
        config = require("huggingface_hub").try_to_load_from_cache(name, CONFIG)
    except ValueError:  # no hub name, but a folder that is gone
        return None
    return (Path(config).parent, Path(config).parent) if isinstance(config, str) else None


def _snapshot(name: str, read_from: str | None) -> Path | None:
    """The hub's cached copy, completed with the files that `from_pretrained` had no use for."""
    hub = require("huggingface_hub")
    if (cached := _cached(name, read_from)) is None:
        return None
    snapshot, folder = cached
    if hub.constants.HF_HUB_OFFLINE:
        log.warning("The hub is offline, so only the cached files of %s are carried over.", name)
        return folder
    unwanted = [*file_roles.CHECKPOINT.globs, *file_roles.OTHER_WEIGHTS.globs]
    unwanted += [f"{glob}/*" for glob in file_roles.OTHER_WEIGHTS_FOLDERS.globs]
    wanted = {}
    if folder != snapshot:
        subfolder = folder.relative_to(snapshot).as_posix()
        wanted = {"allow_patterns": f"{subfolder}/*"}
        unwanted = [f"{subfolder}/{glob}" for glob in unwanted]
    try:
        hub.snapshot_download(name, revision=snapshot.name, ignore_patterns=unwanted, **wanted)
    except Exception as error:
        # The hub's client and its HTTP library each raise classes of their own.
        raise ArgumentError(
            f"Cannot fetch the licence, processor and other files of {name}: {error}. To carry over only "
            "those in the cache, set HF_HUB_OFFLINE=1."
        ) from error
    return folder


def source_of(model: Any) -> Path | None:
    """The folder that the model was loaded from, if it still exists."""
    if not (name := model.config.name_or_path):
        return None
    folder = Path(name).expanduser()
    return (
        folder.resolve() if os.path.isfile(folder / CONFIG) else _snapshot(name, vars(model).get(READ_FROM))
    )


def _is_other_model(folder: Path, model_type: Any) -> bool:
    """Such as an export, a step of training or an earlier quantized copy."""
    if folder.name in file_roles.OTHER_WEIGHTS_FOLDERS:
        return True
    try:
        return read_json(folder / CONFIG).get("model_type") == model_type
    except ArgumentError:  # it has no model's config
        return False


def copy_files(source: Path, new: Path) -> None:
    """Every file that `new` lacks, but for the model's weights in any form, and hidden ones such as .git."""
    model_type = read_json(source / CONFIG).get("model_type")
    weights = weight_files(source)
    has_tokenizer = any(file.name in file_roles.TOKENIZER for file in new.iterdir())
    # In the hub's cache every file is a link.
    home = next((each.parents[1] for each in source.parents if each.match("models--*/snapshots")), source)

    def is_wanted(file: Path) -> bool:
        name = file.name
        if (name.startswith(".") and name != ".gitattributes") or file in weights:
            return False
        if file.is_dir():
            return not _is_other_model(file, model_type)
        is_replaced = name in file_roles.CHECKPOINT or (has_tokenizer and name in file_roles.TOKENIZER)
        return file.parent != source or not (is_replaced or name in file_roles.OTHER_WEIGHTS)

    def copy(folder: Path) -> None:
        for file in filter(is_wanted, folder.iterdir()):
            twin = new / file.relative_to(source)
            if file.is_dir() and not file.is_symlink():
                copy(file)
            elif not twin.exists():
                twin.parent.mkdir(parents=True, exist_ok=True)
                # A link to elsewhere stays a link, so that it cannot pull a private file into the copy.
                if file.is_file() and file.resolve().is_relative_to(home):
                    shutil.copyfile(file, twin)
                    twin.chmod(file.stat().st_mode & 0o666 | 0o600)  # a private file stays private
                elif file.is_symlink():
                    twin.symlink_to(file.resolve())

    copy(source)


def _is_whole(model: Any, config: dict[str, Any]) -> bool:
    """Whether the model is still its source's, and not one tower of it, another head or fewer layers."""
    transformers = require("transformers")
    known = [name for name in config.get("architectures") or () if hasattr(transformers, str(name))]
    if config.get("model_type") != model.config.model_type or known[:1] not in ([], [architecture_of(model)]):
        return False
    layers = (config.get("text_config") or config).get("num_hidden_layers")
    return layers in (None, getattr(model.config.get_text_config(), "num_hidden_layers", layers))


def unused_tensors(source: Path, model: Any, used: set[str]) -> dict[str, torch.Tensor]:
    """The tensors that have no place among the model's `used` tensors and experts, such as an MTP head's."""
    config = read_json(source / CONFIG)
    if not weight_files(source) or not _is_whole(model, config):
        return {}
    tensors = Tensors(source)
    is_quantized = declares_quantization(source, config)
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    unused = {}
    for stored, name in renaming.model_names(model, tensors.entries).items():
        is_scale = (
            is_quantized and name.rpartition(".")[0] in modules and not tensors.entries[stored].is_carried
        )
        if name in used or is_scale or is_computed(name) or renaming.experts_module(name) in used:
            continue
        if is_quantized and tensors.entries[stored].is_quantized:
            raise ArgumentError(f"Cannot carry {stored} over from {source}: it is quantized. {_WAY_OUT}")
        unused[stored] = tensors.read(stored)
    return unused
