"""Level `auto` on a device without our kernel: a large tensor is only screened for NaN and infinities.

That takes one launch, or a share of one. Weights and gradients are measured in full in turns.
"""

import functools
import math
import threading
import zlib
from collections import defaultdict
from typing import Any

import torch

from probe.storage.summaries import summarise
from probe.worker_hooks.calls import Call, Site, Use
from probe.worker_hooks.capture.cheap_tier import NUM_TURNS
from probe.worker_hooks.framework import TensorStats
from probe.worker_hooks.kernels import blocks
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import device_reader
from probe.worker_hooks.torch.reader import TorchReader

# Smaller tensors are copied to the host, and get whole records.
MIN_SCREENED_NUMEL = 1 << 16

_ACTIVATION_ROLES = ("input", "output", "grad_input", "grad_output")
_GRADIENT_ROLES = ("grad", "local_grad", "model_grad")
_WEIGHT_ROLES = ("parameter", "updated")
_SCREENED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A sum has its tensor's dtype, and would overflow in float16. For a wider one, torch_npu casts all tensors at once.
_SUMMED_DTYPES = (torch.float32, torch.bfloat16)


class _Waiting(threading.local):
    """By device and dtype, the tensors that wait for this thread's shared launch."""

    def __init__(self) -> None:
        self.groups: dict[Any, list[tuple[torch.Tensor, StatsFuture]]] = defaultdict(list)


class ScreeningWriter:
    """A fast path of `Writer.put` and `Writer.put_shared`. Its choices follow from names and steps, as all ranks'."""

    def __init__(self, recorder: Recorder, reader: TorchReader) -> None:
        self._recorder = recorder
        self._reader = reader
        self._devices = reader.devices
        self._next_put = recorder.writer.put
        self._next_put_shared = recorder.writer.put_shared
        self._waiting = _Waiting()

    def put(self, call: Call, role: str, slot: str, tensor: Any, site: Site | None = None, /) -> bool:
        """Journal one tensor. Its statistics come later, and until then it counts as finite."""
        values = self._large_values(tensor)
        if values is None or not self._may_screen(site or call.site, role, tensor):
            return self._next_put(call, role, slot, tensor, site)
        if role in _WEIGHT_ROLES:
            self._recorder.coverage.miss(("weights",))
        elif role == "grad":
            self._recorder.coverage.miss(("gradients",))
        self._recorder.writer.record(call, role, slot, tensor, self._screen(tensor, values), site, is_screened=True)
        return True

    def put_shared(self, uses: list[Use], tensor: Any, /) -> None:
        """Read one tensor once for several records."""
        values = self._large_values(tensor)
        if values is None or not all(self._may_screen(call.site, role, tensor) for call, role, _ in uses):
            self._next_put_shared(uses, tensor)
            return
        stats = self._screen(tensor, values)
        for call, role, slot in uses:
            self._recorder.writer.record(call, role, slot, tensor, stats, is_screened=True)

    def _large_values(self, tensor: Any) -> torch.Tensor | None:
        """None unless it is a large tensor that can be screened."""
        if not isinstance(tensor, torch.Tensor):
            return None
        with compat.unobserved():
            if tensor.device.type not in device_reader.MEASURED_ON_HOST or tensor.dtype not in _SCREENED_DTYPES:
                return None
            values = self._reader.dense_values(tensor)
            # By the size of the whole, so that ranks with uneven shards choose alike.
            if values is None or not values.numel() or tensor.numel() < MIN_SCREENED_NUMEL:
                return None
            if 0 in values.stride():
                return values[blocks.without_repeats(values.stride())]
            return values

    def _may_screen(self, site: Site, role: str, tensor: Any) -> bool:
        if site.is_saved:
            return False
        if role in _ACTIVATION_ROLES:
            is_of_module = site.name == site.module
            is_batch = role == "input" and "." not in site.name  # batches are told apart by their hashes
            return is_of_module and not is_batch
        if role not in _GRADIENT_ROLES and role not in _WEIGHT_ROLES:
            return False
        recorder = self._recorder
        if recorder.policy.records_inner_modules or recorder.triggers.has_fired:
            return role == "local_grad"
        with compat.without_torch_function():
            if role == "parameter" and not tensor.requires_grad:  # it is frozen, and read in turns already
                return False
        return (zlib.crc32(site.name.encode()) + recorder.clock.step) % NUM_TURNS != 0

    def _screen(self, tensor: Any, values: torch.Tensor) -> TensorStats:
        future = StatsFuture()
        meta = self._reader.describe(tensor, "")._replace(unread=None)
        with compat.unobserved(), self._devices.preserving_overflow_flag(values.device):
            if self._devices.is_sharing_launches and values.dtype in _SUMMED_DTYPES:
                self._waiting.groups[values.device, values.dtype].append((values, future))
                self._devices.before_shared_launch(self._launch_sums)
            else:
                self._launch_extremes(values, future)
        return meta, future

    def _launch_extremes(self, tensor: torch.Tensor, future: StatsFuture) -> None:
        extremes: list[float] = []

        def on_arrival(copy: torch.Tensor) -> None:
            extremes.append(copy.item())
            if len(extremes) == 2:
                future.set_result(_from_extremes(*extremes))

        for extreme in torch.aminmax(tensor):
            self._devices.copy_out_result(extreme, on_arrival)

    def _launch_sums(self) -> None:
        """Of magnitudes. Squares would overflow long before the values do."""
        groups = self._waiting.groups
        while groups:
            (device, _), group = groups.popitem()
            with compat.unobserved(), self._devices.preserving_overflow_flag(device):
                sums = torch._foreach_norm([tensor for tensor, _ in group], 1)
                for total, (_, future) in zip(sums, group, strict=True):
                    self._devices.copy_out_result(total, functools.partial(_on_sum, future))


def _from_extremes(low: float, high: float) -> bytes:
    return Statistics(*summarise("", (1,), (low, high, None, None))).pack()


def _on_sum(future: StatsFuture, copy: torch.Tensor) -> None:
    total = copy.item()
    future.set_result(Statistics(num_nan=int(math.isnan(total)), num_pos_inf=int(math.isinf(total))).pack())
