"""Strict doubles of the Blackwell kernels. They compute real results, and refuse what the real ones refuse
or misread. Scales are placed and found by the published offsets, not by the library's own layouts."""

import enum
import functools
import types

import torch
import torch.nn.functional as F

from lowprec.backends.reference import nvfp4
from lowprec.interfaces import Operand
from tests.helpers.oracle import scale_offset
from tests.helpers.support import BF16, FN, FP16, FP32

LINEAR = Operand("nvfp4", torch.uint8, "linear", 16)


def up(count, size):
    return -(-count // size) * size


def offsets(layout, rows, columns, device):
    row, column = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    return scale_offset(layout, row, column, columns)


def e2m1(data):
    codes = torch.stack((data & 15, data >> 4), -1).flatten(-2).float()
    magnitude = codes % 8
    return torch.where(magnitude <= 4, magnitude / 2, torch.where(magnitude < 7, magnitude - 2, 6)) * (
        1 - 2 * (codes // 8)
    )


def decode(data, scale):
    """Dense rows with 128x4 scales, which are read as raw memory."""
    rows, blocks = len(data), data.shape[1] // 8
    assert data.is_contiguous() and scale.is_contiguous() and data.data_ptr() % 16 == 0
    assert scale.numel() == up(rows, 128) * up(blocks, 4)
    scales = scale.view(torch.uint8).flatten()[offsets("128x4", rows, blocks, data.device)].view(FN).float()
    return e2m1(data.view(torch.uint8)) * scales.repeat_interleave(16, 1)


def decode_mx(data, scale):
    assert data.is_contiguous() and scale.is_contiguous()
    codes = data.float() if data.dtype == FN else e2m1(data.view(torch.uint8))
    rows, blocks = len(codes), codes.shape[1] // 32
    assert scale.numel() == up(rows, 128) * up(blocks, 4)
    exponents = scale.view(torch.uint8).flatten()[offsets("128x4", rows, blocks, data.device)]
    return codes * torch.exp2(exponents.float() - 127).repeat_interleave(32, 1)


def recorded(method):
    @functools.wraps(method)
    def call(self, *arguments, **options):
        self.calls.append((method.__name__, arguments, options))
        return method(self, *arguments, **options)

    return call


class FlashInfer(types.ModuleType):
    class SfLayout(enum.Enum):
        layout_128x4, layout_8x4, layout_linear = range(3)

    def __init__(self, version="0.7.2", pads_rows=True):
        super().__init__("flashinfer")
        self.__version__, self.pads_rows, self.calls = version, pads_rows, []

    def options_of(self, function):
        return [options for name, _, options in self.calls if name == function]

    @recorded
    def nvfp4_quantize(self, a, a_global_sf, *, sfLayout, enable_pdl=None):
        assert a.dtype in (BF16, FP16) and a.ndim >= 2 and a.is_contiguous() and a.stride(-2) != 1
        assert (a_global_sf.dtype, a_global_sf.numel(), a_global_sf.device) == (FP32, 1, a.device)
        q = nvfp4.quantize(a, a_global_sf.view(()), LINEAR)
        scale, layout = q.scale.view(torch.uint8), sfLayout.name.removeprefix("layout_")
        if layout == "linear":
            return q.data, scale
        rows, blocks = scale.shape
        tiled = scale.new_zeros(up(rows, int(layout[:-2])), up(blocks, 4))
        tiled.view(-1)[offsets(layout, rows, blocks, a.device)] = scale
        tiled = tiled if self.pads_rows else tiled[:rows]
        return q.data, tiled.reshape(-1, blocks) if self.__version__ == "0.6.7" else tiled

    @recorded
    def mm_fp4(
        self, a, b, a_descale, b_descale, *, out_dtype, backend, alpha=None, block_size=16, use_nvfp4=True
    ):
        assert (backend, block_size) == (("cutlass", 16) if use_nvfp4 else ("cudnn", 32))
        assert out_dtype in (BF16, FP16) and a_descale.dtype == b_descale.dtype == torch.uint8
        assert a.dtype == b.dtype == torch.uint8 and a.ndim == b.ndim == 2
        assert a.shape[1] % 16 == 0 and b.shape[1] % 32 == 0
        if not use_nvfp4:
            assert alpha is None and a_descale.ndim == b_descale.ndim == 2
            return (decode_mx(a, a_descale) @ decode_mx(b.T, b_descale.T).T).to(out_dtype)
        assert (alpha.dtype, alpha.numel()) == (FP32, 1)
        return (decode(a, a_descale) @ decode(b.T, b_descale.T).T * alpha).to(out_dtype)

    @recorded
    def mm_mxfp8(self, a, b, a_descale, b_descale, *, out_dtype, backend):
        assert backend == "cutlass" and out_dtype in (BF16, FP16)
        assert a.dtype == b.dtype == FN and min(b.shape) >= 128 and b.shape[1] % 32 == 0
        assert all((scale.dtype, scale.ndim) == (torch.uint8, 1) for scale in (a_descale, b_descale))
        return (decode_mx(a, a_descale) @ decode_mx(b.T, b_descale).T).to(out_dtype)

    @recorded
    def cutlass_fused_moe(
        self,
        input,
        token_selected_experts,
        token_final_scales,
        fc1_expert_weights,
        fc2_expert_weights,
        output_dtype,
        quant_scales,
        *,
        output,
        enable_pdl=None,
        use_fused_finalize=True,
    ):
        given = (input, token_selected_experts, token_final_scales, fc1_expert_weights, fc2_expert_weights)
        assert [each.dtype for each in given] == [output_dtype, torch.int32, FP32, torch.int64, torch.int64]
        assert all(each.is_contiguous() for each in (*given, *quant_scales)) and output_dtype in (BF16, FP16)
        assert not use_fused_finalize, "that adds by atomics"
        experts = len(fc1_expert_weights)

        def project(row, expert, weights, act_global, block_scales, multipliers):
            assert act_global.shape in ((), (experts,)) and multipliers.shape == (experts,)
            assert block_scales.dtype == torch.int32 and block_scales.shape[:2] == weights.shape[:2]
            # It does not mark NaN or Inf.
            q = nvfp4.quantize(row.nan_to_num(0)[None], act_global.expand(experts)[expert], LINEAR)
            values = e2m1(q.data) * q.scale.float().repeat_interleave(16, 1)
            return (
                decode(weights[expert].view(torch.uint8), block_scales[expert].view(torch.uint8)) @ values[0]
            ) * multipliers[expert]

        for token, ids in enumerate(token_selected_experts.tolist()):
            total = torch.zeros_like(input[token], dtype=FP32)
            for slot, expert in enumerate(ids):
                # Its sort finds only the first slot of an id.
                if 0 <= expert < experts and ids.index(expert) == slot:
                    up, gate = (
                        project(input[token], expert, fc1_expert_weights, *quant_scales[:3])
                        .to(output_dtype)
                        .float()
                        .chunk(2)
                    )
                    hidden = (F.silu(gate) * up).to(output_dtype)
                    total += token_final_scales[token, slot] * project(
                        hidden, expert, fc2_expert_weights, *quant_scales[3:]
                    )
            output[token] = total

    @recorded
    def bmm_fp8(self, A, B, A_scale, B_scale, *, dtype, backend):
        assert backend == "cublas" and dtype in (BF16, FP16)
        assert (
            A.dtype == B.dtype == FN and A.ndim == B.ndim == 3 and A.is_contiguous() and B.mT.is_contiguous()
        )
        assert A_scale.numel() == B_scale.numel() == 1 and A.shape[2] % 16 == B.shape[2] % 16 == 0
        return (A.float() @ B.float() * A_scale * B_scale).to(dtype)


def torch_scaled_mm(
    mat_a, mat_b, scale_a, recipe_a, scale_b, recipe_b, swizzle_a, swizzle_b, bias, output_dtype
):
    """`torch.nn.functional.scaled_mm` with two-level NVFP4 scales, which both multiply."""
    assert (
        mat_a.dtype == mat_b.dtype == torch.float4_e2m1fn_x2
        and mat_a.shape[1] % 16 == mat_b.shape[1] % 16 == 0
    )
    assert recipe_a == recipe_b == [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    assert swizzle_a[0] == swizzle_b[0] == F.SwizzleType.SWIZZLE_32_4_4
    assert all(
        (block.dtype, outer.dtype, outer.numel()) == (FN, FP32, 1) for block, outer in (scale_a, scale_b)
    )
    assert bias is None or bias.dtype == output_dtype != FP32
    out = decode(mat_a, scale_a[0]) @ decode(mat_b.t(), scale_b[0]).T * scale_a[1] * scale_b[1]
    return (out if bias is None else out + bias).to(output_dtype)


def torch_mx_scaled_mm(
    mat_a, mat_b, scale_a, recipe_a, scale_b, recipe_b, swizzle_a, swizzle_b, bias, output_dtype
):
    """`torch.nn.functional.scaled_mm` with MX scales."""

    assert scale_a.dtype == scale_b.dtype == torch.float8_e8m0fnu
    assert mat_a.dtype == mat_b.dtype in (FN, torch.float4_e2m1fn_x2)
    assert mat_a.shape[1] % 16 == mat_b.shape[1] % 16 == 0
    assert recipe_a == recipe_b == F.ScalingType.BlockWise1x32
    assert swizzle_a == swizzle_b == F.SwizzleType.SWIZZLE_32_4_4
    assert bias is None or bias.dtype == output_dtype != FP32
    out = decode_mx(mat_a, scale_a) @ decode_mx(mat_b.t(), scale_b).T
    return (out if bias is None else out + bias).to(output_dtype)


def interpreted_dot_scaled(builder, lhs, lhs_scale, lhs_format, rhs, rhs_scale, rhs_format, *rest):
    """`tl.dot_scaled` as Triton documents it. Its interpreter takes all scales for E8M0."""

    def values(data, scale):
        scales = torch.tensor(scale.data.copy()).view(torch.uint8).view(FN).float()
        return e2m1(torch.tensor(data.copy())) * scales.repeat_interleave(16, 1)

    sums = rest[-1]
    return type(sums)(
        sums.data + (values(lhs.data, lhs_scale) @ values(rhs.data.T, rhs_scale).T).numpy(), sums.dtype
    )
