"""A vLLM plug-in with plain torch in the place of the C++ CPU library, which vLLM's CUDA wheel lacks."""

import torch
import torch.nn.functional as F

_FP8 = torch.float8_e4m3fn
_libraries = []


def _side_by_side(keys):
    """The cache's keys and values, laid out as FlashAttention's are. vLLM's CPU backend never reads them."""
    pages, heads, slots, size = keys.shape
    return keys.as_strided((pages, heads, slots, 2 * size), (*keys.stride()[:2], 2 * size, 1)).chunk(2, -1)


def _write_cache(key, value, keys, values, slots, isa, k_scale=1.0, v_scale=1.0, kv_cache_dtype="auto"):
    """A cache is [pages, heads, page size, head size]. A negative slot is padding."""
    keys, values = _side_by_side(keys)
    is_real = slots >= 0
    pages, offsets = slots[is_real] // keys.shape[2], slots[is_real] % keys.shape[2]
    for new, cache, scale in ((key, keys, k_scale), (value, values, v_scale)):
        if kv_cache_dtype.startswith("fp8"):
            new = (new.float() / scale).clamp(-448, 448).to(_FP8).view(cache.dtype)
        cache[pages, :, offsets] = new[is_real]


def _read_cache(cache, pages, length, scale, dtype):
    tokens = cache[pages].movedim(1, 0).flatten(1, 2)[:, :length]
    return (tokens.view(_FP8).float() * scale).to(dtype) if cache.itemsize == 1 else tokens


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    assert options["causal"] and options["alibi_slopes"] is None and not options["softcap"]
    key_cache, value_cache = _side_by_side(key_cache)
    window, sinks = options["sliding_window"], options["s_aux"]
    starts = query_start_loc.tolist()
    for start, end, length, pages in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        pages = pages[: -(-length // key_cache.shape[2])].long()
        repeats = query.shape[1] // key_cache.shape[1]
        keys, values = (
            _read_cache(cache, pages, length, options.get(scale, 1.0), query.dtype).repeat_interleave(
                repeats, 0
            )
            for cache, scale in ((key_cache, "k_scale"), (value_cache, "v_scale"))
        )
        scores = query[start:end].movedim(1, 0).float() @ keys.float().mT * options["scale"]
        ages = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores.masked_fill_((ages < 0) | (ages >= (window if window > 0 else length)), -torch.inf)
        scores = F.pad(scores, (0, 1), value=-torch.inf)
        if sinks is not None:
            scores[..., -1] = sinks[:, None]
        output[start:end] = (scores.softmax(-1)[..., :-1] @ values.float()).movedim(0, 1)


def register():
    if _libraries:
        return
    from vllm import _cpu_ops
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends import cpu_attn

    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    _libraries.append(library)
    # These need no instruction set.
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = lambda dtype: dtype != "fp8_e5m2"
    # vLLM imports each model's file in a new process first, lest it start CUDA. That takes half a minute.
    registry._run_in_subprocess = lambda function: function()
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
    _cpu_ops.cpu_attention_with_kv_cache = _attend
