"""What transformers would only report, or not notice: missing, unused and misfitting tensors."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from lowprec.checkpoints import layers, renaming
from lowprec.checkpoints.files import CONFIG, Tensors
from lowprec.checkpoints.skeleton import is_computed, optional_tensors
from lowprec.formats import FLOAT_DTYPES
from lowprec.log import log


def check_stored(
    model: Any, tensors: Tensors, expected: Mapping[str, torch.Tensor], stored: Mapping[str, str]
) -> None:
    """Before anything is read: transformers would cast codes to floats, and allocate by the config."""
    rearranged = renaming.rearranged(model, tensors.unread)
    for name, target in rearranged.items():
        if target in expected and tensors.is_quantized(name):
            raise tensors.error(name, f"is quantized, and transformers holds it fused or cut up, as {target}")
    for name, like in expected.items():
        if (source := stored.get(name, name)) in tensors and source not in rearranged:
            floats = (*FLOAT_DTYPES, torch.float64) if like.is_floating_point() else ()
            layers.read_checked(tensors, source, (like.dtype, *floats), tuple(like.shape))


def absent(model: Any, missing: Collection[str]) -> list[str]:
    """Those of transformers' missing keys that neither a tie nor a formula fills."""
    tied: dict[str, set[str]] = defaultdict(set)
    for target, source in model.all_tied_weights_keys.items():
        tied[source] |= {source, target}
    filled = {name for names in tied.values() if not all(each in missing for each in names) for name in names}
    return sorted(set(missing) - filled - optional_tensors(model))


def is_in_head(model: Any, name: str) -> bool:
    return model.base_model is not model and not name.startswith(f"{model.base_model_prefix}.")


def check_all_used(model: Any, tensors: Tensors, expected: Collection[str], is_whole: bool) -> None:
    """A model that is not the checkpoint's whole one may leave out modules, but no tensor of its own."""
    names = renaming.model_names(model, tensors.unread)
    unused = sorted(each for each, name in names.items() if name not in expected and not is_computed(each))
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    left = [
        name
        for name in unused
        if (is_whole or names[name].rpartition(".")[0] in modules)
        and not any(re.search(pattern, name) for pattern in patterns)
    ]
    if left:
        more = f" (and {len(left) - 1} more)" if left[1:] else ""
        raise tensors.error(
            left[0],
            f"has no place in the model that {CONFIG} describes{more}; it may belong to a feature that "
            "lowprec lacks",
        )
    if unused:
        log.warning(
            "%s does not use %d stored tensors, such as %s.", type(model).__name__, len(unused), unused[0]
        )
