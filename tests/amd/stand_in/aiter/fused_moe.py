import torch
import torch.nn.functional as F

from aiter import QuantType
from aiter.jit.core import encode, fp8_of, memory, recorded, require, scale_for

_BLOCK = 128


def _weights(w, scale, quant_type):
    require(w.dtype == fp8_of(w) and scale.dtype == torch.float32, "the chip's FP8 type and float32 scales")
    require(getattr(w, "is_shuffled", False), "a weight that is marked as shuffled")
    experts, n, k = w.shape
    row, column = torch.arange(n, device=w.device)[:, None], torch.arange(k, device=w.device)
    places = row // 16 * 16 * k + column // 16 * 256 + row % 16 * 16 + column % 16
    codes = memory(w, experts, n * k).float()[:, places]
    if quant_type is QuantType.per_Token:
        return codes * memory(scale, experts, n, 1)
    return codes * memory(scale, experts, n // _BLOCK, k // _BLOCK)[:, row // _BLOCK, column // _BLOCK]


def _rounded(row, dtype, quant_type):
    groups = row.float().view(-1, len(row) if quant_type is QuantType.per_Token else _BLOCK)
    scale = scale_for(groups, dtype, 0.0 if quant_type is QuantType.per_Token else 1e-10)
    # A row of zeros has no scale, and nothing says what comes of it.
    return (encode(groups, scale, dtype).float() * scale.masked_fill(scale == 0, torch.nan)).flatten()


@recorded
def fused_moe(hidden_states, w1, w2, topk_weight, topk_ids, *, expert_mask, quant_type, w1_scale, w2_scale):
    dtypes = (hidden_states.dtype, topk_weight.dtype, topk_ids.dtype, expert_mask.dtype)
    require(
        dtypes == (torch.bfloat16, torch.float32, torch.int32, torch.int32), "bfloat16, float32 and int32"
    )
    require(int(expert_mask.sum()) == len(w1) and not expert_mask[-1], "a mask with a last, absent expert")
    require(topk_ids.min() >= 0 and topk_ids.max() < len(expert_mask), "ids inside the mask")
    gate_up, down = _weights(w1, w1_scale, quant_type), _weights(w2, w2_scale, quant_type)
    x, ids, weights = (memory(each, *each.shape) for each in (hidden_states, topk_ids, topk_weight))
    out = torch.zeros_like(x)
    for token, row in enumerate(x):
        # Its sort has one place for each token and expert.
        for expert, weight in dict(zip(ids[token].tolist(), weights[token], strict=True)).items():
            if expert_mask[expert]:
                gate, up = (gate_up[expert] @ _rounded(row, w1.dtype, quant_type)).chunk(2)
                hidden = _rounded((F.silu(gate) * up).to(x.dtype), w1.dtype, quant_type)
                out[token] += (weight * (down[expert] @ hidden)).to(x.dtype)
    return out
