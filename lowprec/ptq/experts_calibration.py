"""What calibration shows of each expert."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from lowprec.nn.experts_form import ExpertsForm
from lowprec.ptq.calibration import Batch, InputStatistics, row_norms

# An expert that got fewer tokens than this takes its static scale from this many of the module's too.
SAMPLE_ROWS = 64


class Routed(NamedTuple):
    """One call's tokens, less the padding, and the experts that each goes to."""

    x: torch.Tensor
    ids: torch.Tensor

    def rows_of(self, expert: int) -> torch.Tensor:
        return self.x[(self.ids == expert).any(1)]


def _routed(form: ExpertsForm, batch: Batch, x: torch.Tensor, ids: Any = None, *unused: Any) -> Routed:
    if not form.weights_on_input:
        return Routed(batch.real_rows(x), batch.real_rows(ids))
    # Every expert gets every token, as zeros if the token did not choose it.
    by_expert = [batch.real_rows(rows) for rows in x.view(form.num_experts, -1, form.hidden_size)]
    chosen = [rows[rows.any(1)] for rows in by_expert]
    owners = [torch.full((len(rows), 1), expert, device=x.device) for expert, rows in enumerate(chosen)]
    return Routed(torch.cat(chosen), torch.cat(owners))


@contextmanager
def watching_experts(
    model: torch.nn.Module, forms: Mapping[str, ExpertsForm], see: Callable[[str, Routed], None], batch: Batch
) -> Iterator[None]:
    """Show `see` each call of these float experts."""

    def hook(name: str, module: Any, args: Any, kwargs: Any) -> None:
        see(name, _routed(forms[name], batch, *args, *kwargs.values()))

    with ExitStack() as hooks:
        for name in forms:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(hook, name), with_kwargs=True))
        yield


class ExpertsStatistics:
    """The module's input and, if the recipe has static scales, that of each expert's down projection."""

    def __init__(self, name: str, form: ExpertsForm, is_static: bool) -> None:
        self.name = name
        self.form = form
        self.input = InputStatistics()
        self.hidden = [InputStatistics() for _ in range(form.num_experts if is_static else 0)]
        self.tokens = torch.zeros(form.num_experts, dtype=torch.int64, device="cpu")
        self._largest: list[torch.Tensor] = []

    def add(self, module: torch.nn.Module, routed: Routed) -> None:
        self.input.add(routed.x)
        self.input.check_finite(self.name)
        ids = routed.ids[(routed.ids >= 0) & (routed.ids < len(self.tokens))]
        self.tokens += ids.cpu().bincount(minlength=len(self.tokens))
        if self.hidden:
            for expert in ids.unique().tolist():
                self._add_hidden(module, expert, routed.rows_of(expert))
            rows = torch.cat([*self._largest, routed.x])
            self._largest = [rows[row_norms(rows).topk(min(SAMPLE_ROWS, len(rows))).indices]]

    def _add_hidden(self, module: torch.nn.Module, expert: int, rows: torch.Tensor) -> None:
        self.hidden[expert].add(self.form.hidden(module, expert, rows))
        self.hidden[expert].check_finite(f"expert {expert} of {self.name}")

    @property
    def unreached(self) -> list[int]:
        return (self.tokens == 0).nonzero().flatten().tolist()

    def amax(self, module: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor] | None:
        """For the static scales of gate_up, and of each expert's down. None if there are to be none."""
        if not (self.hidden and self.input.gives_scale):
            return None
        for expert in (self.tokens < SAMPLE_ROWS).nonzero().flatten().tolist():
            self._add_hidden(module, expert, self._largest[0])
        return self.input.amax, torch.stack([seen.amax.cpu() for seen in self.hidden])
