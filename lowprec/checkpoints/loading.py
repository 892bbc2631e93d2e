"""load."""

import os
import re
import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from lowprec import validation
from lowprec.checkpoints import layers
from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.dialects.base import Layer, Scheme, Unquantized
from lowprec.checkpoints.files import CONFIG, Tensors, folder_of, read_json
from lowprec.checkpoints.skeleton import skeleton, stored_names
from lowprec.checkpoints.tensor_parallel import Plan
from lowprec.errors import LowprecWarning
from lowprec.formats import FLOAT_DTYPES, FN, FP8_DTYPES, Format, rescaled
from lowprec.log import log
from lowprec.nn.kv_scales import KVScales, attention_layers
from lowprec.nn.linear import Linear
from lowprec.nn.selection import conv1d_class, kept_in_float32, matches, matrix
from lowprec.platform import parse_device, target_of

# Older checkpoints hold buffers that the model now computes.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"position_ids$")


class _Loader:
    def __init__(
        self, source: Any, device: torch.device, dtype: torch.dtype | None, weight_only: bool, group: Any
    ) -> None:
        self.folder, self.device, self.weight_only = folder_of(source), device, weight_only
        raw = read_json(self.folder / CONFIG)
        self.dialect, self.tensors = dialect_of(self.folder, raw), Tensors(self.folder)
        self.model = skeleton(self.folder, raw, dtype)
        self._placeholders = self.model.state_dict(keep_vars=True)
        self.plan = Plan(self.model, group)
        self._stored = stored_names(self.model, list(self.tensors.entries))
        self._in_float32 = [*kept_in_float32(self.model), *(self.model._keep_in_fp32_modules_strict or ())]
        self.without_scale: list[str] = []

    def stored(self, name: str) -> str:
        return self._stored.get(name, name)

    def schemes(self) -> dict[str, Scheme]:
        """The quantized layers, the largest first: preparing one takes a few times its size for a moment."""
        found, head = {}, self.model.get_output_embeddings()
        for name, module in self.model.named_modules(remove_duplicate=False):
            if not (isinstance(module, torch.nn.Linear) or conv1d_class(module)):
                continue
            prefix, classes = self.stored(name), [kind.__name__ for kind in type(module).__mro__]
            # Before transformers 5, a renamed layer had its stored name under the base model's.
            older = () if prefix == name else (f"{self.model.base_model_prefix}.{prefix}",)
            scheme = self.dialect.scheme_of(Layer((prefix, name, *older), classes))
            if (
                scheme
                and (self.dialect.omits_exemptions or module is head)
                and not layers.is_quantized(self.tensors, prefix, self.dialect.names)
            ):
                log.info("%s is stored unquantized.", prefix)
            elif scheme:
                found[name] = scheme
        return dict(sorted(found.items(), key=lambda item: -self.model.get_submodule(item[0]).weight.numel()))

    def quantized_layer(self, name: str, scheme: Scheme) -> None:
        old, prefix = self.model.get_submodule(name), self.stored(name)
        n, k = matrix(old).shape
        weight, scale = layers.read_layer(self.tensors, prefix, self.dialect.names, scheme, (n, k))
        written_for = weight.data.dtype if weight.data.dtype in FP8_DTYPES else FN
        weight = replace(self.plan.weight_shard(name, weight), dtype=old.weight.dtype).to(self.device)
        activations, options = None if self.weight_only else scheme.activations, {}
        if activations and scheme.static and scale is None:
            self.without_scale.append(prefix)
        elif activations is Format.NVFP4:
            options["input_global_scale"] = scale
        elif activations and scale is not None:
            dtype = weight.data.dtype if weight.data.dtype in FP8_DTYPES else target_of(self.device).fp8_dtype
            options["input_scale"] = rescaled(scale, written_for, dtype)
        bias = None if old.bias is None else self.plain_tensor([f"{name}.bias"], old.bias)
        self.model.set_submodule(name, Linear(weight, bias, activations, **options).eval())

    def plain_tensor(self, names: list[str], like: torch.Tensor) -> torch.Tensor:
        """`names` are tied, and any one of them will do."""
        name = next((name for name in names if self.stored(name) in self.tensors), names[0])
        stored = self.stored(name)
        if stored not in self.tensors and ".experts." in stored:
            raise self.tensors.error(
                stored, "is missing: transformers holds this model's experts fused, which is not implemented"
            )
        dtypes = (like.dtype, *FLOAT_DTYPES, torch.float64) if like.is_floating_point() else (like.dtype,)
        values = layers.read_checked(self.tensors, stored, dtypes, tuple(like.shape))
        wide = like.is_floating_point() and matches(name, self._in_float32)
        values = self.plan.tensor_shard(name, values).to(
            self.device, torch.float32 if wide else like.dtype, copy=True
        )
        if (
            values.dtype == torch.float16
            and values.numel()
            and not torch.stack(values.aminmax()).isfinite().all()
        ):
            raise self.tensors.error(stored, "is not finite in float16; load it as bfloat16")
        is_parameter = isinstance(like, torch.nn.Parameter)
        return (
            torch.nn.Parameter(values.contiguous(), like.requires_grad)
            if is_parameter
            else values.contiguous()
        )

    def plain_tensors(self) -> None:
        """The parameters that are still empty, and the buffers that a checkpoint holds."""
        held, tied = self._placeholders, defaultdict(list)
        for name, tensor in held.items():
            if not isinstance(self.model.get_submodule(name.rpartition(".")[0]), Linear):
                tied[id(tensor)].append(name)
        for names in sorted(tied.values(), key=lambda names: -held[names[0]].numel()):
            present = [self.stored(name) for name in names if self.stored(name) in self.tensors]
            for twin in present[1:]:
                if not self.tensors.read(twin).equal(self.tensors.read(present[0])):
                    raise self.tensors.error(
                        twin, f"differs from {present[0]}, but tie_word_embeddings ties them"
                    )
            values = self.plain_tensor(names, held[names[0]])
            for name in names:
                module, _, own = name.rpartition(".")
                setattr(self.model.get_submodule(module), own, values)
        for module in self.model.modules():
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = buffer.to(self.device)

    def kv_scales(self) -> None:
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
        for name, module in attention_layers(self.model).items():
            scales = layers.read_kv_scales(self.tensors, self.stored(name), heads)
            if self.weight_only:
                continue
            if scales is not None:
                module.kv_scales = KVScales(
                    *(self.plan.head_shard(scale).to(self.device) for scale in scales)
                )
            elif self.dialect.has_fp8_cache():
                self.without_scale.append(f"the KV cache of {self.stored(name)}")

    def check_nothing_is_left(self) -> None:
        patterns = (*_COMPUTED, *(self.model._keys_to_ignore_on_load_unexpected or ()))
        unused = sorted(self.tensors.unread)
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


def load(
    path_or_name: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    weight_only: bool = False,
    *,
    tensor_parallel: Any = False,
) -> Any:
    """A transformers model with `lowprec.nn.Linear` layers, from an NVFP4 or FP8 checkpoint.

    `dtype` is that of all that is not quantized. `weight_only` drops the checkpoint's activation and KV
    quantization. With `tensor_parallel`, which is True or a process group, each rank loads its own shard.
    """
    if dtype is not None:
        validation.check_float_dtype("dtype", dtype)
    device = torch.get_default_device() if device is None else parse_device(device)
    # Parameters made in inference mode could never be trained or loaded into.
    with torch.inference_mode(False), torch.no_grad():
        return _Loader(path_or_name, device, dtype, weight_only, tensor_parallel).run()
