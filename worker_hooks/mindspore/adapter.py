"""Puts the MindSpore hooks in place, and takes them all away again."""

import os
from typing import Any

import mindspore as ms
from mindspore import communication

from ..framework import Place
from ..parameters import Parameters
from ..patches import Patches
from ..placements import Placements
from ..recorder import Recorder
from . import private
from .cells import Cells
from .collectives import Collectives
from .graphs import Graphs
from .kernel_dump import KernelDump
from .names import MindSporeNames
from .operators import Operators
from .reader import MindSporeReader
from .training import Training
from .updates import Updates


class Adapter:
    def __init__(self) -> None:
        self.reader = MindSporeReader()
        self.versions = {"mindspore": str(ms.__version__)}
        self.folders = (os.path.dirname(ms.__file__) + os.sep,)
        self._patches = Patches()

    def install(self, recorder: Recorder) -> None:
        patches, self._recorder = self._patches, recorder
        self.reader.placements = Placements(recorder.journal.row)
        names = MindSporeNames(recorder)
        parameters = Parameters(recorder, names)
        updates = Updates(recorder, names, parameters)
        training = self._training = Training(recorder, names, parameters, updates)
        collectives = Collectives(recorder, training)
        dump = KernelDump(recorder, names) if recorder.capture.task == "kernel" else None
        graphs = Graphs(recorder, names, parameters, updates, training, dump)
        cells = self._cells = Cells(recorder, names, training, collectives, graphs)
        for part in (training, collectives, graphs, cells):
            part.install(patches)
        if dump is not None:
            dump.install(patches)
        if recorder.capture.level == "op":
            mode = Operators(recorder, cells, training).__enter__()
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

    def user_save(self, name: str, value: Any) -> None:
        if not private.is_traced():
            self._cells.save(name, value, self._recorder.phase(self._training.is_in_backward))
