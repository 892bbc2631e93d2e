"""A layer's write and its attention as one call, for `fp8_cache`.

Eager decoding is bound by the host, and repeats the same shapes in each layer and at each token. So a decode
step goes through the call cache, and a hit only allocates and launches.
"""

from functools import partial
from typing import Any

import torch

from lowprec.dispatch import plan_for
from lowprec.interfaces import Cache, Sequences
from lowprec.interfaces.attention import BindablePlan
from lowprec.ops import attention, calls
from lowprec.ops.attention_problems import Options, attention_problem, write_problem
from lowprec.platform import real_target


def _in_two_calls(options: Options, grows_scales: bool, *tensors: Any) -> torch.Tensor:
    query, key, value, *parts, slots, tables, kv_lens, sinks = tensors
    cache = Cache(*parts)
    attention.append(key, value, cache, slots, grows_scales)
    return attention.attend(query, cache, Sequences(tables, kv_lens, None), options._replace(sinks=sinks))


def _bind(settings: tuple[Options, bool], *tensors: Any) -> calls.Bound:
    query, key, value, *parts, slots, tables, kv_lens, sinks = tensors
    options, grows_scales = settings[0]._replace(sinks=sinks), settings[1]
    cache = Cache(*parts)
    sequences = Sequences(tables, kv_lens, None)
    target = real_target(query.device)
    writer = plan_for(write_problem(target, cache, grows_scales))
    attender = plan_for(attention_problem(target, query, cache, sequences, options))
    write = attend = None
    if isinstance(writer, BindablePlan) and isinstance(attender, BindablePlan):
        # Writing the same tokens twice changes nothing.
        write = writer.bind(key, value, cache, slots)
        attend = write and attender.bind(query, cache, sequences, options.softmax_scale, **options.extras())
    if write is None or attend is None:
        return partial(_in_two_calls, *settings)

    def run(query: Any, key: Any, value: Any, *rest: Any) -> torch.Tensor:
        *cache, slots, tables, kv_lens, sinks = rest
        write(key, value, *cache, slots)
        return attend(query, *cache, tables, kv_lens, *(() if sinks is None else (sinks,)))

    return run


_KEYS = 3  # the cache's, among a call's tensors
_without_dispatcher = calls.shortcut(_bind, _KEYS)


def decode(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: Cache,
    slots: torch.Tensor,
    sequences: Sequences,
    options: Options,
    grows_scales: bool,
) -> torch.Tensor:
    """`append`, and then `attend` for one token of each sequence."""
    tensors = (query, key, value, *cache, slots, sequences.block_tables, sequences.kv_lens, options.sinks)
    settings = (options if options.sinks is None else options._replace(sinks=None), grows_scales)
    out = _without_dispatcher(settings, *tensors)
    return _in_two_calls(*settings, *tensors) if out is None else out
