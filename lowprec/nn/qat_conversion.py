"""Making a model ready for quantization-aware training."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from lowprec.formats import Format
from lowprec.nn.qat import QATLinear
from lowprec.nn.selection import DEFAULT_SKIP, Survey, conv1d_class, swap_layers

ModelT = TypeVar("ModelT", bound=torch.nn.Module)


def prepare_qat(model: ModelT, skip: Iterable[str] = DEFAULT_SKIP) -> ModelT:
    """Put a `QATLinear` in place of each layer that `quantize_model` would replace, and return `model`.

    The parameters stay the same objects, except that the weight of GPT-2's Conv1D is transposed.
    """
    survey = Survey(model, Format.NVFP4, skip)
    for names in survey.groups:
        old: list[Any] = [model.get_submodule(name) for name in names]
        weight = old[0].weight
        if conv1d_class(old[0]):
            weight = torch.nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
        new = {layer: QATLinear(weight.shape[1], weight.shape[0], device="meta") for layer in old}
        for before, after in new.items():
            after.weight, after.bias = weight, before.bias
        swap_layers(model, names, new)
    survey.report("prepare_qat")
    return model
