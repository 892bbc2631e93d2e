"""NVFP4 and FP8 quantization, GEMMs and attention for PyTorch."""

from lowprec import compat, nn, testing
from lowprec.activations import SwiGLU
from lowprec.checkpoints import load, load_into, save
from lowprec.dispatch import register_backend
from lowprec.envconfig.state import override, reload, settings
from lowprec.errors import LowprecError, LowprecWarning
from lowprec.evaluation.comparison import compare
from lowprec.formats import Format
from lowprec.integrations import peft as _peft  # noqa: F401
from lowprec.interfaces import GroupedMM, MoE, PagedAttention, Quantizer, ScaledMM, unmet
from lowprec.joining import concat, stack
from lowprec.kv_cache.generation import fp8_cache
from lowprec.nn.warmup import warmup
from lowprec.ops import (
    explain,
    gated_linear,
    gelu_mul_quantize,
    grouped_mm,
    linear,
    moe,
    paged_attention,
    prepare,
    quantize,
    rms_norm_quantize,
    scaled_mm,
    silu_mul_quantize,
    write_kv,
)
from lowprec.ptq.budget import choose_recipes
from lowprec.ptq.convert import quantize_model
from lowprec.ptq.dequantize import dequantize_model
from lowprec.ptq.summary import summary
from lowprec.tensor import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "Format",
    "GroupedMM",
    "LowprecError",
    "LowprecWarning",
    "MoE",
    "PagedAttention",
    "QuantizedTensor",
    "Quantizer",
    "ScaledMM",
    "SwiGLU",
    "choose_recipes",
    "compare",
    "compat",
    "concat",
    "dequantize_model",
    "explain",
    "fp8_cache",
    "gated_linear",
    "gelu_mul_quantize",
    "grouped_mm",
    "linear",
    "load",
    "load_into",
    "moe",
    "nn",
    "override",
    "paged_attention",
    "prepare",
    "quantize",
    "quantize_model",
    "register_backend",
    "reload",
    "rms_norm_quantize",
    "save",
    "scaled_mm",
    "settings",
    "silu_mul_quantize",
    "stack",
    "summary",
    "testing",
    "unmet",
    "warmup",
    "write_kv",
]
