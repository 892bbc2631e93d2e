import pytest
import torch

import lowprec
from lowprec.testing.cases.base import width_for
from tests.helpers.support import (
    FNUZ,
    FP32,
    assert_rows_close,
    assert_same_bytes,
    assert_same_values,
    every_format,
    every_tiled_layout,
    exact_product,
    gaussian,
    prepared,
    uneven,
)


def values(q):
    return q.dequantize()


@every_format
@pytest.mark.parametrize("rows", [(128, 40), (40, 128, 7)])
def test_joined_matrices_keep_their_values_and_multiply(format, rows):
    parts = [lowprec.quantize(uneven(count, 192) * count, format) for count in rows]
    joined, x = lowprec.concat(parts), gaussian(3, 192)
    assert_same_values(values(joined), torch.cat([values(part) for part in parts]))
    assert (joined.format == "fp8_block") == (format == "fp8_block" and rows[0] == 128)
    assert_rows_close(lowprec.nn.Linear(joined)(x), exact_product(x, joined))


def test_fn_and_fnuz_and_prepared_parts_join():
    x = uneven(32, 64)
    parts = [lowprec.quantize(x, "fp8_token"), lowprec.quantize(x, "fp8_tensor", fp8_dtype=FNUZ)]
    assert_same_values(values(lowprec.concat(parts)), torch.cat([values(part) for part in parts]))
    q = lowprec.quantize(x, "nvfp4")
    assert_same_bytes(lowprec.concat([prepared(q), q]), lowprec.concat([q, q]))
    assert_same_bytes(prepared(q).shard(1, 1, 2), q.shard(1, 1, 2))


@every_format
@pytest.mark.parametrize("shape", [(256, 512), (130, 160), (2, 256, 64), (96,)])
def test_shards_keep_their_values_and_own_their_memory(format, shape):
    shape = (*shape[:-1], 2 * width_for(shape[-1] // 2, lowprec.Format(format)))
    q = lowprec.quantize(uneven(*shape), format)
    for dim in range(-1, len(shape)):
        shards = [q.shard(dim, rank, 2) for rank in range(2)]
        assert_same_values(torch.cat([values(shard) for shard in shards], dim), values(q))
        assert all(shard.data.untyped_storage().nbytes() == q.data.nbytes // 2 for shard in shards)
        assert shape != (256, 512) or {(each.format, each.group_size) for each in shards} == {
            (q.format, q.group_size)
        }


@every_tiled_layout
def test_a_layout_is_kept_and_a_joined_tensor_can_be_cut(layout):
    joined = lowprec.concat(
        [lowprec.quantize(uneven(20, 96) * size, "nvfp4", layout=layout) for size in (1, 9)]
    )
    for dim in (0, 1):
        shard = joined.shard(dim, 1, 2)
        assert shard.layout == layout
        assert_same_values(values(shard), values(joined).chunk(2, dim)[1])


Q = lowprec.quantize(torch.ones(6, 48, dtype=FP32), "nvfp4")


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("not divisible", lambda: Q.shard(0, 0, 4)),
        ("multiple of 16", lambda: Q.shard(1, 0, 2)),
        ("rank < world_size", lambda: Q.shard(0, 2, 2)),
        ("dim is 2", lambda: Q.shard(2, 0, 1)),
        ("list of QuantizedTensors", lambda: lowprec.concat([])),
        ("list of QuantizedTensors", lambda: lowprec.concat([Q, torch.ones(6, 48)])),
        (
            "part 1 is .*fp8_token",
            lambda: lowprec.concat([Q, lowprec.quantize(torch.ones(6, 48), "fp8_token")]),
        ),
        (r"part 1 is .*\(6, 16\)", lambda: lowprec.concat([Q, Q.shard(1, 0, 3)])),
    ],
)
def test_what_would_lose_something_is_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()
