"""Sinks, capped scores, the log-sum, and values of another head size than the keys."""

import math

import pytest
import torch

import lowprec
from lowprec.accuracy.paged import log_sums_close
from lowprec.backends.reference import attention as reference
from tests.helpers.paged import assert_attention_close, batch, indices
from tests.helpers.support import DEVICE, FN, FP32, NAN

pytestmark = pytest.mark.usefixtures("attention")
decode_and_prefill = pytest.mark.parametrize("query_lens", [None, [1, 12]], ids=["decode", "prefill"])


def sinks(*logits):
    return torch.tensor(logits, device=DEVICE)


def test_two_keys_and_a_sink_give_the_answer_worked_out_from_the_formulas():
    keys, values = torch.zeros(1, 2, 1, 32, device=DEVICE), torch.zeros(1, 2, 1, 2, device=DEVICE)
    keys[0, :, 0, 0] = torch.tensor([8.0, -2.0])
    values[0, :, 0] = torch.eye(2)
    out, lse = lowprec.paged_attention(
        torch.ones(1, 1, 32, device=DEVICE),
        keys.to(FN),
        values.to(FN),
        indices([[0]]),
        indices([2]),
        softmax_scale=0.5,
        sinks=sinks(3.0),
        softcap=2.0,
        return_lse=True,
    )
    # The cap comes after the scale, and leaves the sink alone.
    weights = [math.exp(2 * math.tanh(4 / 2)), math.exp(2 * math.tanh(-1 / 2))]
    total = sum(weights) + math.exp(3)
    assert out.flatten().tolist() == pytest.approx([weight / total for weight in weights], rel=1e-3)
    assert lse.item() == pytest.approx(math.log(total), abs=1e-4)


@pytest.mark.parametrize("softcap", [1e-3, 12.0, 1e7, 1e37])
def test_a_cap_of_any_size_keeps_the_scores_precise(softcap):
    paged = batch([40], dtype=FP32)
    paged.query = paged.query.half().float()
    paged.check(bound=1e-3, softcap=softcap, return_lse=True)


@decode_and_prefill
def test_sinks_may_be_absent_or_overwhelming(query_lens):
    paged = batch([300, 20], query_lens)
    out, lse = paged.run(sinks=sinks(-math.inf, -1e30, 60.0, 1e30), return_lse=True)
    plain, plain_lse = paged.exact(return_lse=True)
    assert_attention_close(out[:, :2], plain[:, :2])
    assert_attention_close(out[:, 2], plain[:, 2] * (plain_lse[:, 2, None] - 60).exp())
    assert not out[:, 3].any()
    log_sums_close(lse[:, :2].cpu(), plain_lse[:, :2], 1e-3)
    torch.testing.assert_close(lse[:, 2:], sinks(60.0, 1e30).expand(len(lse), 2))


def test_a_nan_sink_spoils_only_its_own_head():
    paged = batch([300, 20])
    out, lse = paged.run(sinks=sinks(0.0, NAN, 0.0, 0.0), return_lse=True)
    for result in (out.isnan().all(2), out.isnan().any(2), lse.isnan()):
        assert result.tolist() == [[False, True, False, False]] * 2


@pytest.mark.fault(kind="padding-entry")
@pytest.mark.parametrize("logits", [None, (-1.0, 0.0, 1.0, 2.0)])
def test_a_query_with_no_key_has_the_log_sum_of_its_sink_or_of_nothing(logits):
    paged = batch([3, 0, 9], [12, 2, 3])
    paged.cu_query_lens[-1] = 15
    _, lse = paged.check(sinks=logits and sinks(*logits), return_lse=True)
    torch.testing.assert_close(lse[[0, 8, 12, 13]], sinks(*logits or [-math.inf] * 4).expand(4, 4))
    assert (lse[15:] == -math.inf).all()


@pytest.mark.fault(kind="empty-batch")
def test_an_empty_batch_gives_results_of_the_values_head_size():
    paged = batch([4], [2], value_size=24)
    nothing = {"block_tables": paged.block_tables[:0], "kv_lens": indices([]), "cu_query_lens": indices([0])}
    out, lse = paged.run(**nothing, return_lse=True)
    assert out.shape == (2, 4, 24) and not out.any()
    assert lse.shape == (2, 4) and (lse == -math.inf).all()


@pytest.mark.parametrize("length", [40, 300], ids=["whole", "split"])
@pytest.mark.parametrize(("name", "value"), [("block_tables", -1), ("kv_lens", -3)])
def test_an_index_out_of_range_spoils_the_log_sum_too(attention, length, name, value):
    paged = batch([20, length])
    getattr(paged, name).view(2, -1)[1, 0] = value
    if attention == "reference":
        with pytest.raises(ValueError, match=name):
            paged.run(return_lse=True)
    else:
        assert paged.run(return_lse=True)[1].isnan().tolist() == [[False] * 4, [True] * 4]


def test_a_chunked_prefill_merges_to_the_whole_by_its_log_sums():
    paged, logits = batch([44], [12], value_size=32), sinks(1.0, 2.0, 3.0, 4.0)
    tables = paged.block_tables
    old = paged.run(kv_lens=indices([32]), causal=False, softcap=2.0, return_lse=True)
    new = paged.run(
        block_tables=tables[:, 2:], kv_lens=indices([12]), softcap=2.0, sinks=logits, return_lse=True
    )
    outs, log_sums = (torch.stack(parts).float() for parts in zip(old, new, strict=True))
    merged = (outs * log_sums.softmax(0)[..., None]).sum(0)
    assert_attention_close(merged, paged.exact(softcap=2.0, sinks=logits))


@pytest.mark.parametrize("attention", ["reference"], indirect=True)
def test_the_reference_widens_a_bounded_number_of_keys_at_a_time(monkeypatch):
    counts, history = [], reference._history

    def counted(cache, table, positions, sequence):
        counts.append(len(positions))
        return history(cache, table, positions, sequence)

    monkeypatch.setattr(reference, "_history", counted)
    monkeypatch.setattr(reference, "_VALUES_AT_ONCE", 16 * 2 * 128)
    batch([70], [40]).check(window=25, sinks=sinks(1.0, 2.0, 3.0, 4.0), return_lse=True)
    assert counts == [16] * 4
