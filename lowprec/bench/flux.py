"""A forward pass of diffusers' Flux, beside bf16 and torchao's row-wise FP8. The host's time counts."""

import copy
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lowprec.bench import peers
from lowprec.bench.layers import checked_layer
from lowprec.bench.results import BF16, OURS, TORCHAO, Comparison, checked_error, gaussian
from lowprec.bench.timing import medians_in_turns
from lowprec.ptq.convert import quantize_model

FORMS = ("eager", "compiled by blocks", "compiled whole")
_RECIPE = "fp8_w8a8"
# Of FLUX.1's 19 + 38 blocks. The defaults are its widths.
_BLOCKS = {"num_layers": 2, "num_single_layers": 4}
_IMAGE_TOKENS = 4096
_TEXT_TOKENS = 512
# As in a pipeline's loop, the host queues one pass while the GPU runs the last.
_PASSES = 5
# From the bf16 model, with every layer in FP8. One layer is also checked against the reference backend.
_MODEL_ERROR = 0.2


def inputs_for(model: Any, image_tokens: int, text_tokens: int) -> dict[str, torch.Tensor]:
    config = model.config
    shapes = {
        "hidden_states": (1, image_tokens, config.in_channels),
        "encoder_hidden_states": (1, text_tokens, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
        "timestep": (1,),
        "img_ids": (image_tokens, len(config.axes_dims_rope)),
        "txt_ids": (text_tokens, len(config.axes_dims_rope)),
    }
    return {name: gaussian(*shape, device=model.device) for name, shape in shapes.items()}


def _rivals(original: Any, form: str) -> dict[str, Any]:
    """Compiling changes a model, so each form has its own copies."""
    ours = quantize_model(copy.deepcopy(original), _RECIPE, method="nearest")
    rivals = {OURS: ours, BF16: copy.deepcopy(original)}
    if peers.can_run(TORCHAO, original.device):
        rivals[TORCHAO] = peers.torchao_rowwise(copy.deepcopy(original))
    if form != "eager":
        torch.compiler.reset()
        for name, model in rivals.items():
            compile = model.compile if form == "compiled whole" else model.compile_repeated_blocks
            options = peers.TORCHAO_INDUCTOR_OPTIONS if name == TORCHAO else None
            compile(fullgraph=True, dynamic=False, options=options)
    return rivals


def _microseconds(model: Any, inputs: dict[str, torch.Tensor]) -> float:
    """For each pass. Fetching a value waits for the GPU."""
    start = time.perf_counter()
    for _ in range(_PASSES):
        result = model(**inputs).sample
    result[0, 0, 0].item()
    return 1e6 * (time.perf_counter() - start) / _PASSES


def compare(original: Any, form: str, inputs: dict[str, torch.Tensor]) -> Comparison:
    case = f"Flux, {_RECIPE}, {form}"
    rivals = _rivals(original, form)
    layer = rivals[OURS].transformer_blocks[0].attn.to_q
    x = gaussian(inputs["hidden_states"].shape[1], layer.in_features, device=original.device)
    backend, error = checked_layer(case, layer, x)
    expected = original(**inputs).sample.double()
    for name, model in rivals.items():
        checked_error(name, case, model(**inputs).sample, expected, _MODEL_ERROR)
    times = medians_in_turns(partial(_microseconds, inputs=inputs), rivals)
    return Comparison(case, (case,), backend, times, error)


def comparisons() -> Iterator[Comparison]:
    from diffusers import FluxTransformer2DModel

    with torch.device("cuda"):
        original = FluxTransformer2DModel(**_BLOCKS).bfloat16().eval()
    inputs = inputs_for(original, _IMAGE_TOKENS, _TEXT_TOKENS)
    for form in FORMS:
        yield compare(original, form, inputs)
