"""Runs work on a thread of its own, where the training job can't notice it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from probe.worker_hooks.calls import CallContext

T = TypeVar("T")


class IsolatedRunner:
    """A thread that has none of the job's modes, hooks on saved tensors, autocast or autograd state."""

    def __init__(self, context: CallContext) -> None:
        def mark_isolated() -> None:
            context.is_isolated = True

        self._pool = ThreadPoolExecutor(1, "probe-isolated", initializer=mark_isolated)

    def run(self, work: Callable[[], T], device: torch.device) -> T:
        """Run `work` on the caller's current stream of `device`, and wait for its result."""
        if device.type == "cpu":
            return self._pool.submit(work).result()
        module = torch.get_device_module(device)
        stream = module.current_stream(device)

        def on_stream() -> T:
            with module.stream(stream):
                return work()

        return self._pool.submit(on_stream).result()

    def close(self) -> None:
        self._pool.shutdown()
