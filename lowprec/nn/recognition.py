"""Finding out what a module of float experts computes, by running a small copy of it.

transformers' flags do not tell: many models bring a gate function or a norm of their own. No value of the
module's weights is read, so it may be on the meta device.
"""

import copy
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from lowprec.activations import SwiGLU, parse_activation
from lowprec.backends.reference.activations import activate
from lowprec.formats import ceil_div
from lowprec.nn.experts_form import BIAS_SUFFIX, DOWN, GATE_UP, UP, ExpertsForm, with_parameters
from lowprec.threads import one_thread

_SIZE_ATTRIBUTE = re.compile(r"dim|size")
# From where the GELUs differ most to far past any clamp.
_MAGNITUDES = (0.5, 1.0, 2.0, 4.0, 30.0, 1e3, 1e5)
# A module may compute in float32. The two GELUs, which are the closest forms, are twenty times as far apart.
_TOLERANCE = 5e-6


class Unrecognised(Exception):
    """It holds the reason."""


def holds_experts(module: torch.nn.Module) -> bool:
    """Whether it has float experts under transformers' names."""
    stacked = {name for name, each in module._parameters.items() if each is not None and each.ndim == 3}
    return DOWN in stacked and bool(stacked & {GATE_UP, UP})


def _settings(module: Any, word: str) -> list[float]:
    """The positive numbers that the module or its config holds under a name with this word."""
    fields = [*vars(module).items(), *getattr(getattr(module, "config", None), "__dict__", {}).items()]
    found = (value for name, value in fields if word in name and type(value) in (int, float))
    return list(dict.fromkeys(float(value) for value in found if 0 < value < float("inf")))


def _gate_functions(module: Any) -> list[str | SwiGLU]:
    alphas = [1.0, *_settings(module, "alpha")]
    limits = [None, *_settings(module, "limit")]
    return ["silu", "gelu", "gelu_tanh", *(SwiGLU(*each) for each in product(alphas, limits, (0.0, 1.0)))]


def _layouts(module: Any) -> Iterator[ExpertsForm]:
    """Those that the parameters' shapes allow."""
    shapes = {name: tuple(each.shape) for name, each in module.named_parameters()}
    count, *sizes = shapes[DOWN]
    for is_transposed in (False, True):
        hidden, intermediate = sizes[::-1] if is_transposed else sizes
        act_fn = "silu" if GATE_UP in shapes else "relu2"
        form = ExpertsForm(count, hidden, intermediate, act_fn, DOWN + BIAS_SUFFIX in shapes, is_transposed)
        if form.parameter_shapes == shapes:
            yield form


class _Probe:
    """A copy of the module whose experts are small and random, and tokens that reach them all."""

    def __init__(self, module: Any, form: ExpertsForm) -> None:
        # Equal sizes stay equal, since an attribute's value is all that tells which size it is.
        self._sizes = {form.hidden_size: 24, 2 * form.intermediate_size: 16, form.intermediate_size: 8}
        self.form = self._small(form)
        self._generator = torch.Generator().manual_seed(0)
        weights = {name: self._random(*shape) / 4 for name, shape in self.form.parameter_shapes.items()}
        self.module = with_parameters(module, weights).eval()
        for name, value in vars(module).items():
            if type(value) is int and _SIZE_ATTRIBUTE.search(name):
                setattr(self.module, name, self._sizes.get(value, value))
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            self.module.config = copy.copy(module.config)
            self.module.config._experts_implementation_internal = "eager"
        repeats = ceil_div(form.num_experts, 2 * len(_MAGNITUDES))
        magnitudes = torch.tensor(_MAGNITUDES * repeats, dtype=torch.float64)[:, None]
        self.x = self._random(len(magnitudes), self.form.hidden_size) * magnitudes
        self.ids = torch.arange(2 * len(self.x)).view(-1, 2) % form.num_experts
        self.weights = self._random(len(self.x), 2).sigmoid()

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64)

    def _small(self, form: ExpertsForm) -> ExpertsForm:
        hidden, intermediate = self._sizes[form.hidden_size], self._sizes[form.intermediate_size]
        return form._replace(hidden_size=hidden, intermediate_size=intermediate)

    def expected(self, form: ExpertsForm) -> torch.Tensor:
        """Each slot is a batch of one row."""
        ids = self.ids.flatten()
        weights = self.weights.view(-1, 1, 1)
        biases = form.biases(self.module)

        def projected(rows: torch.Tensor, index: int) -> torch.Tensor:
            name = form.weight_names[index]
            out = rows @ form.matrix(name, getattr(self.module, name), ids).mT
            return out if (bias := biases[index]) is None else out + bias[ids, None]

        rows = self.x.repeat_interleave(2, 0)[:, None]
        before, after = (weights, 1) if form.weights_on_input else (1, weights)
        hidden = activate(projected(rows * before, 0), parse_activation(form.act_fn))
        return (projected(hidden, 1) * after).view(len(self.x), 2, -1).sum(1)

    def routed_output(self) -> torch.Tensor:
        return self.module(self.x.clone(), self.ids, self.weights)

    def answers_for_more_experts(self) -> bool:
        """Some modules take ids past their last expert for ones that pass a token through."""
        try:
            ids = torch.full_like(self.ids[:1], self.form.num_experts)
            return bool(self.module(self.x[:1].clone(), ids, self.weights[:1]).any())
        except Exception:
            return False

    def block_output(self, block: Any) -> torch.Tensor:
        """What the block around the experts adds to its shared expert's output. See `routed_blocks`."""
        scores = self.x.new_zeros(len(self.x), self.form.num_experts).scatter(1, self.ids, self.weights)
        twin: Any = object.__new__(type(block))
        vars(twin).update(vars(block), hidden_dim=self.form.hidden_size, top_k=2, experts=self.module)
        vars(twin).update(router=lambda x: (scores, "logits"), shared_expert=torch.neg)
        out, logits = type(block).forward(twin, self.x.clone()[None])
        if logits != "logits" or out.shape != self.x.shape:
            raise Unrecognised("the block around it has other outputs than lowprec knows")
        return out + self.x


def _routes_densely(module: Any, block: Any) -> bool:
    """Llama 4's block gives every token to every expert, weighted by zero where it is not chosen."""
    children = dict(block.named_children())
    has_parts = children.keys() == {"experts", "router", "shared_expert"} and children["experts"] is module
    return has_parts and hasattr(block.router, "top_k") and not hasattr(module, "has_gate")


def _variants(module: Any, layout: ExpertsForm) -> Iterator[ExpertsForm]:
    if not layout.is_gated:
        yield layout
        return
    for act_fn, is_interleaved in product(_gate_functions(module), (False, True)):
        yield layout._replace(act_fn=act_fn, is_interleaved=is_interleaved)


def recognise(module: Any, block: torch.nn.Module) -> ExpertsForm:
    """The form of a module that `holds_experts`. `block` is its parent."""
    layouts = list(_layouts(module))
    if not layouts or any(True for _ in module.buffers()):
        names = ", ".join(name for name, _ in (*module.named_parameters(), *module.named_buffers()))
        raise Unrecognised(f"its tensors ({names}) are not those of plain experts")
    reason = "its experts compute something that lowprec.moe does not"
    is_dense = _routes_densely(module, block)
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), one_thread():
        for layout in layouts:
            probe = _Probe(module, layout)
            if probe.answers_for_more_experts():
                raise Unrecognised("it answers for more experts than it has weights for")
            try:
                actual = probe.block_output(block) if is_dense else probe.routed_output()
                for form in _variants(module, layout._replace(weights_on_input=is_dense)):
                    expected = probe.expected(form)
                    if ((actual - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all():
                        return form
            except Exception as error:
                # It is the model's code, and may fail in any way.
                reason = f"it cannot be called as transformers' experts are ({error!r:.100})"
    raise Unrecognised(reason)
