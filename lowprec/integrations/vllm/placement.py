"""Which of the checkpoint's modules goes into which of the layers that vLLM builds."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import get_model_cls
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from lowprec.errors import ArgumentError, UnsupportedError, suggest
from lowprec.integrations.vllm import kv_scales
from lowprec.integrations.vllm.checkpoint import SKIP_OPTION, Checkpoint
from lowprec.integrations.vllm.embedding import LowprecEmbeddingMethod, TiedHeadMethod
from lowprec.integrations.vllm.experts import LowprecExpertsMethod
from lowprec.integrations.vllm.experts_sources import of_other_experts
from lowprec.integrations.vllm.fusion import FUSE_OPTION
from lowprec.integrations.vllm.linear import Arithmetic, LowprecLinearMethod
from lowprec.integrations.vllm.start_up import CACHE_KEY, StartUp
from lowprec.integrations.vllm.stream import Place, Stream, route_weights

# These hold a rank's finished parameters, or call the tensors by other names.
_OTHER_LOAD_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache", "mistral", "pt")
# Some models tell the config of these too late, or never.
_USUAL_JOINS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def _check_options(options: Mapping[str, Any]) -> None:
    known = (SKIP_OPTION, FUSE_OPTION)
    for name in options:
        if name.lower().startswith("lowprec") and name not in (*known, CACHE_KEY):
            raise ArgumentError(f"Unknown option {name!r} in --additional-config: {suggest(name, known)}")
    if not isinstance(fuses := options.get(FUSE_OPTION, True), bool):
        raise ArgumentError(f"{FUSE_OPTION} must be true or false, not {fuses!r:.60}.")


def _check_engine(engine: Any) -> None:
    _check_options(engine.additional_config)
    if (load_format := engine.load_config.load_format) in _OTHER_LOAD_FORMATS:
        raise UnsupportedError(
            f"lowprec reads the checkpoint itself, so leave out --load-format {load_format}."
        )
    if engine.model_config.quantization_config is not None:
        raise UnsupportedError(
            "--quantization-config asks for vLLM's own kernels; leave it out with lowprec."
        )
    draft = getattr(engine.speculative_config, "draft_model_config", None)
    target = getattr(engine.speculative_config, "target_model_config", None)
    if draft is not None and draft is not target and str(draft.quantization).startswith("lowprec"):
        raise UnsupportedError(
            "lowprec does not run a draft model, nor a checkpoint's own layers for multi-token prediction. "
            "Speculate with n-grams, or with a draft model that has another quantization or none."
        )


def _prefer_layerwise_reloads(engine: Any) -> None:
    """A direct reload needs the memory of every row's scales kept, which only a trainer's engine repays."""
    if envs.VLLM_RELOAD_MODE == "auto" and engine.weight_transfer_config is None:
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def _folder(engine: Any) -> Path:
    """A download goes where vLLM's loader will look for it."""
    model = engine.model_config
    if Path(model.model).is_dir():
        return Path(model.model)
    for pattern in ("*.json", "*.safetensors"):
        folder = download_weights_from_hf(
            model.model, engine.load_config.download_dir, [pattern], model.revision
        )
    return Path(folder)


class Placement:
    def __init__(self, engine: Any, recipe: str | None) -> None:
        _check_engine(engine)
        _prefer_layerwise_reloads(engine)
        self.engine = engine
        self.start_up = StartUp(engine)
        self.checkpoint = Checkpoint(
            _folder(engine),
            engine.model_config.hf_overrides,
            recipe,
            engine.additional_config.get(SKIP_OPTION),
            self.start_up.dtype,
            self.start_up.device,
        )
        self.stream = Stream(self.checkpoint, self.start_up, engine.load_config.load_format != "dummy")
        route_weights(get_model_cls(engine.model_config))
        self._renamed = {name: name for name in self.checkpoint.model_names}
        # Each module under every name that vLLM may have for it. Some models rename by hand.
        self._stored = {name: stored for stored, name in self.checkpoint.model_names.items()} | self._renamed

    def rename(self, mapper: Any) -> None:
        for stored, name in self._renamed.items():
            self._renamed[stored] = mapper.map_name(f"{name}.weight").removesuffix(".weight")
            self._stored[self._renamed[stored]] = stored

    def kv_cache_scheme(self) -> dict[str, Any] | None:
        return kv_scales.cache_scheme(self.checkpoint)

    def method_for(self, layer: torch.nn.Module, prefix: str, joins: Mapping[str, list[str]]) -> Any:
        """None leaves the layer to vLLM."""
        if isinstance(layer, LinearBase):
            return self._linear_method(layer, prefix, joins) or UnquantizedLinearMethod()
        if isinstance(layer, VocabParallelEmbedding):
            return self._vocabulary_method(layer, prefix)
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        if isinstance(layer, Attention | MLAAttention):
            return self._cache_method(layer, prefix)
        return None

    def _take(self, names: Iterable[str], layer: torch.nn.Module, method: Any) -> Any:
        self.stream.places |= dict.fromkeys(names, Place(layer, method))
        self.start_up.unfinished.add(method)
        return method

    def _arithmetic(self, name: str) -> Arithmetic:
        scheme = self.checkpoint.schemes.get(name)
        if scheme is None or not scheme.static:
            return Arithmetic(scheme)
        if name.endswith("kv_b_proj") and self.engine.model_config.use_mla:
            # vLLM recovers this weight by multiplying an identity matrix, which a static scale would round.
            return Arithmetic(scheme._replace(activations=None, static=False))
        return Arithmetic(scheme, self.checkpoint.input_scale(name))

    def _linear_method(self, layer: torch.nn.Module, prefix: str, joins: Mapping[str, list[str]]) -> Any:
        parent, dot, own = prefix.rpartition(".")
        joined = [parent + dot + each for each in joins.get(own) or _USUAL_JOINS.get(own, ())]
        names = [prefix] if prefix in self._stored else joined
        parts = {
            self._stored.get(name, name): self._arithmetic(self._stored.get(name, name)) for name in names
        }
        quantized = [name for name, arithmetic in parts.items() if arithmetic.scheme]
        if not quantized:
            return None
        # A model may lack one of the parts that its kind joins, such as v_proj.
        parts = {name: each for name, each in parts.items() if name in self.checkpoint.model_names}
        if len(set(parts.values())) > 1 and self.engine.model_config.hf_config.model_type.startswith(
            "llama4"
        ):
            # Its loader reorders the rows of q and k, but only under the usual names.
            raise UnsupportedError(f"In this model {', '.join(parts)} need one recipe and one input scale.")
        return self._take(quantized, layer, LowprecLinearMethod(prefix, parts, self.start_up))

    def _vocabulary_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        name = self._stored.get(prefix, prefix)
        is_head = isinstance(layer, ParallelLMHead)
        if name in self.checkpoint.sharers:
            if not is_head:
                raise UnsupportedError(f"{name} shares a quantized embedding, which in vLLM only a head can.")
            return TiedHeadMethod(name)
        if name not in self.checkpoint.schemes:
            return None
        if not is_head and self.engine.lora_config is not None:
            raise UnsupportedError(f"vLLM runs no LoRA adapter in a model whose {name} is quantized.")
        kind = LowprecLinearMethod if is_head else LowprecEmbeddingMethod
        return self._take([name], layer, kind(prefix, {name: self._arithmetic(name)}, self.start_up))

    def _experts_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        name = self._stored.get(prefix, prefix)
        if (source := self.checkpoint.experts.get(name)) is None:
            return None
        lora = self.engine.lora_config
        if lora is not None and "experts" in (lora.target_modules or ["experts"]):
            raise UnsupportedError(
                "lowprec runs no LoRA adapter on experts. Name the other layers in --lora-target-modules."
            )
        method = LowprecExpertsMethod(prefix, layer, source, self.start_up)
        self.stream.leave_out(of_other_experts(name, self.checkpoint.owned[name], set(method.own_experts)))
        return self._take([name], layer, method)

    def _cache_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        owner = prefix
        while owner and self._stored.get(owner) not in self.checkpoint.attention:
            owner = owner.rpartition(".")[0]
        if not owner:
            return None
        scales = kv_scales.KVScales(self.checkpoint)
        self.stream.places[self._stored[owner]] = Place(layer, scales)
        return scales.method
