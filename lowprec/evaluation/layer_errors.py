"""Each quantized layer's own error: its output for the original's input, against the original's output."""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.nn import Linear
from lowprec.nn.selection import is_linear
from lowprec.printing import printable

_TOKENS = 64
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
Recording = dict[str, tuple[torch.Tensor, torch.Tensor]]


def record(model: Any, window: torch.Tensor) -> Recording:
    seen: Recording = {}

    def note(name: str, layer: Any, inputs: tuple[torch.Tensor, ...], out: torch.Tensor) -> None:
        seen[name] = inputs[0].to("cpu", copy=True), out.to("cpu", copy=True)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if is_linear(layer):
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        model(window[None, :_TOKENS], use_cache=False)
    return seen


def errors(model: torch.nn.Module, recording: Recording) -> dict[str, float]:
    """The mean over the tokens of the relative error."""
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and name in recording and recording[name][0].numel():
            x, expected = (part.to(layer.weight.device) for part in recording[name])
            if (shape := (expected.shape[-1], x.shape[-1])) != layer.weight.shape:
                raise ArgumentError(
                    f"{name} has shape {tuple(layer.weight.shape)}, and the original's {shape}; --plot needs "
                    "checkpoints of one model."
                )
            distance = (layer(x.to(layer.weight.dtype)).float() - expected).norm(dim=-1)
            found[name] = (distance / expected.float().norm(dim=-1).clamp(min=1e-30)).mean().item()
    return found


def plot(by_recipe: dict[str, dict[str, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.8 * len(by_recipe) + 0.4), layout="constrained")
    figure.suptitle(printable(title), **_LITERAL)
    for axes, (recipe, layers) in zip(
        figure.subplots(len(by_recipe), squeeze=False)[:, 0], by_recipe.items(), strict=True
    ):
        kinds = defaultdict(list)
        for name, error in layers.items():
            block = re.search(r"\.(\d+)\.(.+)", name)
            kinds[block[2] if block else name].append((int(block[1]) if block else 0, error))
        for points in kinds.values():
            axes.plot(*zip(*points, strict=True), marker=".")
        axes.set_title(printable(recipe), **_LITERAL)
        axes.set(xlabel="block", ylabel="relative error of the output", ylim=(0, None))
        legend = axes.legend(
            list(map(printable, kinds)), fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5)
        )
        for label in legend.get_texts():
            label.set(**_LITERAL)
    figure.savefig(path, dpi=100)
