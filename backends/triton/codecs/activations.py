"""The activations of `lowprec/activations.py`, in float32, for use inside kernels."""

import math

import triton
import triton.language as tl

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
# tanh's form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x^2)).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715 * _LINEAR.value)


@triton.jit
def _times_sigmoid(x: tl.tensor, of: tl.tensor, SM: tl.constexpr = 0) -> tl.tensor:
    if SM:
        # Triton's `exp` and `/` guard ex2 and rcp against subnormals. A quarter of 1 + e^-x needs no guard.
        result = tl.inline_asm_elementwise(
            """{
            .reg .f32 t, quarter;
            mul.rn.f32 t, $2, 0fBFB8AA3B; // -log2(e)
            ex2.approx.ftz.f32 t, t;
            fma.rn.f32 t, t, 0.25, 0.25;
            rcp.approx.ftz.f32 t, t;
            mul.rn.f32 quarter, $1, 0.25;
            mul.rn.f32 $0, quarter, t;
            }""",
            "=r,r,r",
            [x, of],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    else:
        result = x / (1.0 + tl.exp(of * -1.0))
    return result


@triton.jit
def gate_factor(gate: tl.tensor, NAME: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        factor = _times_sigmoid(gate, gate, SM)
    elif NAME == "gelu":
        factor = 0.5 * gate * (1.0 + tl.erf(gate * _SQRT_HALF))
    else:
        tl.static_assert(NAME == "gelu_tanh")
        factor = _times_sigmoid(gate, gate * (_LINEAR + _CUBIC * gate * gate), SM)
    return factor


@triton.jit
def swiglu(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, up_offset: tl.tensor
) -> tl.tensor:
    """`minimum` and `clamp` would turn NaN into the limit."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return _times_sigmoid(gate, alpha * gate) * (up + up_offset)


@triton.jit
def squared_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x * x)
