"""What the driver knows of the job's GPU: its errors, and whether it is slowed down."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from probe.storage import events
from probe.worker_hooks.recorder import Recorder

T = TypeVar("T")

EVERY_S = 5.0
MAX_XIDS = 16
# The power cap is left out, since a busy GPU is at it most of the time.
_THROTTLING = {
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown: "temperature",
    pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "temperature",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "the power supply",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "a hardware slowdown",
}


class Nvml:
    """One GPU. What it does not support reads as healthy."""

    def __init__(self, index: int, uuid: str) -> None:
        pynvml.nvmlInit()
        self._name = f"cuda:{index}"
        self._uuid = uuid
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._is_lost = False
        self._xids: list[int] = []
        # The driver tells of an Xid only those who were listening.
        self._events = pynvml.nvmlEventSetCreate()
        self._ask(pynvml.nvmlDeviceRegisterEvents, self._handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
        self._num_earlier_ecc_errors = self._num_ecc_errors()

    def read(self) -> events.DeviceHealth:
        while len(self._xids) < MAX_XIDS and (event := self._ask(pynvml.nvmlEventSetWait_v2, self._events, 0)):
            self._xids.append(event.eventData)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self._handle) or 0
        return events.DeviceHealth(
            device=self._name,
            uuid=self._uuid,
            xids=tuple(dict.fromkeys(self._xids)),
            num_ecc_errors=max(0, self._num_ecc_errors() - self._num_earlier_ecc_errors),
            throttled_by=next((reason for bit, reason in _THROTTLING.items() if reasons & bit), None),
            is_lost=self._is_lost,
        )

    def close(self) -> None:
        self._ask(pynvml.nvmlEventSetFree, self._events)
        self._ask(pynvml.nvmlShutdown)

    def _num_ecc_errors(self) -> int:
        kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        return self._ask(pynvml.nvmlDeviceGetTotalEccErrors, self._handle, *kind) or 0

    def _ask(self, function: Callable[..., T], *args: Any) -> T | None:
        try:
            return function(*args)
        except pynvml.NVMLError as error:
            self._is_lost |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
            return None


class HealthWatch:
    """Journals a GPU's health when it changes. It runs on the poller's thread, since a failing driver may block."""

    def __init__(self, recorder: Recorder, index: int, uuid: str) -> None:
        self._recorder = recorder
        self._open = functools.partial(Nvml, index, uuid)
        self._written: events.DeviceHealth | None = None
        self._read_at = -EVERY_S

    @functools.cached_property
    def _nvml(self) -> Nvml | None:
        with contextlib.suppress(pynvml.NVMLError):
            return self._open()
        return None

    def poll(self) -> None:
        is_last = self._recorder.poller.is_stopping
        now = time.monotonic()
        if (now - self._read_at < EVERY_S and not is_last) or self._nvml is None:
            return
        self._read_at = now
        health = self._nvml.read()
        if health != self._written:
            self._written = health
            self._recorder.journal.event(health)
        if is_last:
            self._nvml.close()
            self._nvml = None
