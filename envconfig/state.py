"""The settings in force, and the plans that were chosen under them.

Both live in one snapshot, which is replaced whole. So a call that races with a reload sees the old
pair or the new pair, never a mix, and takes no lock.
"""

import importlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lowprec.envconfig.settings import Settings, from_environment, replaced


@dataclass(frozen=True, slots=True)
class Findings:
    """What was learned about vendors' kernels. It does not depend on flags, so overrides share it."""

    # By backend and problem: why the known answer was wrong, or None.
    known_answers: dict[tuple[str, Hashable], str | None] = field(default_factory=dict)
    broken_packages: dict[str, str] = field(default_factory=dict)
    quirks: set[str] = field(default_factory=set)
    # Those that `lowprec info` takes as installed and current, to answer for another machine.
    assumed_packages: set[str] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class Snapshot:
    settings: Settings
    findings: Findings = field(default_factory=Findings)
    plans: dict[Hashable, Any] = field(default_factory=dict)
    # By device: the tuning file's choices, read at the first miss of `plans`.
    tunings: dict[Hashable, Any] = field(default_factory=dict)
    # Plans that are bound to one call's tensors, the oldest first.
    calls: OrderedDict[Hashable, Any] = field(default_factory=OrderedDict)


@dataclass(slots=True)
class _Override:
    values: dict[str, Any]
    base_and_result: tuple[Snapshot, Snapshot]


_lock = threading.RLock()
_base: Snapshot | None = None
_override: ContextVar[_Override | None] = ContextVar("lowprec_override", default=None)
_listeners: list[Callable[[Settings], None]] = []


def listen(listener: Callable[[Settings], None]) -> None:
    """Show `listener` all new settings before they take effect. It refuses them by raising."""
    _listeners.append(listener)


def _accepted(settings: Settings) -> Settings:
    for listener in _listeners:
        listener(settings)
    return settings


def _loaded_base() -> Snapshot:
    global _base
    with _lock:
        if _base is None:
            _base = Snapshot(_accepted(from_environment()))
        return _base


def current() -> Snapshot:
    base = _base or _loaded_base()
    layer = _override.get()
    if layer is None:
        return base
    built_on, result = layer.base_and_result
    if built_on is not base:
        result = Snapshot(replaced(base.settings, layer.values), base.findings)
        layer.base_and_result = base, result
    return result


def is_assumed(package: str) -> bool:
    return package in current().findings.assumed_packages


def forget_plans() -> None:
    """Make every call choose its backend again, and look for vendor packages again."""
    global _base
    with _lock:
        importlib.invalidate_caches()
        if _base is not None:
            _base = Snapshot(_base.settings)


def settings() -> Settings:
    """The flags in force. The environment is read at the first use and at each `reload()`."""
    return current().settings


def reload() -> dict[str, tuple[Any, Any]]:
    """Read the environment again, and return {field: (old, new)} for what changed.

    A bad value raises and leaves everything as it was.
    """
    global _base
    with _lock:
        importlib.invalidate_caches()
        old = _base.settings if _base else Settings.model_construct()
        _base = Snapshot(_accepted(from_environment()))
        return {name: (getattr(old, name), new) for name, new in _base.settings if getattr(old, name) != new}


@contextmanager
def override(**values: Any) -> Iterator[Settings]:
    """Change flags inside a `with` block, for this thread or asyncio task alone."""
    outer = _override.get()
    values = (outer.values if outer else {}) | values
    base = _loaded_base()
    result = Snapshot(_accepted(replaced(base.settings, values)), base.findings)
    token = _override.set(_Override(values, (base, result)))
    try:
        yield result.settings
    finally:
        _override.reset(token)
