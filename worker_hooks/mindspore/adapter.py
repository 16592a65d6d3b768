"""Puts the MindSpore hooks in place, and takes them all away again."""

import os
from collections.abc import Mapping
from typing import Any

import mindspore as ms
from mindspore import communication

from probe.storage.weights.writer import WeightLog
from probe.worker_hooks.adapter import Guard
from probe.worker_hooks.capture.operator_dumps import OperatorDumps
from probe.worker_hooks.capture.parameters import Parameters
from probe.worker_hooks.framework import TORCH_LAYERS, RankInfo
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.mindspore import cann, compat, dump_settings
from probe.worker_hooks.mindspore.hooks import monitors
from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.hooks.collectives import Collectives
from probe.worker_hooks.mindspore.hooks.graphs import Graphs
from probe.worker_hooks.mindspore.hooks.operators import Operators
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.hooks.updates import Updates
from probe.worker_hooks.mindspore.kernel_dump import KernelDump
from probe.worker_hooks.mindspore.module_registry import MindSporeModuleRegistry
from probe.worker_hooks.mindspore.reader import MindSporeReader
from probe.worker_hooks.mindspore.self_check import SelfCheckHooks
from probe.worker_hooks.mindspore.torch_layer import watch_layer
from probe.worker_hooks.output.holder import HolderDescription
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Adapter:
    """Connects a recorder to MindSpore, and to PyTorch code that runs on MindSpore through MSAdapter."""

    def __init__(self) -> None:
        self.reader = MindSporeReader()
        self.versions = {"mindspore": str(ms.__version__)}
        site_packages = os.path.dirname(ms.__path__[0])
        self.folders = tuple(os.path.join(site_packages, name, "") for name in ("mindspore", *TORCH_LAYERS))
        self._patches = Patches()

    def install(self, recorder: Recorder) -> None:
        """Build the hooks that the recorder's options ask for, and patch them in."""
        self._recorder = recorder
        patches = self._patches
        self.reader.journal_placements(recorder.journal.row)

        registry = MindSporeModuleRegistry(recorder)
        parameters = Parameters(recorder, registry)
        updates = Updates(recorder, registry, parameters)
        training = self._training = Training(recorder, registry, parameters, updates)
        collectives = Collectives(recorder, training)
        dump = _prepare_kernel_dump(recorder, registry)
        graphs = Graphs(recorder, registry, parameters, updates, training, dump, self.reader.placements.note)
        self_check = None
        if recorder.capture.task == "self_check":
            self_check = SelfCheckHooks(recorder, self.reader)
        cells = self.modules = Cells(recorder, registry, training, collectives, graphs, self_check)

        for hooks in (training, collectives, graphs, cells):
            hooks.install(patches)
        self.reader.device.install(recorder, lambda: training.is_in_backward, patches)
        for layer in TORCH_LAYERS:
            when_imported(
                layer, lambda module: watch_layer(module, recorder, registry, cells, training, patches), patches
            )
        if recorder.capture.monitors:
            monitors.install(recorder, self.reader, registry, cells, patches)
        dumps = None
        if recorder.capture.task == "kernel" and recorder.capture.include and cann.is_in_use():
            dumps = OperatorDumps(recorder, cann.Cann())
        if recorder.capture.level == "op" or dumps:
            mode = Operators(recorder, cells, training, self_check, dumps).__enter__()
            patches.on_undo(lambda: mode.__exit__(None, None, None))

    def log_weights(self, log: WeightLog, holder: HolderDescription) -> None:
        """Weight syncs are checked only with torch."""

    def log_probs(self, trainer: Any, rollout: Any, mask: Any, source: str | None) -> None:
        self._recorder.diagnostics.warn("probe.log_probs", "probe.log_probs records nothing: it works only with torch")

    def guard_checkpoints(self, guard: Guard) -> None:
        """MindSpore's are not guarded."""

    def finish(self) -> None:
        self._training.finish()

    def uninstall(self) -> None:
        self._patches.undo()

    def rank_info(self) -> RankInfo | None:
        """None until communication is initialised."""
        if communication.GlobalComm.INITED:
            return RankInfo(communication.get_rank(), communication.get_group_size())
        return None

    def agree_on(self, proposal: str) -> str | None:
        """Always None: this adapter has no store through which the ranks could agree."""
        return None

    def user_step(self) -> None:
        """`probe.step`. It does nothing while a graph is traced."""
        if not compat.is_traced():
            self._training.user_step()

    def log(self, scalars: Mapping[str, Any]) -> None:
        """`probe.log`. It does nothing while a graph is traced."""
        if compat.is_traced():
            return
        # A read on the CPU waits for the queued operators, and must not swallow an error of the job's own.
        has_tensor = any(isinstance(value, compat.BaseTensor) for value in scalars.values())
        if has_tensor and ms.get_context("device_target") == "CPU":
            compat.synchronize()
        self._recorder.scalars.log(scalars)


def _prepare_kernel_dump(recorder: Recorder, registry: MindSporeModuleRegistry) -> KernelDump | None:
    rank_info = recorder.find_rank()
    if recorder.capture.task != "kernel":
        return None
    rank = rank_info.rank if rank_info else None
    return KernelDump(recorder, registry, dump_settings.prepare(recorder.capture, rank))
