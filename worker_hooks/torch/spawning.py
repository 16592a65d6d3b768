"""Follows a script that starts its own ranks with `torch.multiprocessing.spawn`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from probe.worker_hooks.patches import Patches


def wrap_ranks(wrap: Callable[[Callable[..., Any]], Callable[..., Any]], patches: Patches) -> None:
    """Have each spawned process run `wrap(fn)` in place of `fn`."""
    original = torch.multiprocessing.start_processes

    @functools.wraps(original)
    def start_processes(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(wrap(fn), *args, **kwargs)

    for owner in (torch.multiprocessing, sys.modules[original.__module__]):
        patches.replace(owner, "start_processes", start_processes)
