"""Task `kernel` on an NPU: has CANN dump the kernels of one eager call of an operator."""

import contextlib
import json
import tempfile
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Protocol

from probe.worker_hooks.calls import Call
from probe.worker_hooks.recorder import Recorder

_DUMP_MODES = {"both": "all", "inputs": "input", "outputs": "output"}


class Cann(Protocol):
    """A framework's way to CANN's dump, with the names that `torch.npu` has."""

    def synchronize(self) -> None: ...

    def init_dump(self) -> None: ...

    def set_dump(self, path: str, /) -> None: ...

    def finalize_dump(self) -> None: ...


class OperatorDumps:
    """Saves CANN's files on the first call of an operator in each module, phase and step."""

    def __init__(self, recorder: Recorder, cann: Cann) -> None:
        self._recorder = recorder
        self._cann = cann
        self._dumped: set[Hashable] = set()
        recorder.clock.on_step_begin(self._dumped.clear)

    @contextlib.contextmanager
    def dumping(self, call: Call) -> Iterator[None]:
        """Around an operator."""
        key = (call.site.number, call.phase)
        if key in self._dumped or not self._recorder.dumper.has_room:
            yield
            return
        self._dumped.add(key)
        with tempfile.TemporaryDirectory(prefix="probe-kernels-") as folder:
            self._cann.synchronize()  # unguarded, here and below: an error of the job's own may surface
            has_begun = self._begin(Path(folder))
            try:
                yield
                self._cann.synchronize()
            finally:
                if has_begun:
                    self._end(call, Path(folder))

    def _begin(self, folder: Path) -> bool:
        """Returns whether there is a dump to finalize."""
        settings = {
            "dump_path": str(folder),
            "dump_mode": _DUMP_MODES[self._recorder.capture.side],
            "dump_list": [{}],
            "dump_op_switch": "on",
        }
        has_begun = False
        try:
            (folder / "acl.json").write_text(json.dumps({"dump": settings}))
            self._cann.init_dump()
            has_begun = True
            self._cann.set_dump(str(folder / "acl.json"))
        except Exception as error:
            self._recorder.diagnostics.fail("kernel dumps", error)
        return has_begun

    def _end(self, call: Call, folder: Path) -> None:
        try:
            self._cann.finalize_dump()
            (folder / "acl.json").unlink()
            self._recorder.dumper.save_dump(call, folder)
        except Exception as error:
            self._recorder.diagnostics.fail("kernel dumps", error)
