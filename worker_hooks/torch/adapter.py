"""Puts the PyTorch hooks in place, and takes them all away again."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from probe.worker_hooks import kernels
from probe.worker_hooks.framework import RankInfo, TensorMeta
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.ascend import Ascend
from probe.worker_hooks.torch.device.device_writer import DeviceWriter
from probe.worker_hooks.torch.hooks import monitors
from probe.worker_hooks.torch.hooks.collectives import Collectives
from probe.worker_hooks.torch.hooks.cuda_graphs import watch_graphs
from probe.worker_hooks.torch.hooks.gradients import Gradients
from probe.worker_hooks.torch.hooks.modules import TorchModules
from probe.worker_hooks.torch.hooks.operators import Operators, Runner
from probe.worker_hooks.torch.hooks.optimizers import Optimizers
from probe.worker_hooks.torch.hooks.parameters import TorchParameters
from probe.worker_hooks.torch.hooks.training import Training
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.reader import PLAIN_TYPES, TorchReader, dtype_name
from probe.worker_hooks.torch.replay.self_check import Checks


class Adapter:
    def __init__(self) -> None:
        self.reader = TorchReader()
        self.versions = {
            name: str(sys.modules[name].__version__) for name in ("torch", "torch_npu") if name in sys.modules
        }
        folder = os.path.dirname(torch.__file__)
        self.folders = (folder + os.sep, f"{folder}_npu{os.sep}")
        self._patches = Patches()

    def install(self, recorder: Recorder) -> None:
        self._recorder = recorder
        patches = self._patches
        names, collectives = TorchModuleRegistry(recorder), Collectives(recorder, self.reader.devices)
        gradients, parameters = Gradients(recorder), TorchParameters(recorder, names, self.reader.devices)
        optimizers = Optimizers(recorder, names, parameters)
        self._training = Training(recorder, names, parameters, optimizers, collectives)
        modules = self.modules = TorchModules(recorder, names, gradients, self._training, collectives)
        self.reader.journal_placements(recorder.journal.row)
        recorder.wait_for_late_records(self.reader.devices)
        self.reader.devices.deliver_to(recorder.writer.append_late)
        if not recorder.capture.crc32 and recorder.policy.reads_values:
            self._use_fast_writers(recorder)
        self.reader.watch_collectives(collectives.is_in_flight)
        patches.on_undo(gradients.remove_hooks)
        patches.on_undo(parameters.remove_hooks)
        for part in (collectives, optimizers, self._training, modules):
            part.install(patches)
        watch_graphs(torch.cuda.CUDAGraph, recorder, self.reader.devices, patches)
        ascend = Ascend(recorder, self.reader.devices, optimizers)
        when_imported("torch_npu", lambda torch_npu: ascend.install(torch_npu, patches), patches)
        if recorder.capture.monitors:
            monitors.install(recorder, self.reader, names, modules, patches)
        if recorder.capture.level == "op" or recorder.capture.task == "kernel":
            instead: Runner | None = None
            if recorder.capture.task == "kernel":
                instead = ascend.run_operator
            elif recorder.capture.task == "self_check":
                checks = Checks(recorder, self.reader, modules)
                checks.install(patches)
                instead = checks.run_operator
            mode = Operators(recorder, modules, collectives, instead)
            compat.push_mode_at_bottom(mode)
            patches.on_undo(lambda: compat.remove_mode(mode))

    def _use_fast_writers(self, recorder: Recorder) -> None:
        """Each hands what it can't take to the one before."""
        if not recorder.policy.needs_values:
            device_writer = DeviceWriter(recorder.writer, recorder.journal, self.reader)
            recorder.writer.use_fast_path(device_writer.put, device_writer.put_shared)
        journal, exchange = recorder.journal, getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        if exchange is not None and self.reader.reads_cpu_in_place:
            writers = kernels.bind_writers(
                *(exchange, PLAIN_TYPES, compat.has_function_modes),
                *(journal.records, journal.next_seq, journal.ports, journal.layouts.aliases),
                lambda tensor: journal.layouts[TensorMeta(dtype_name(tensor.dtype), tuple(tensor.shape), "cpu")],
                *(recorder.writer.put, recorder.writer.put_shared),
            )
            if writers is not None:
                recorder.writer.use_fast_path(*writers)

    def finish(self) -> None:
        self._training.finish()

    def uninstall(self) -> None:
        self._patches.undo()

    def rank_info(self) -> RankInfo | None:
        return RankInfo(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None

    def agree_on(self, proposal: str) -> str | None:
        if not dist.is_initialized() or dist.get_backend() == "fake":
            return None
        try:
            return compat.default_store().compare_set("probe/group", "", proposal).decode()
        except RuntimeError:  # the rank that served the store has gone
            return None

    def user_step(self) -> None:
        self._training.user_step()

    @compat.never_compiled
    def log(self, scalars: Mapping[str, Any]) -> None:
        if not compat.is_being_traced() and not compat.tracing_state():
            self._recorder.scalars.log(scalars)
