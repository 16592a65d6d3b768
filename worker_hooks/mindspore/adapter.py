"""Puts the MindSpore hooks in place, and takes them all away again."""

import os

import mindspore as ms
from mindspore import communication

from ..framework import TORCH_LAYERS, Place
from ..imports import when_imported
from ..parameters import Parameters
from ..patches import Patches
from ..recorder import Recorder
from . import dump_settings, monitors, private
from .cells import Cells
from .collectives import Collectives
from .graphs import Graphs
from .kernel_dump import KernelDump
from .layouts import Layouts
from .names import MindSporeNames
from .operators import Operators
from .reader import MindSporeReader
from .self_check import Checks
from .torch_layer import watch_layer
from .training import Training
from .updates import Updates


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
        names = MindSporeNames(recorder)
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

    def place(self) -> Place | None:
        if communication.GlobalComm.INITED:
            return Place(communication.get_rank(), communication.get_group_size())
        return None

    def agree_on(self, proposal: str) -> str | None:
        return None

    def user_step(self) -> None:
        if not private.is_traced():
            self._training.user_step()
