"""Bad input raises an error that is ours, is a ValueError, and names the cause."""

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor, linear, quantize, scaled_mm
from tests.helpers.support import FN, INF, NAN

X = torch.ones(4, 64)
W4, W8 = quantize(torch.ones(8, 64), "nvfp4"), quantize(torch.ones(8, 64), "fp8_token")
parts = QuantizedTensor.from_parts

CASES = [
    ("nvfp8.*did you mean 'nvfp4'", lambda: quantize(X, "nvfp8")),
    ("format None", lambda: quantize(X, None)),
    ("torch.int32", lambda: quantize(X.int(), "nvfp4")),
    ("torch.float64", lambda: quantize(X.double(), "fp8_token")),
    ("Tensor, not list", lambda: quantize([1.0], "fp8_token")),
    ("not QuantizedTensor", lambda: quantize(W8, "fp8_token")),
    ("dense", lambda: quantize(X.to_sparse(), "fp8_token")),
    ("one dimension", lambda: quantize(X[0, 0], "fp8_tensor")),
    ("multiple of 16, not 24", lambda: quantize(X[:, :24], "nvfp4")),
    ("layout 'swizzled'", lambda: quantize(X, "nvfp4", layout="swizzled")),
    ("layout 'prepared'", lambda: W4.with_layout("prepared")),
    ("method 'best'", lambda: quantize(X, "nvfp4", method="best")),
    ("nvfp4 takes global_scale", lambda: quantize(X, "nvfp4", scale=1.0)),
    ("fp8_token takes scale", lambda: quantize(X, "fp8_token", global_scale=1.0)),
    ("fp8_dtype.*e5m2", lambda: quantize(X, "fp8_token", fp8_dtype=torch.float8_e5m2)),
    ("fp8_dtype does not apply", lambda: quantize(X, "nvfp4", fp8_dtype=FN)),
    ("group_size=32", lambda: quantize(X, "nvfp4", group_size=32)),
    ("group_size.*0", lambda: quantize(X, "fp8_group", group_size=0)),
    (r"scale.*\(4, 1\), not \(4,\)", lambda: quantize(X, "fp8_token", scale=torch.ones(4))),
    ("scale.*torch.int64", lambda: quantize(X, "fp8_tensor", scale=torch.tensor(1))),
    ("scale.*'1'", lambda: quantize(X, "fp8_tensor", scale="1")),
    ("scale is on device meta", lambda: quantize(X, "fp8_tensor", scale=torch.ones(1, device="meta"))),
    ("dtype.*torch.int8", lambda: W4.dequantize(torch.int8)),
    ("not a device", lambda: W4.to(torch.float16)),
    ("w must be a QuantizedTensor", lambda: scaled_mm(X, X)),
    ("w must be a QuantizedTensor", lambda: lowprec.prepare(X)),
    (r"\(4, 32\) and w \(8, 64\)", lambda: scaled_mm(X[:, :32], W4)),
    (r"\[B, M, K\]", lambda: scaled_mm(X, quantize(torch.ones(2, 8, 64), "fp8_token"))),
    (r"w must have shape.*\(64,\)", lambda: scaled_mm(X, quantize(X[0], "nvfp4"))),
    ("a is on device meta", lambda: scaled_mm(X.to("meta"), W4)),
    ("bias is on device meta", lambda: scaled_mm(X, W4, torch.ones(8, device="meta"))),
    (r"bias has shape \(1,\)", lambda: scaled_mm(X, W4, torch.ones(1))),
    ("bias's dtype", lambda: scaled_mm(X, W4, torch.ones(8).int())),
    ("out_dtype.*float8", lambda: scaled_mm(X, W4, out_dtype=FN)),
    ("a's dtype.*float8", lambda: scaled_mm(X.to(FN), W8)),
    ("input_scale.*activations", lambda: linear(X, W8, input_scale=1.0)),
    ("nvfp4 takes input_global_scale", lambda: linear(X, W4, activations="nvfp4", input_scale=1.0)),
    ("fp8_token data.*uint8", lambda: parts(W8.data.view(torch.uint8), W8.scale, "fp8_token")),
    ("nvfp4 data.*float32", lambda: parts(X, W4.scale, "nvfp4", global_scale=1)),
    ("nvfp4 scale.*float32", lambda: parts(W4.data, W4.scale.float(), "nvfp4", global_scale=1)),
    ("scale must be float32", lambda: parts(W8.data, W8.scale.half(), "fp8_token")),
    ("needs a global_scale", lambda: parts(W4.data, W4.scale, "nvfp4")),
    (r"scale has shape \(4, 8\)", lambda: parts(W4.data, W4.scale.t(), "nvfp4", global_scale=1)),
    (r"values of shape \(8, 32\)", lambda: parts(W4.data, W4.scale, "nvfp4", global_scale=1, shape=(8, 32))),
    ("add_ works in place", lambda: torch.Tensor.add_(X.clone(), W4)),
    ("must be even, not 63", lambda: lowprec.silu_mul_quantize(X[:, :63], "fp8_token")),
    ("multiple of 16, not 24", lambda: lowprec.silu_mul_quantize(X[:, :48], "nvfp4")),
    ("'128x4' is for nvfp4", lambda: quantize(X, "fp8_token", layout="128x4")),
    (
        r"\(128, 4\) in layout '128x4'",
        lambda: parts(W4.data, W4.scale, "nvfp4", global_scale=1, layout="128x4"),
    ),
    ("multiple of 16, not 24", lambda: lowprec.nn.QATLinear(24, 8)),
    ("Tensor, not list", lambda: lowprec.nn.Linear(W4)([1.0])),
    ("target 'hopper'", lambda: lowprec.testing.pretend("hopper").__enter__()),
    ("cannot describe", lambda: lowprec.explain(torch.mm, X, X)),
    ("recipe 'int4'", lambda: lowprec.quantize_model(torch.nn.Sequential(), "int4")),
    ("from_linear", lambda: lowprec.quantize_model(torch.nn.Linear(16, 16), "fp8_w8a8")),
    ("skip must", lambda: lowprec.quantize_model(torch.nn.Sequential(), "fp8_w8a8", skip=[3])),
    ("bias has shape", lambda: lowprec.nn.Linear(W4, torch.ones(3))),
]


@pytest.mark.fault(kind="alignment")
@pytest.mark.parametrize(("cause", "call"), CASES, ids=[cause for cause, _ in CASES])
def test_the_error_names_the_cause(cause, call):
    with pytest.raises(lowprec.LowprecError, match=cause) as caught:
        call()
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("value", [0.0, -1.0, NAN, INF, 1e-60])
@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(
    "call",
    [
        lambda s: quantize(X, "nvfp4", global_scale=s),
        lambda s: quantize(X, "fp8_tensor", scale=s),
        lambda s: linear(X, W8, activations="fp8_tensor", input_scale=s),
        lambda s: lowprec.nn.Linear(W4, activations="nvfp4", input_global_scale=s),
        lambda s: parts(W4.data, W4.scale, "nvfp4", global_scale=s),
        lambda s: parts(W8.data, W8.scale * s, "fp8_token"),
    ],
)
def test_a_scale_must_be_positive_and_finite(value, kind, call):
    with pytest.raises(lowprec.LowprecError, match="scale must be positive and finite"):
        call(kind(value))
