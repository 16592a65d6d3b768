"""A dump that is opened where it lies. Its rows are in a temporary run, and its tensors are converted on demand."""

import atexit
import shutil
import tempfile
from pathlib import Path

import pyarrow.fs

from probe.interop.msprobe import tensor_files
from probe.interop.msprobe.rows import SavedTensor
from probe.storage import tensors
from probe.storage.remote.stores import Folder


class DumpView(Folder):
    """The temporary run of the dump at `source`. `tensors` says which file of the dump each saved tensor is."""

    def __init__(self, source: Path) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="probe-dump-")))
        self.source = source
        self.tensors: dict[Path, SavedTensor] = {}
        atexit.register(shutil.rmtree, self.path, ignore_errors=True)

    def __str__(self) -> str:
        return str(self.source)

    def locate(self, key: Path) -> tuple[pyarrow.fs.FileSystem, str]:
        if key in self.tensors and not self.exists(key):
            try:
                copy_tensor(self.tensors[key], self.path / key)
            except ValueError as error:
                raise OSError(str(error)) from None
        return super().locate(key)


def copy_tensor(saved: SavedTensor, target: Path) -> None:
    """Convert one of a dump's tensor files to the run's format."""
    tensors.save(target, tensor_files.load(saved.path, saved.dtype))
