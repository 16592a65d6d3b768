"""What is particular to torch_npu: its overflow flag, its loss scaler, graphs, HCCL, and the dump of one operator."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.operator_dumps import OperatorDumps
from probe.worker_hooks.capture.overflow_flag import OverflowFlag
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device.screening import ScreeningWriter
from probe.worker_hooks.torch.hooks.collectives import Collectives
from probe.worker_hooks.torch.hooks.cuda_graphs import watch_graphs
from probe.worker_hooks.torch.hooks.hccl import watch_hccl
from probe.worker_hooks.torch.hooks.optimizers import Optimizers
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.redispatch import call_operator

_FLOAT16_MAX = 65504.0


class Ascend:
    """The hooks into torch_npu. They are installed once the job imports it, and touch no NPU before the job has."""

    def __init__(
        self, recorder: Recorder, reader: TorchReader, optimizers: Optimizers, collectives: Collectives
    ) -> None:
        self._recorder = recorder
        self._reader = reader
        self._devices = reader.devices
        self._collectives = collectives
        self._optimizers = optimizers
        self._torch_npu: Any = None
        # None for a device that has infinities and NaNs, and so needs no flag.
        self._flags: dict[torch.device, OverflowFlag | None] = {}
        self._dumps: OperatorDumps | None = None

    def install(self, torch_npu: Any, patches: Patches) -> None:
        self._torch_npu = torch_npu
        self._dumps = OperatorDumps(self._recorder, torch_npu.npu)
        self._get_status = torch_npu.npu_get_float_status
        self._clear_status = torch_npu.npu_clear_float_status
        self._devices.shield_with(self._shielded)
        for name in ("npu_get_float_status", "npu_clear_float_status"):
            patches.replace(torch_npu, name, self._wrap_status_function(getattr(torch_npu, name)))
        patches.on_undo(self._recorder.end_pass)
        self._optimizers.watch_scaler(torch_npu.npu.amp.GradScaler, patches)
        watch_graphs(torch_npu.npu.NPUGraph, self._recorder, self._devices, patches)
        if self._screens():
            screening = ScreeningWriter(self._recorder, self._reader)
            self._recorder.writer.use_fast_path(screening.put, screening.put_shared)
        watch_hccl(torch_npu._C._distributed_c10d.ProcessGroupHCCL, self._recorder, self._collectives, patches)

    def _screens(self) -> bool:
        capture = self._recorder.capture
        needs_more = capture.crc32 or capture.monitors or self._recorder.policy.needs_values
        return capture.level == "auto" and capture.task == "statistics" and not needs_more

    def run_operator(self, name: str, call: Call | None, func: Any, args: Any, kwargs: Any) -> Any:
        """The `Runner` of task `kernel`: it has CANN dump the kernels of a selected operator."""
        if call is None or self._dumps is None or not self._torch_npu.npu.is_initialized():
            return call_operator(func, args, kwargs)
        with self._dumps.dumping(call):
            return call_operator(func, args, kwargs)

    def _shielded(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Around our own operators, which must not raise the job's overflow flag."""
        if device not in self._flags:
            self._flags[device] = self._make_flag(device)
        flag = self._flags[device]
        if flag is None:
            return contextlib.nullcontext()
        return flag.preserving_overflow_flag()

    def _make_flag(self, device: torch.device) -> OverflowFlag | None:
        if device.type != "npu" or self._torch_npu.npu.utils.is_support_inf_nan():
            return None
        register = _Register(device, self._get_status, self._clear_status)
        return OverflowFlag(self._recorder, register, compat.is_in_backward)

    def _wrap_status_function(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """The flag is restored before the job reads or clears it."""

        @functools.wraps(original)
        def with_flag(*args: Any, **kwargs: Any) -> Any:
            self._recorder.end_pass()
            return original(*args, **kwargs)

        return with_flag


class _Register:
    """The float status register of one NPU, for `OverflowFlag`."""

    def __init__(self, device: torch.device, get: Callable[..., Any], clear: Callable[..., Any]) -> None:
        self._device = device
        self._get = get
        self._clear = clear

    def get(self) -> torch.Tensor:
        return (self._get(self._empty_status())[:1] != 0).float()

    def clear(self) -> None:
        self._clear(self._empty_status())

    def overflow_if(self, status: torch.Tensor) -> None:
        largest = status.half() * _FLOAT16_MAX
        torch.add(largest, largest)

    def fetch(self, statuses: list[torch.Tensor]) -> list[float]:
        return torch.cat(statuses).cpu().tolist()

    def unobserved(self) -> contextlib.AbstractContextManager[object]:
        return compat.unobserved()

    def _empty_status(self) -> torch.Tensor:
        return torch.zeros(8, dtype=torch.float32, device=self._device)
