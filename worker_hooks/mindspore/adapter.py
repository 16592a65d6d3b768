"""Puts the MindSpore hooks in place, and takes them all away again."""

import os

import mindspore as ms
from mindspore import communication

from probe.worker_hooks.capture.parameters import Parameters
from probe.worker_hooks.framework import TORCH_LAYERS, RankInfo
from probe.worker_hooks.import_hooks import when_imported
from probe.worker_hooks.mindspore import compat, dump_settings
from probe.worker_hooks.mindspore.hooks import monitors
from probe.worker_hooks.mindspore.hooks.cells import Cells
from probe.worker_hooks.mindspore.hooks.collectives import Collectives
from probe.worker_hooks.mindspore.hooks.graphs import Graphs
from probe.worker_hooks.mindspore.hooks.operators import Operators
from probe.worker_hooks.mindspore.hooks.training import Training
from probe.worker_hooks.mindspore.hooks.updates import Updates
from probe.worker_hooks.mindspore.kernel_dump import KernelDump
from probe.worker_hooks.mindspore.layouts import Layouts
from probe.worker_hooks.mindspore.module_registry import MindSporeModuleRegistry
from probe.worker_hooks.mindspore.reader import MindSporeReader
from probe.worker_hooks.mindspore.self_check import Checks
from probe.worker_hooks.mindspore.torch_layer import watch_layer
from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder


class Adapter:
    def __init__(self) -> None:
        self.reader = MindSporeReader()
        self.versions = {"mindspore": str(ms.__version__)}
        packages = os.path.dirname(ms.__path__[0])
        self.folders = tuple(os.path.join(packages, name, "") for name in ("mindspore", *TORCH_LAYERS))
        self._patches = Patches()

    def install(self, recorder: Recorder) -> None:
        patches = self._patches
        self.reader.placements = Layouts(recorder.journal.row)
        names = MindSporeModuleRegistry(recorder)
        parameters = Parameters(recorder, names)
        updates = Updates(recorder, names, parameters)
        training = self._training = Training(recorder, names, parameters, updates)
        collectives = Collectives(recorder, training)
        dump, place = None, recorder.find_place()
        if recorder.capture.task == "kernel":
            dump = KernelDump(recorder, names, dump_settings.prepare(recorder.capture, place and place.rank))
        graphs = Graphs(recorder, names, parameters, updates, training, dump, self.reader.placements.note)
        cells = self.modules = Cells(recorder, names, training, collectives, graphs)
        for part in (training, collectives, graphs, cells):
            part.install(patches)
        self.reader.device.install(recorder, lambda: training.is_in_backward, patches)
        for layer in TORCH_LAYERS:
            when_imported(layer, lambda module: watch_layer(module, recorder, names, cells, training, patches), patches)
        if recorder.capture.monitors:
            monitors.install(recorder, self.reader, names, cells, patches)
        if recorder.capture.level == "op":
            checks = cells.checks = Checks(recorder, self.reader) if recorder.capture.task == "self_check" else None
            mode = Operators(recorder, cells, training, checks).__enter__()
            patches.on_undo(lambda: mode.__exit__(None, None, None))

    def finish(self) -> None:
        self._training.finish()

    def uninstall(self) -> None:
        self._patches.undo()

    def place(self) -> RankInfo | None:
        if communication.GlobalComm.INITED:
            return RankInfo(communication.get_rank(), communication.get_group_size())
        return None

    def agree_on(self, proposal: str) -> str | None:
        return None

    def user_step(self) -> None:
        if not compat.is_traced():
            self._training.user_step()
