"""Whether a module of float experts can be replaced, and which layers route to one."""

import re
from typing import NamedTuple

import torch

from lowprec.formats import FLOAT_DTYPES
from lowprec.formats.recipes import Recipe
from lowprec.nn import other_tools
from lowprec.nn.experts import Experts
from lowprec.nn.experts_form import ExpertsForm
from lowprec.nn.recognition import Unrecognised, holds_experts, recognise

_ROUTER = re.compile(r"(^|_)(gate|router)$")


class SelectedExperts(NamedTuple):
    recipe: Recipe
    form: ExpertsForm


def _are_experts(module: torch.nn.Module) -> bool:
    inner = module.get_base_layer() if hasattr(type(module), "get_base_layer") else module  # type: ignore[operator]
    return isinstance(inner, Experts) or holds_experts(inner)


def routers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The gates beside experts, and all that they hold. A rounding error there would choose other experts."""
    return {
        part
        for block in model.modules()
        if any(_are_experts(child) for child in block.children())
        for name, child in block.named_children()
        if _ROUTER.search(name)
        for part in child.modules()
    }


def experts_form(model: torch.nn.Module, name: str, recipe: Recipe) -> ExpertsForm:
    """The form of the float experts `name`. It raises Unrecognised if they cannot take the recipe."""
    module = model.get_submodule(name)
    block = model.get_submodule(name.rpartition(".")[0])
    if other_tools.peft_method(block):
        raise Unrecognised("its adapter reads its weights directly")
    if other_tools.has_own_forward(module):
        raise Unrecognised("it has a forward of its own")
    if other_tools.has_hooks(module):
        raise Unrecognised("it has hooks, which a new layer would lose")
    for weight in module.parameters():
        if type(weight) is not torch.nn.Parameter:
            raise Unrecognised("its weights are not plain parameters")
        if weight.dtype not in FLOAT_DTYPES:
            raise Unrecognised(f"its weights are {weight.dtype}")
    form = recognise(module, block)
    if form.weights_on_input and other_tools.has_own_forward(block):
        raise Unrecognised("the block around it has a forward of its own")
    for spec in (format.spec for format in recipe if format and format.spec.needs_whole_blocks):
        for width in (form.hidden_size, form.intermediate_size):
            if width % (size := spec.block_columns or 1):
                raise Unrecognised(f"its width, {width}, is not a multiple of {size}")
    return form
