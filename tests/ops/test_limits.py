"""Past a limit a call is refused before it allocates. The tensors here are views of one value."""

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor, linear, quantize, scaled_mm, silu_mul_quantize
from tests.helpers.support import BF16, FN

I32, U8 = torch.int32, torch.uint8


def huge(*shape, dtype=BF16):
    return torch.zeros((), dtype=dtype).expand(shape)


def fp8(*shape):
    return QuantizedTensor.from_parts(huge(*shape, dtype=FN), torch.ones(1), "fp8_tensor")


def tiled(k):
    data, scale = huge(8, k // 2, dtype=U8), huge(8, k // 16, dtype=FN)
    return QuantizedTensor.from_parts(data, scale, "nvfp4", global_scale=1, layout="8x4")


def attention(tokens=1, heads=1, sequences=1, entries=1, pages=1, page=16, kv_heads=1, size=8):
    cache, indices = huge(pages, page, kv_heads, size, dtype=FN), huge(sequences + 1, entries, dtype=I32)
    query = huge(tokens, heads * kv_heads, size)
    return lowprec.paged_attention, query, cache, cache, indices[1:], indices[1:, 0], 1, 1, indices[:, 0]


def write(tokens=1, kv_heads=1):
    x, cache = huge(tokens, kv_heads, 1), torch.zeros(1, 1, kv_heads, 1, dtype=FN)
    return lowprec.write_kv, x, x, cache, cache.clone(), huge(tokens, dtype=I32)


# The largest size that is allowed, the step to the next one, the refusal's words, and the call.
CASES = [
    (2**30, 1, "x has .* rows", lambda size: (quantize, huge(size, 16), "nvfp4")),
    (2**29, 1, "x has .* rows", lambda size: (quantize, huge(2, size, 1), "fp8_block")),
    (2**30, 1, "x has .* columns", lambda size: (quantize, huge(size), "fp8_tensor")),
    (2**30, 1, "x has .* columns", lambda size: (silu_mul_quantize, huge(2 * size), "fp8_token")),
    (2**30, 1, "tensor has .* rows", lambda size: (fp8(size, 2).dequantize,)),
    (2**26, 64, "tensor has .* in layout '8x4'", lambda size: (tiled(size).dequantize,)),
    (2**30, 1, "input has .* rows", lambda size: (scaled_mm, huge(size, 16), fp8(16, 16))),
    (2**30, 1, "w has .* rows", lambda size: (scaled_mm, fp8(1, 16), fp8(size, 16))),
    (2**30, 1, "input has .* columns", lambda size: (scaled_mm, fp8(1, size), fp8(1, size))),
    (2**26, 1, "w has .* rows", lambda size: (scaled_mm, huge(size, 1, 1), fp8(size, 16, 1))),
    (2**26, 64, "w has .* in layout '8x4'", lambda size: (linear, huge(1, size), tiled(size))),
    (2**30, 1, "x has .* rows", lambda size: (linear, huge(size, 16), fp8(16, 16), None, "fp8_token")),
    (2**25, 1, "query has", lambda size: attention(tokens=size, heads=32)),
    (2**25, 1, "kv_lens has", lambda size: attention(sequences=size, heads=32)),
    (2**26, 1, "block_tables has", lambda size: attention(entries=size)),
    (2**30, 1, "key_cache has .* pages", lambda size: attention(pages=size)),
    (2**30, 1, "slots in a page", lambda size: attention(page=size)),
    (2**12, 1, "KV heads", lambda size: attention(kv_heads=size)),
    (2**16, 1, "values in a head", lambda size: attention(size=size)),
    (2**12, 1, "KV heads", lambda size: write(kv_heads=size)),
    (2**30, 1, "key has .* tokens", write),
]


@pytest.mark.parametrize(("largest", "step", "cause", "call"), CASES, ids=[case[2] for case in CASES])
def test_the_largest_size_gets_a_backend_and_the_next_is_refused(largest, step, cause, call):
    assert lowprec.explain(*call(largest)).backend == "reference"
    function, *arguments = call(largest + step)
    with pytest.raises(lowprec.LowprecError, match=f"{cause}.*the limit is") as caught:
        function(*arguments)
    assert isinstance(caught.value, ValueError)


def test_a_compiled_call_is_refused_too():
    function = torch.compile(lambda x: quantize(x, "nvfp4", layout="128x4"), backend="eager", fullgraph=True)
    with pytest.raises(lowprec.LowprecError, match=r"67,108,880 columns in layout '128x4'.*67,108,864"):
        function(huge(1, 2**26 + 16))
