"""The checkpoint's tensors on their way into the model, at start-up and in every reload.

Those of a quantized module are held until all have come, read by lowprec's own readers, and passed on in
the one form that our layers load. All others pass as they are.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lowprec.errors import ArgumentError, UnsupportedError
from lowprec.integrations.vllm.checkpoint import SKIP_OPTION, Checkpoint, Unit, read_unit
from lowprec.integrations.vllm.fusion import fuse
from lowprec.integrations.vllm.start_up import StartUp

Weights = Iterable[tuple[str, torch.Tensor]]
_ROUTED = "_lowprec_routed"


class Place(NamedTuple):
    layer: torch.nn.Module
    method: Any  # its `deliver` takes what a unit has read


class _Unplaced(torch.Tensor):
    """A tensor of a quantized module that none of our layers takes.

    The model skips it if the module is on another rank or unused. Otherwise it has built a 16-bit layer.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.copy_, torch.Tensor.__setitem__):
            raise UnsupportedError("It cannot be copied into a 16-bit layer.")
        return super().__torch_function__(func, types, args, kwargs)


class _EndOfLoad(torch.nn.Module):
    """vLLM calls a module's hook of this name when a reload is over, which may have taken many calls."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self.process_weights_after_loading = check


class Stream:
    def __init__(self, checkpoint: Checkpoint, start_up: StartUp, loads_at_start: bool) -> None:
        self.checkpoint = checkpoint
        self.start_up = start_up
        self.places: dict[str, Place] = {}  # by the module's name in the checkpoint
        self.is_running = False
        self._is_first = loads_at_start
        self._units = {name: unit for unit in checkpoint.units for name in unit.tensors}
        self._held: dict[str, dict[str, torch.Tensor]] = {}  # by the unit's first tensor
        self._left_out: set[str] = set()
        self._counts = {unit.tensors[0]: len(unit.tensors) for unit in checkpoint.units}
        self._delivered: set[str] = set()
        self._unplaced: str | None = None  # the module of the tensor that the model has now, if it is one

    def leave_out(self, names: Iterable[str]) -> None:
        """These tensors are other ranks', and need not come."""
        for name in set(names) - self._left_out:
            self._left_out.add(name)
            self._counts[self._units[name].tensors[0]] -= 1

    def load(self, model: torch.nn.Module, load_weights: Callable[[Weights], Any], weights: Weights) -> Any:
        if self._is_first:
            self._forget_discarded_layers(model)
            fuse(model, self.start_up)
        self.is_running = True
        try:
            loaded = load_weights(self._converted(weights))
        except Exception as error:
            if self._unplaced is None:
                raise
            raise UnsupportedError(
                f"vLLM builds {self._unplaced} without quantization, so lowprec cannot run it. Leave it out "
                f"when you quantize: by skip, or by {SKIP_OPTION} in --additional-config."
            ) from error
        finally:
            self.is_running = False
            self._unplaced = None
        # The sender may reuse its memory for the next call.
        self._held = {
            key: {name: each.clone() for name, each in held.items()} for key, held in self._held.items()
        }
        if self._is_first:
            self._is_first = False
            self._check_all_came()
        model.lowprec_end_of_load = _EndOfLoad(self._check_none_is_held)
        return loaded

    def _forget_discarded_layers(self, model: torch.nn.Module) -> None:
        modules = set(model.modules())
        self.places = {name: place for name, place in self.places.items() if place.layer in modules}
        self.start_up.unfinished &= {place.method for place in self.places.values()}
        parents = {name.rpartition(".")[0] for name in self.places}
        for name in parents.intersection(self.checkpoint.attention) - self.places.keys():
            raise UnsupportedError(f"{name} has KV scales, and vLLM builds no attention that takes them.")

    def _check_all_came(self) -> None:
        self._check_none_is_held()
        for name in sorted(self.places.keys() - self._delivered):
            raise ArgumentError(
                f"vLLM's loader did not read {name} from {self.checkpoint.tensors.listing}. If the folder "
                "has weights in another form too, pass --load-format safetensors."
            )

    def _check_none_is_held(self) -> None:
        held, self._held = self._held, {}
        for key, arrived in held.items():
            missing = min(set(self._units[key].tensors) - arrived.keys() - self._left_out)
            raise ArgumentError(f"{min(arrived)} came without {missing}, and they are only read together.")

    def _converted(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            module, _, own = name.rpartition(".")
            unit = self._units.get(name)
            if unit is None and self.checkpoint.is_of_a_quantized_module(name):
                raise ArgumentError(f"{name} is not among the tensors that the engine was started on.")
            if name in self._left_out:
                continue
            if unit is None:
                yield name, tensor
            elif any(each in self.places for each in unit.modules):
                yield from self._take(unit, name, tensor)
            elif unit.modules[0] not in self.checkpoint.attention:
                yield from self._offer(module, f"{module}.weight" if own == "weight_packed" else name, tensor)

    def _offer(self, module: str, name: str, tensor: torch.Tensor) -> Weights:
        self._unplaced = module
        yield name, tensor.as_subclass(_Unplaced)
        self._unplaced = None

    def _take(self, unit: Unit, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        key = unit.tensors[0]
        arrived = self._held.setdefault(key, {})
        # Loaders that read straight to the GPU reuse their buffers.
        arrived[name] = tensor if tensor.is_cpu else tensor.clone()
        if len(arrived) < self._counts[key]:
            return
        del self._held[key]
        for module, content in read_unit(unit, arrived):
            if place := self.places.get(module):
                yield from place.method.deliver(place.layer, module, content)
                self._delivered.add(module)
            else:
                yield from self._offer(module, f"{module}.weight", arrived[f"{module}.weight"])


def _stream_of(model: torch.nn.Module) -> Stream | None:
    configs: Iterator[Any] = (getattr(module, "quant_config", None) for module in model.modules())
    return next((each.placement.stream for each in configs if hasattr(type(each), "placement")), None)


def route_weights(kind: Any) -> None:
    """Have models of this class take their weights through their stream, if they have one.

    vLLM's own hook for this runs only after a model has renamed and reshaped tensors, and not in every model.
    """
    load_weights = kind.load_weights
    if hasattr(load_weights, _ROUTED):
        return

    @functools.wraps(load_weights)
    def routed(model: torch.nn.Module, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        def load(weights: Weights) -> Any:
            return load_weights(model, weights, *args, **kwargs)

        stream = _stream_of(model)
        return load(weights) if stream is None or stream.is_running else stream.load(model, load, weights)

    setattr(routed, _ROUTED, True)
    kind.load_weights = routed
