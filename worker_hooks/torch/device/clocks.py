"""A device as a `timings.Clock`, whose moments are events in its streams."""

from typing import Any, NamedTuple

import torch

from probe.worker_hooks.torch.device import device_reader


class _DeviceMoment(NamedTuple):
    clock: "DeviceClock"
    event: Any

    def has_passed(self) -> bool:
        return self.clock.devices.query(self.clock.device, self.event.query)

    def seconds_since(self, earlier: "_DeviceMoment", /) -> float:
        return self.clock.devices.query(self.clock.device, lambda: earlier.event.elapsed_time(self.event)) / 1000


class DeviceClock:
    """It makes no call while a graph is being captured."""

    def __init__(self, devices: device_reader.DeviceReader, device: torch.device) -> None:
        self.devices = devices
        self.device = device

    def now(self) -> _DeviceMoment | None:
        if self.devices.is_capturing_on(self.device):
            return None
        return _DeviceMoment(self, device_reader.enqueued_so_far(self.device))

    def stream(self) -> int:
        return device_reader.current_stream_id(self.device)
