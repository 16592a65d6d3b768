"""Starts to watch the memory and the health of the device that the job turns out to use."""

import functools
from typing import Any

import torch

from probe.worker_hooks.capture.memory import Usage
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat


class DeviceWatch:
    """Call `look` on the training thread, whose current device is the job's. It never initialises one."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._has_health_watch = False

    def look(self, *, is_urgent: bool = False) -> None:
        names = ("cuda", "npu") if compat.is_cuda_initialized() else ("npu",)
        for name in names:
            module = getattr(torch, name, None)
            if module is None or not module.is_initialized():
                continue
            try:
                index = module.current_device()
                self._recorder.memory.sample_device(functools.partial(_usage, module, index), is_urgent=is_urgent)
                if name == "cuda" and not self._has_health_watch:
                    self._watch_health(index)
            except Exception as error:
                self._recorder.diagnostics.fail("the device's memory and health", error)

    def _watch_health(self, index: int) -> None:
        from probe.worker_hooks.torch.device.health import HealthWatch

        self._has_health_watch = True
        if torch.version.cuda is None:  # it stands for another vendor's device
            return
        uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
        self._recorder.poller.add(HealthWatch(self._recorder, index, uuid).poll)


def _usage(module: Any, index: int) -> Usage:
    """As torch's allocator counts it."""
    used = module.memory_allocated(index)
    total = module.get_device_properties(index).total_memory
    return Usage(used, total - used, total)
