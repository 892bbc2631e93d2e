"""Building a transformers model from a checkpoint, one tensor at a time."""

import os
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from lowprec import validation
from lowprec.checkpoints import attention_scales, layers, renaming
from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.dialects.base import Layer, Scheme, Unquantized
from lowprec.checkpoints.files import CONFIG, Tensors, read_config, unchanged
from lowprec.checkpoints.hub import folder_of, local_folder
from lowprec.checkpoints.skeleton import is_computed, optional_tensors, skeleton
from lowprec.checkpoints.tensor_parallel import Plan
from lowprec.errors import ArgumentError, LowprecWarning
from lowprec.formats import FLOAT_DTYPES
from lowprec.log import log
from lowprec.nn.kv_scales import KVScales, attention_layers
from lowprec.nn.linear import Linear
from lowprec.nn.selection import conv1d_class, kept_in_float32, matches, matrix
from lowprec.platform import parse_device


class _Loader:
    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype | None, weight_only: bool, group: Any
    ) -> None:
        self.folder = folder
        self.device = device
        self.weight_only = weight_only
        raw = read_config(folder)
        self.dialect = dialect_of(folder, raw)
        self.tensors = Tensors(folder)
        self.model = skeleton(folder, raw, dtype, len(self.tensors.entries))
        self._placeholders = self.model.state_dict(keep_vars=True)
        self._optional = optional_tensors(self.model)
        self.plan = Plan(self.model, group)
        self._stored = renaming.stored_names(self.model, self.tensors.unread)
        self._in_float32 = kept_in_float32(self.model)
        self.without_scale: list[str] = []

    def stored(self, name: str) -> str:
        return self._stored.get(name, name)

    def schemes(self) -> dict[str, Scheme]:
        """The quantized layers, the largest first: preparing one takes a few times its size for a moment."""
        found = {}
        for name, module in self.model.named_modules(remove_duplicate=False):
            if not (isinstance(module, torch.nn.Linear) or conv1d_class(module)):
                continue
            prefix = self.stored(name)
            classes = [kind.__name__ for kind in type(module).__mro__]
            # Before transformers 5, a renamed layer had its stored name under the base model's.
            older = () if prefix == name else (f"{self.model.base_model_prefix}.{prefix}",)
            scheme = self.dialect.scheme_of(Layer((prefix, name, *older), classes))
            if scheme and not self.dialect.is_stored_quantized(self.tensors, prefix):
                log.info("%s is stored unquantized.", prefix)
            elif scheme:
                found[name] = scheme
        return dict(sorted(found.items(), key=lambda item: -self.model.get_submodule(item[0]).weight.numel()))

    def quantized_layer(self, name: str, scheme: Scheme) -> None:
        old = self.model.get_submodule(name)
        prefix = self.stored(name)
        n, k = matrix(old).shape
        if self.weight_only:
            scheme = scheme._replace(activations=None, static=False)
        stored = layers.read_layer(self.tensors, prefix, self.dialect.names, scheme, (n, k))
        if scheme.static and stored.input_scale is None:
            self.without_scale.append(prefix)
        stored = stored._replace(weight=self.plan.weight_shard(name, stored.weight))
        layer = layers.build_layer(stored, old.weight.dtype, self.device)
        layer.bias = None if old.bias is None else self.plain_tensor(f"{name}.bias")
        self.model.set_submodule(name, layer.eval())

    def read_plain(self, stored: str, like: torch.Tensor) -> torch.Tensor:
        dtypes = (like.dtype, *FLOAT_DTYPES, torch.float64) if like.is_floating_point() else (like.dtype,)
        return layers.read_checked(self.tensors, stored, dtypes, tuple(like.shape))

    def placed(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """This rank's part, with the device, dtype and class that the model holds it in."""
        like = self._placeholders[name]
        dtype = torch.float32 if like.is_floating_point() and matches(name, self._in_float32) else like.dtype
        values = self.plan.tensor_shard(name, values).to(self.device, dtype, copy=True).contiguous()
        if dtype == torch.float16 and values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            raise self.tensors.error(self.stored(name), "is not finite in float16; load it as bfloat16")
        return (
            torch.nn.Parameter(values, like.requires_grad) if isinstance(like, torch.nn.Parameter) else values
        )

    def plain_tensor(self, name: str) -> torch.Tensor:
        like = self._placeholders[name]
        if name in self._optional and self.stored(name) not in self.tensors:
            return self.placed(name, like)
        return self.placed(name, self.read_plain(self.stored(name), like))

    def assign(self, name: str, values: torch.Tensor) -> None:
        module, _, own = name.rpartition(".")
        setattr(self.model.get_submodule(module), own, values)

    def rearranged_tensors(self) -> set[str]:
        """Load the tensors that transformers joins, splits or permutes, and return their names."""
        done = set()
        for each in renaming.rearrangements(self.model, self.tensors.unread):
            first = next(iter(each.sources))
            if each.target not in self._placeholders:
                continue
            if any(self.tensors.entries[name].is_quantized for name in each.sources):
                raise self.tensors.error(
                    first, f"is quantized, and transformers holds it fused or cut up, as {each.target}"
                )
            try:
                results = each.apply(self.tensors.read)
            except (RuntimeError, ValueError) as error:
                raise self.tensors.error(first, f"does not fit into {each.target}: {error}") from error
            for name, values in results.items():
                if name not in self._placeholders or values.shape != self._placeholders[name].shape:
                    raise self.tensors.error(first, f"gives {name} the wrong shape, {tuple(values.shape)}")
                self.assign(name, self.placed(name, values))
                done.add(name)
        return done

    def plain_tensors(self) -> None:
        """The parameters that are still empty, and the buffers that a checkpoint holds."""
        done = self.rearranged_tensors()
        held = self._placeholders
        tied = defaultdict(list)
        for name, tensor in held.items():
            if name not in done and not isinstance(self.model.get_submodule(name.rpartition(".")[0]), Linear):
                tied[id(tensor)].append(name)
        for names in sorted(tied.values(), key=lambda names: -held[names[0]].numel()):
            first = next((name for name in names if self.stored(name) in self.tensors), names[0])
            shared = self.plain_tensor(first)
            for name in names:
                # As in transformers, tensors that the config ties stay apart if they differ: Flan-T5's do.
                is_twin = name != first and self.stored(name) in self.tensors
                own = self.plain_tensor(name) if is_twin else shared
                if own is shared or own.equal(shared):
                    self.assign(name, shared)
                else:
                    self.assign(name, own)
                    self.model.all_tied_weights_keys.pop(name, None)
        for module in self.model.modules():
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = buffer.to(self.device)

    def kv_scales(self) -> None:
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
        for name, module in attention_layers(self.model).items():
            scales = attention_scales.read_kv_scales(self.tensors, self.stored(name), heads)
            if self.weight_only or self.dialect.cache_bits() == 4:
                continue
            if scales is not None:
                module.kv_scales = KVScales(
                    *(self.plan.head_shard(scale).to(self.device) for scale in scales)
                )
            elif self.dialect.cache_bits() == 8:
                self.without_scale.append(f"the KV cache of {self.stored(name)}")

    def check_nothing_is_left(self) -> None:
        patterns = self.model._keys_to_ignore_on_load_unexpected or ()
        unused = sorted(name for name in self.tensors.unread if not is_computed(name))
        if left := [name for name in unused if not any(re.search(pattern, name) for pattern in patterns)]:
            more = f" (and {len(left) - 1} more)" if left[1:] else ""
            raise self.tensors.error(
                left[0],
                f"has no place in the model that {CONFIG} describes{more}; it may belong to a feature that "
                "lowprec lacks",
            )
        if unused:
            log.warning(
                "%s does not use %d stored tensors, such as %s.",
                type(self.model).__name__,
                len(unused),
                unused[0],
            )

    def run(self) -> Any:
        for name, scheme in self.schemes().items():
            self.quantized_layer(name, scheme)
        self.plain_tensors()
        self.kv_scales()
        self.check_nothing_is_left()
        self.plan.wrap_layers()
        if self.without_scale:
            message = (
                f"{self.tensors.listing} lacks {len(self.without_scale)} static input scales, such as that "
                f"of {self.without_scale[0]}; those are scaled dynamically."
            )
            warnings.warn(message, LowprecWarning, stacklevel=3)
        if isinstance(self.dialect, Unquantized):
            log.warning("%s is not quantized; see lowprec.quantize_model.", self.folder)
        return self.model


def usable_device(device: torch.device | str | int) -> torch.device:
    place = parse_device(device)
    try:
        torch.empty(0, device=place)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"Cannot use the device {place}: {cause}") from error
    return place


def load(
    path_or_name: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    weight_only: bool = False,
    *,
    tensor_parallel: Any = False,
) -> Any:
    """A transformers model with `lowprec.nn.Linear` layers, from an NVFP4 or FP8 checkpoint.

    `dtype` applies to the unquantized tensors. `weight_only` drops the checkpoint's activation and KV
    quantization. With `tensor_parallel`, which is True or a process group, each rank loads its own shard.
    """
    if dtype is not None:
        validation.check_float_dtype("dtype", dtype)
    device = torch.get_default_device() if device is None else usable_device(device)
    folder = folder_of(path_or_name)
    # Parameters made in inference mode could never be trained or loaded into.
    with torch.inference_mode(False), torch.no_grad(), unchanged(folder):
        model = _Loader(folder, device, dtype, weight_only, tensor_parallel).run()
    # A hub's snapshot has no tokenizer, so a pipeline must look for that under the hub's name.
    model.name_or_path = str(local_folder(path_or_name) or path_or_name)
    model.config.name_or_path = model.name_or_path
    return model
