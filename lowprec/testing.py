"""Help for testing programs that use lowprec."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lowprec.envconfig import state
from lowprec.platform import Pretence, Target, parse_device, parse_target, pretences

__all__ = ["pretend"]


@contextmanager
def pretend(target: str, device: torch.device | str | int | None = None) -> Iterator[Target]:
    """Treat `device`, or every device, as the chip `target`, in all threads.

    The target sets the default FP8 type, what `prepare` does and what `explain` says. Operations still
    run, on a backend that the real device can run.
    """
    pretence = Pretence(parse_target(target), None if device is None else parse_device(device))
    pretences.insert(0, pretence)
    state.forget_plans()
    try:
        yield pretence.target
    finally:
        pretences.remove(pretence)
        state.forget_plans()
