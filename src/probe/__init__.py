"""probe tells which rank, at which step and in which operation a distributed training went wrong, and why."""

import importlib
from typing import TYPE_CHECKING, Any

from probe._training_calls import log, log_probs, pause, save, step
from probe.utils.errors import ProbeError

if TYPE_CHECKING:
    from probe import ray
    from probe._attach import attach
    from probe._compare import Comparison, compare
    from probe._run import LaunchError, Run, open
    from probe.analysis.check import Check
    from probe.analysis.finding import Finding

__all__ = [
    "Check",
    "Comparison",
    "Finding",
    "LaunchError",
    "ProbeError",
    "Run",
    "attach",
    "compare",
    "log",
    "log_probs",
    "open",
    "pause",
    "ray",
    "save",
    "step",
]

# Loaded on first use, so that importing probe in training code costs nothing.
_MODULES = {
    "Check": "analysis.check",
    "Comparison": "_compare",
    "Finding": "analysis.finding",
    "LaunchError": "_run",
    "Run": "_run",
    "attach": "_attach",
    "compare": "_compare",
    "open": "_run",
}


def __getattr__(name: str) -> Any:
    if name == "ray":
        return importlib.import_module(".ray", __name__)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("rankprobe")
    if name in _MODULES:
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    raise AttributeError(f"module 'probe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
