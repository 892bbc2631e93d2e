"""Giving a model our attention for the calls that bring an FP8 cache, and for no other.

transformers reads the attention's name from the config, so hooks change that for the length of such a call.
Another thread's call can meet the changed name, and is passed on to the model's own attention.
torch.compile cannot trace a lock, and needs none: the name changes only inside its trace.
Importing this imports transformers.
"""

import sys
import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lowprec.errors import UnsupportedError
from lowprec.kv_cache.attend import attend
from lowprec.kv_cache.paged_cache import NewTokens, PagedCache, expand_kv

_ATTENTION = "lowprec"


@dataclass
class _Switch:
    config: Any
    own_attention: str
    # For each thread that is in a call with an FP8 cache, the outermost module of that call.
    callers: dict[int, Any] = field(default_factory=dict)


_switches: dict[int, _Switch] = {}  # by the id of a text config
_lock = threading.RLock()


def _cache_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PagedCache | None:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, PagedCache):
            return argument
    return None


def _enter(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _leave(model, args, kwargs)  # torch runs no hook after a KeyboardInterrupt
    cache = _cache_among(args, kwargs)
    if cache is None:
        return
    cache.history.begin_call()
    config = model.config.get_text_config()
    if not torch.compiler.is_compiling():
        with _lock:
            if id(config) not in _switches:
                _switches[id(config)] = _Switch(config, config._attn_implementation)
                config._attn_implementation = {"": _ATTENTION}
            _switches[id(config)].callers.setdefault(threading.get_ident(), model)
    elif config._attn_implementation != _ATTENTION:
        cache.switched = (model, config._attn_implementation)
        config._attn_implementation = {"": _ATTENTION}


def _leave(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *_: Any) -> None:
    cache = _cache_among(args, kwargs)
    if cache is not None and cache.switched is not None and cache.switched[0] is model:
        model.config.get_text_config()._attn_implementation = {"": cache.switched[1]}
        cache.switched = None
    if torch.compiler.is_compiling() or not _switches:
        return
    with _lock:
        for switch in list(_switches.values()):
            if switch.callers.get(threading.get_ident()) is model:
                del switch.callers[threading.get_ident()]
                if not switch.callers:
                    switch.config._attn_implementation = {"": switch.own_attention}
                    del _switches[id(switch.config)]


def _end_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *_: Any) -> None:
    cache = _cache_among(args, kwargs)
    if cache is not None:
        cache.history.end_call()


def _attention_for_this_thread(config: Any) -> str:
    if torch.compiler.is_compiling():
        return config._attn_implementation
    with _lock:
        switch = _switches.get(id(config))
        if switch is None or threading.get_ident() in switch.callers:
            return config._attn_implementation
        return switch.own_attention


def _mask(*args: Any, config: Any, **options: Any) -> Any:
    name = _attention_for_this_thread(config)
    make = sdpa_mask if name == _ATTENTION else ALL_MASK_ATTENTION_FUNCTIONS[name]
    return make(*args, config=config, **options)


def _own_attention(module: Any, options: dict[str, Any]) -> Any:
    name = _attention_for_this_thread(module.config)
    if name not in (_ATTENTION, "eager"):
        return ALL_ATTENTION_FUNCTIONS[name]
    # Eager attention is not in the table. SDPA takes its mask, but would drop a sink or a cap.
    if options.get("s_aux") is None and options.get("softcap") is None:
        return ALL_ATTENTION_FUNCTIONS["sdpa"]
    if name == "eager":
        return sys.modules[type(module).__module__].eager_attention_forward
    raise UnsupportedError(
        f"{type(module).__name__} has sinks or a cap, and did not use the FP8 cache in a call that has one."
    )


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    if isinstance(key, NewTokens):
        return attend(module, query, key, attention_mask, options), None
    return _own_attention(module, options)(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, _mask)


def install(model: Any) -> None:
    """Hook each level at which the decoder can be called. A vision tower is left alone."""
    config = model.config.get_text_config()
    for module in model.modules():
        is_decoder = isinstance(module, PreTrainedModel) and module.config.get_text_config() is config
        if is_decoder and _enter not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_enter, with_kwargs=True)
            module.register_forward_hook(_leave, with_kwargs=True, always_call=True)
            module.register_forward_hook(_end_call, with_kwargs=True)
        if hasattr(type(module), "expand_kv"):
            module.expand_kv = partial(expand_kv, module)
