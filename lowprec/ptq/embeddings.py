"""Quantizing a model's embeddings, with the heads that are tied to them."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch

from lowprec.errors import ArgumentError
from lowprec.formats import Format
from lowprec.nn import other_tools
from lowprec.nn.embedding import Embedding, is_plain_table, table_format
from lowprec.nn.linear import Linear
from lowprec.nn.selection import LayerSelection, conv1d_class, is_linear, memory_of, obstacle, swap_layers
from lowprec.ptq.weights import check_weight, quantize_weight


def _tables(model: torch.nn.Module) -> set[Any]:
    """Of a transformers model only the tokens' tables: its code may read a table of positions directly."""
    owners: list[Any] = [each for each in model.modules() if hasattr(each, "get_input_embeddings")]
    found = set() if owners else set(model.modules())
    for owner in owners:
        with suppress(NotImplementedError):
            table = owner.get_input_embeddings()
            found.update(table.modules() if isinstance(table, torch.nn.Module) else ())
    return {each for each in found if isinstance(each, torch.nn.Embedding)}


class EmbeddingsConversion:
    """The embeddings' part of one call of `quantize_model`. It notes in `selection` what it leaves."""

    def __init__(
        self, model: torch.nn.Module, selection: LayerSelection, format: Format | str, method: str
    ) -> None:
        self.model = model
        self.format = table_format(format)
        self.method = method
        if not (tables := _tables(model)):
            raise ArgumentError(
                f"embeddings is set, but a {type(model).__name__} has no torch.nn.Embedding of tokens."
            )
        memories = {memory_of(table.weight) for table in tables if not isinstance(table, Embedding)}
        holders = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if memory_of(parameter) in memories:
                holders[memory_of(parameter)].append(name.rpartition(".")[0])
        self.tied: list[list[str]] = []
        for names in holders.values():
            names.sort(key=lambda name: model.get_submodule(name) not in tables)
            if reasons := [reason for name in names if (reason := self._reason(selection, name, names[0]))]:
                selection.skipped[names[0]] = reasons[0]
                continue
            check_weight(names[0], self._module(names[0]).weight)
            self.tied.append(names)
            for name in names:
                selection.skipped.pop(name, None)

    def _module(self, name: str) -> Any:
        return self.model.get_submodule(name)

    def _reason(self, selection: LayerSelection, name: str, table: str) -> str | None:
        """Why the table cannot be replaced for this holder of its weight."""
        module = self._module(name)
        if selection.is_in_own_skip(name):
            reason: str | None = "skip names it"
        elif module in other_tools.adapter_modules(self.model):
            reason = "it belongs to a PEFT adapter"
        elif not (is_plain_table(module) or is_linear(module)) or conv1d_class(module):
            reason = "it has a forward of its own, or a max_norm"
        elif not (module.weight.is_meta or module.weight.is_set_to(self._module(table).weight)):
            reason = "it reads the weight in another shape"
        else:
            reason = obstacle(module, self._module(name.rpartition(".")[0]), self.format)
        return reason if reason is None or name == table else f"{name} is tied to it, and {reason}"

    def replace_all(self) -> None:
        for names in self.tied:
            old = {name: self._module(name) for name in names}
            weight = quantize_weight(old[names[0]].weight, self.format, self.method, None)
            new: dict[torch.nn.Module, Embedding | Linear] = {}
            for module in dict.fromkeys(old.values()):
                new[module] = (
                    Linear(weight, module.bias)
                    if is_linear(module)
                    else Embedding(weight, module.padding_idx)
                )
                new[module].qweight = new[old[names[0]]].qweight
            swap_layers(self.model, {name: new[module] for name, module in old.items()})
