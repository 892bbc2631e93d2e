"""The quantizer that transformers calls as it loads and saves a model. It uses the hooks of every version."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from lowprec.checkpoints import contents
from lowprec.checkpoints.dialects import dialect_of
from lowprec.checkpoints.files import Tensors
from lowprec.checkpoints.pretrained.config import METHOD, LowprecConfig, StoredConfig
from lowprec.checkpoints.pretrained.loader import Loader, NamedTensors, Request
from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.nn.embedding import Embedding
from lowprec.nn.layer import QuantizedLayer
from lowprec.nn.linear import Linear
from lowprec.ptq.dequantize import dequantize_model


class RequestConfig(StoredConfig):
    """It takes the arguments of `lowprec.load` through `from_pretrained`."""

    def __init__(self, request: Request) -> None:
        super().__init__({})
        self.request = request

    def __deepcopy__(self, memo: dict[int, Any]) -> "RequestConfig":
        return self


class _Stream:
    """A step's results, made as transformers asks for them. So one is held at a time, and errors get out."""

    def __init__(self, tensors: NamedTensors) -> None:
        self._tensors = tensors

    def items(self) -> NamedTensors:
        return self._tensors


class _Take(ConversionOps):  # type: ignore[misc]
    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def convert(self, input_dict: dict[str, Any], source_patterns: list[str], **unused: Any) -> _Stream:
        arrived = {name: each[0] if isinstance(each, list) else each for name, each in input_dict.items()}
        return _Stream(self.loader.take(arrived, source_patterns))


def _after_next_call(model: Any, method: str, action: Callable[..., None]) -> None:
    """No hook of a quantizer runs between reading the tensors and dispatching the model."""

    def once(*arguments: Any, **options: Any) -> None:
        delattr(model, method)
        getattr(model, method)(*arguments, **options)
        action(*arguments)

    setattr(model, method, once)


def _request(config: Any, checkpoint_files: list[str] | None) -> Request:
    if isinstance(config, RequestConfig):
        return config.request
    files = [Path(file) for file in checkpoint_files or ()]
    is_safetensors = files and all(file.suffix == ".safetensors" for file in files)
    tensors = Tensors(files[0].parent, files) if is_safetensors else None
    if isinstance(config, LowprecConfig):
        return Request(tensors, recipe=config)
    if tensors is None:
        raise ArgumentError("lowprec reads a quantized checkpoint only from safetensors files.")
    return Request(tensors, dialect_of(files[0].parent, {"quantization_config": config.section}))


@register_quantizer(METHOD)
class LowprecQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True
    quantization_config: Any
    _loader: Loader  # only during from_pretrained

    def __init__(self, quantization_config: Any, **unused: Any) -> None:
        # transformers then reads one tensor at a time, and hands it to us.
        super().__init__(quantization_config, pre_quantized=False)

    def validate_environment(self, device_map: Any = None, **unused: Any) -> None:
        """It is called again when "auto" has become a mapping."""
        if hasattr(self, "_loader"):
            self._loader.placement.device_map = device_map

    def preprocess_model(
        self, model: Any, dtype: torch.dtype, device_map: Any, checkpoint_files: Any, **unused: Any
    ) -> None:
        """It leaves `is_quantized` unset, which would forbid casts and training that our layers take."""
        if getattr(model.config, "distributed_config", None) is not None:
            raise UnsupportedError(
                "transformers cannot shard quantized layers; use lowprec.load(tensor_parallel=True)."
            )
        loader = self._loader = Loader(model, dtype, _request(self.quantization_config, checkpoint_files))
        loader.placement.device_map = device_map
        _after_next_call(model, "mark_tied_weights_as_initialized", partial(self._after_reading, model))

    def _after_reading(self, model: Any, report: Any) -> None:
        try:
            self._loader.after_reading(report)
        except ArgumentError:
            # transformers would print its report, and raise an error of its own in the place of ours.
            for findings in vars(report).values():
                findings.clear()
            raise
        _after_next_call(model, "tie_weights", self._loader.finish)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        size = self._loader.bytes_per_value(param_name) if hasattr(self, "_loader") else None
        return size or param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **unused: Any) -> bool:
        return hasattr(self, "_loader") and self._loader.wants(param_name)

    def get_quantize_ops(self) -> _Take:
        return _Take(self._loader)

    def _process_model_after_weight_loading(self, model: Any, **unused: Any) -> None:
        is_finished = self._loader.is_finished
        del self._loader
        if not is_finished:
            raise UnsupportedError(f"lowprec cannot load with transformers {transformers.__version__}.")
        if isinstance(self.quantization_config, RequestConfig):
            self.quantization_config = StoredConfig({})
            _forget_quantization(model)
        for each in model.modules():
            if isinstance(each, transformers.PreTrainedModel):
                update_quantizer(each)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any
    ) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        state, section = contents.for_save_pretrained(model)
        model.config.quantization_config = StoredConfig(section)
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize_model(model).to(dtype)


def _forget_quantization(model: Any) -> None:
    for config in (model.config, model.config.get_text_config()):
        if getattr(getattr(config, "quantization_config", None), "quant_method", None) == METHOD:
            del config.quantization_config


def _resize_no_head(model: Any, *arguments: Any, **options: Any) -> Any:
    if any(arguments[:2]) or options.get("new_num_tokens") or options.get("pad_to_multiple_of"):
        raise UnsupportedError(
            "A quantized output head or embedding cannot be resized. Resize it before you quantize, or "
            "name it in skip."
        )
    return model.get_input_embeddings()


def _keep_ties(*unused: Any, **also_unused: Any) -> None:
    """Layers that share a quantized table stay tied by themselves, and have no parameter `weight` to tie."""


def update_quantizer(model: Any) -> None:
    """A transformers model has our quantizer, which saves it, just as long as it has quantized layers."""
    vars(model).pop("resize_token_embeddings", None)
    if vars(model).get("tie_weights") is _keep_ties:
        del model.tie_weights
    if any(isinstance(module, QuantizedLayer) for module in model.modules()):
        if getattr(model, "hf_quantizer", None) is None:
            model.hf_quantizer = LowprecQuantizer(StoredConfig({}))
        has_table = any(isinstance(module, Embedding) for module in model.modules())
        if has_table or isinstance(model.get_output_embeddings(), Linear):
            model.resize_token_embeddings = partial(_resize_no_head, model)
        if has_table:
            model.tie_weights = _keep_ties
    elif isinstance(getattr(model, "hf_quantizer", None), LowprecQuantizer):
        del model.hf_quantizer
        _forget_quantization(model)
        vars(model.config).pop("_is_quantized", None)
