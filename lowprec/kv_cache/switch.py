"""Giving a model our attention for the calls that bring an FP8 cache, and for no other.

transformers reads the attention's name from the config, so hooks change that for the length of such a call.
Another thread's call can meet the changed name, and is passed on to the model's own attention.
Importing this imports transformers.
"""

import threading
from dataclasses import dataclass, field
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lowprec.kv_cache.paged_cache import NewTokens, PagedCache, attend

_ATTENTION = "lowprec"


@dataclass
class _Switch:
    own_attention: str
    # For each thread that is in a call with an FP8 cache, the outermost module of that call.
    callers: dict[int, Any] = field(default_factory=dict)


_switches: dict[int, _Switch] = {}  # by the id of a text config
_lock = threading.RLock()


def _enter(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _leave(model)  # torch runs no hook after a KeyboardInterrupt
    if any(isinstance(argument, PagedCache) for argument in (*args, *kwargs.values())):
        config = model.config.get_text_config()
        with _lock:
            switch = _switches.setdefault(id(config), _Switch(config._attn_implementation))
            switch.callers.setdefault(threading.get_ident(), model)
            config._attn_implementation = {"": _ATTENTION}


def _leave(model: Any, *_: Any) -> None:
    if not _switches:  # nothing else here can be traced by torch.compile
        return
    config = model.config.get_text_config()
    with _lock:
        switch = _switches.get(id(config))
        if switch and switch.callers.get(threading.get_ident()) is model:
            del switch.callers[threading.get_ident()]
            if not switch.callers:
                config._attn_implementation = {"": switch.own_attention}
                del _switches[id(config)]


def _attention_for_this_thread(config: Any) -> str:
    with _lock:
        switch = _switches.get(id(config))
        if switch is None or threading.get_ident() in switch.callers:
            return config._attn_implementation
        return switch.own_attention


def _mask(*args: Any, config: Any, **options: Any) -> Any:
    name = _attention_for_this_thread(config)
    make = sdpa_mask if name == _ATTENTION else ALL_MASK_ATTENTION_FUNCTIONS[name]
    return make(*args, config=config, **options)


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    if isinstance(key, NewTokens):
        return attend(module, query, key, attention_mask, options), None
    name = _attention_for_this_thread(module.config)
    # Eager attention is not in the table, and SDPA takes its mask.
    own = ALL_ATTENTION_FUNCTIONS["sdpa" if name in (_ATTENTION, "eager") else name]
    return own(module, query, key, value, attention_mask, **options)


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, _mask)


def install(model: Any) -> None:
    """Hook each level at which the decoder can be called. A vision tower is left alone."""
    config = model.config.get_text_config()
    for module in model.modules():
        is_decoder = isinstance(module, PreTrainedModel) and module.config.get_text_config() is config
        if is_decoder and _enter not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_enter, with_kwargs=True)
            module.register_forward_hook(_leave, always_call=True)
