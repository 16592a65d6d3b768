"""Saves whole tensors and vendors' dumps into the run, within the disk budget."""

import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe.storage import events, tensors
from probe.storage.journal.writer import Journal
from probe.storage.layout import RankFiles, atomic_write
from probe.worker_hooks.calls import Call
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.framework import Reader

MAX_WAITING_BYTES = 1 << 30


class TensorDumper:
    """Tensors wait in memory until the process knows its rank, and so its folder."""

    def __init__(
        self,
        journal: Journal,
        reader: Reader,
        diagnostics: Diagnostics,
        open_files: Callable[[], RankFiles],
        budget_mb: float,
    ) -> None:
        self._journal = journal
        self._reader = reader
        self._diagnostics = diagnostics
        self._open_files = open_files
        self._budget_mb = budget_mb
        self._bytes_left = int(budget_mb * 1e6)
        self._waiting: list[tuple[int, NDArray[Any]]] = []

    @property
    def has_room(self) -> bool:
        return self._bytes_left >= 0

    def to_array(self, tensor: Any) -> NDArray[Any]:
        """A copy on the host."""
        if isinstance(tensor, np.ndarray):
            return tensor.copy()
        return self._reader.to_array(tensor)

    def save(self, record: int, tensor: Any) -> None:
        """Save the tensor that the record with this `seq` describes."""
        if self.has_room:
            self.save_array(record, self.to_array(tensor))

    def to_array_later(self, tensor: Any, on_arrival: Callable[[NDArray[Any]], object]) -> bool:
        """Returns False, and does nothing, unless it is on a device that can copy it out behind the host's back."""
        return not isinstance(tensor, np.ndarray) and self._reader.to_array_later(tensor, on_arrival)

    def save_array(self, record: int, array: NDArray[Any]) -> None:
        """As `save`, for a copy on the host that nothing else writes to."""
        if not self.has_room or not self._spend(array.nbytes):
            return
        if not self._journal.is_provisional and self._journal.files is not None:
            self._write(record, array)
            return
        waiting_bytes = sum(waiting.nbytes for _, waiting in self._waiting)
        if waiting_bytes + array.nbytes <= MAX_WAITING_BYTES:
            self._waiting.append((record, array))
        else:
            self._diagnostics.warn("waiting", "some tensors from before this process knew its rank are not saved")

    def save_waiting(self) -> None:
        """Write the tensors that were taken before the rank was known."""
        while self._waiting:
            self._write(*self._waiting.pop())

    def save_dump(self, call: Call, folder: Path) -> None:
        """Save a vendor's own files on one call, as an archive. An operator that started no kernel has none."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        num_bytes = sum(path.stat().st_size for path in paths)
        if not paths or not self._spend(num_bytes):
            return
        files = self._open_files()
        with atomic_write(files.kernel_dump(call.seq)) as hidden, tarfile.open(hidden, "w") as archive:
            for path in paths:
                archive.add(path, path.relative_to(folder))
        key = files.keys.kernel_dump(call.seq).as_posix()
        self._journal.event(events.KernelDump(call=call.seq, name=call.site.name, module=call.site.module, path=key))

    def _spend(self, num_bytes: int) -> bool:
        self._bytes_left -= num_bytes
        if not self.has_room:
            message = f"no more tensors are saved: disk_budget_mb={self._budget_mb:g} is used up. Statistics go on"
            self._diagnostics.warn("budget", message)
        return self.has_room

    def _write(self, record: int, array: NDArray[Any]) -> None:
        journal = self._journal
        assert journal.files is not None
        try:
            tensors.save(journal.files.tensor(record), array)
        except OSError as error:
            self._diagnostics.warn("tensors", f"some tensors could not be saved: {error}")
        else:
            journal.row("tensors", record=record, dtype=array.dtype.name, num_bytes=array.nbytes)
