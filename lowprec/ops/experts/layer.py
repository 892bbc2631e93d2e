"""`moe`: a whole layer of experts, after its router."""

from collections.abc import Iterator
from typing import Any

import torch

from lowprec import validation
from lowprec.activations import SwiGLU, parse_activation
from lowprec.formats import Format
from lowprec.formats.recipes import RECIPES
from lowprec.interfaces import MoE, MoEProblem
from lowprec.ops.experts import layer_call
from lowprec.ops.experts.layer_problems import Options, checked
from lowprec.ops.experts.problems import check_stack
from lowprec.ops.operation import EXAMPLE_SIDE, Example, Operation, example_values
from lowprec.ops.preparation import prepare
from lowprec.ops.quantization import quantize
from lowprec.packing import packing_of
from lowprec.platform import Target
from lowprec.tensor import QuantizedTensor, plain_data

_EXAMPLE_EXPERTS = 8
_EXAMPLE_INNER = 512
_EXAMPLE_TOP_K = 2


def _parts(name: str, w: QuantizedTensor, bias: Any, input_scale: Any) -> tuple[Any, ...]:
    check_stack(name, w)
    if input_scale is not None and not isinstance(input_scale, torch.Tensor):
        # A number would miss the cache of calls.
        input_scale = validation.as_scale(f"{name}_input_scale", input_scale, (), w.device)
    return plain_data(w), w.scale, w.global_scale, bias, input_scale


def _arguments(
    x: Any,
    gate_up: Any,
    down: Any,
    topk_ids: Any,
    topk_weights: Any,
    *,
    act_fn: Any,
    activations: Any,
    gate_up_bias: Any,
    down_bias: Any,
    weights_on_input: Any,
    gate_up_input_scale: Any,
    down_input_scale: Any,
) -> tuple[Any, ...]:
    first = _parts("gate_up", gate_up, gate_up_bias, gate_up_input_scale)
    second = _parts("down", down, down_bias, down_input_scale)
    activation = parse_activation(act_fn)
    options = Options(packing_of(gate_up), packing_of(down), activation, activations, bool(weights_on_input))
    return options, x, topk_ids, topk_weights, *first, *second


def moe(
    x: torch.Tensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    act_fn: str | SwiGLU = "silu",
    activations: Format | str | None = None,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    weights_on_input: bool = False,
    gate_up_input_scale: validation.Scale | None = None,
    down_input_scale: validation.Scale | None = None,
) -> torch.Tensor:
    """Each token of `x` [T, H] through its experts `topk_ids` [T, k], summed under `topk_weights`.

    `gate_up` is [E, 2I, H] with the gate's rows first, or [E, I, H] for "relu2", and `down` is [E, H, I].
    An id outside [0, E) is skipped. With `weights_on_input`, the weights scale each expert's input instead.
    """
    arguments = _arguments(
        x,
        gate_up,
        down,
        topk_ids,
        topk_weights,
        act_fn=act_fn,
        activations=activations,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        weights_on_input=weights_on_input,
        gate_up_input_scale=gate_up_input_scale,
        down_input_scale=down_input_scale,
    )
    return layer_call.run_experts(*arguments)


def _problem(target: Target, options: Options, *tensors: Any) -> MoEProblem:
    return checked(options, *tensors).problem(target, options)


def _examples(device: torch.device | str) -> Iterator[Example]:
    x = example_values(device, EXAMPLE_SIDE, EXAMPLE_SIDE)
    gate_up = example_values(device, _EXAMPLE_EXPERTS, 2 * _EXAMPLE_INNER, EXAMPLE_SIDE)
    down = example_values(device, _EXAMPLE_EXPERTS, EXAMPLE_SIDE, _EXAMPLE_INNER)
    weights, ids = x[:, :_EXAMPLE_EXPERTS].softmax(-1).topk(_EXAMPLE_TOP_K)
    for name, recipe in RECIPES.items():
        stacks = [prepare(quantize(each, recipe.weights)) for each in (gate_up, down)]
        yield Example(name, (x, *stacks, ids, weights), {"activations": recipe.activations})


MOE = Operation(moe, MoE, layer_call.OPERATOR, _arguments, _problem, _examples)
