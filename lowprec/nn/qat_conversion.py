"""Making a model ready for quantization-aware training."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from lowprec.nn import other_tools
from lowprec.nn.joined import joined_groups
from lowprec.nn.qat import QATLinear
from lowprec.nn.selection import DEFAULT_SKIP, LayerSelection, check_model, conv1d_class, swap_layers

ModelT = TypeVar("ModelT", bound=torch.nn.Module)


def prepare_qat(model: ModelT, skip: Iterable[str] = DEFAULT_SKIP) -> ModelT:
    """Put a `QATLinear` in place of each layer that `quantize_model` would replace, and return `model`.

    The parameters stay the same objects, except that the weight of GPT-2's Conv1D is transposed. Layers
    that an engine joins train under the global scale that they will share.
    """
    check_model(model)
    other_tools.check_not_offloaded(model)
    other_tools.check_not_quantized_elsewhere(model)
    selection = LayerSelection(model, "nvfp4_w4a4", skip)
    trained: dict[str, QATLinear] = {}
    for names in selection.tied:
        old: list[Any] = [model.get_submodule(name) for name in names]
        weight = old[0].weight
        if conv1d_class(old[0]):
            weight = torch.nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
        new = {layer: QATLinear(weight.shape[1], weight.shape[0], device="meta") for layer in old}
        for before, after in new.items():
            after.weight = weight
            after.bias = before.bias
        by_name = {name: new[layer] for name, layer in zip(names, old, strict=True)}
        swap_layers(model, by_name)
        trained |= by_name
    for group in joined_groups(trained):
        for name in group:
            trained[name].joined = tuple(trained[other] for other in group)
    selection.report(model, "prepare_qat")
    return model
