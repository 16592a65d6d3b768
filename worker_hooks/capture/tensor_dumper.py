"""Saves whole tensors, within the disk budget: on request, where an overflow is born, and for a bad batch."""

import random
import tarfile
import threading
from collections import deque
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from probe.storage import events, tensors
from probe.storage.layout import appearing
from probe.worker_hooks.capture.pytree import Found
from probe.worker_hooks.kernels.statistics import Statistics, is_finite

if TYPE_CHECKING:
    from probe.worker_hooks.recorder import Call, Recorder, Written

MAX_BATCH_BYTES_PER_STEP = 256 << 20
MAX_WAITING_BYTES = 1 << 30


class TensorDumper:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._capture = capture = recorder.capture
        self._bytes_left = int(capture.disk_budget_mb * 1e6)
        self._waiting: list[tuple[int, NDArray[Any]]] = []
        self._births: set[Hashable] = set()
        self._last_birth_seq = -1
        self._batches: deque[tuple[int, list[tuple[int, NDArray[Any]]]]] = deque(maxlen=capture.keep_batches)
        self._keeps_batches = capture.keep_batches > 0
        self._lock = threading.RLock()
        self.wants_births = capture.task == "overflow" and capture.max_overflows > 0

    @property
    def needs_values(self) -> bool:
        """Whether something must be saved the moment that a value turns out non-finite."""
        return self.wants_births or self._keeps_batches

    @property
    def has_room(self) -> bool:
        return self._bytes_left >= 0

    def to_array(self, tensor: Any) -> NDArray[Any]:
        return tensor.copy() if isinstance(tensor, np.ndarray) else self._recorder.reader.to_array(tensor)

    def save(self, record: int, tensor: Any) -> None:
        if not self.has_room:
            return
        recorder, array = self._recorder, self.to_array(tensor)
        if not self._spend(array.nbytes):
            return
        if recorder.journal.files is not None:
            self._write(record, array)
        elif sum(held.nbytes for _, held in self._waiting) + array.nbytes <= MAX_WAITING_BYTES:
            self._waiting.append((record, array))
        else:
            recorder.warn("waiting", "some tensors from before this process knew its rank are not saved")

    def save_dump(self, call: "Call", folder: Path) -> None:
        """A vendor's own files on one call, as an archive. An operator that started no kernel has none."""
        recorder, paths = self._recorder, sorted(path for path in folder.rglob("*") if path.is_file())
        if paths and self._spend(sum(path.stat().st_size for path in paths)):
            files = recorder.own_files()
            with appearing(files.kernel_dump(call.seq)) as hidden, tarfile.open(hidden, "w") as archive:
                for path in paths:
                    archive.add(path, path.relative_to(folder))
            key = files.keys.kernel_dump(call.seq).as_posix()
            recorder.journal.event(
                events.KernelDump(call=call.seq, name=call.site.name, module=call.site.module, path=key)
            )

    def _spend(self, num_bytes: int) -> bool:
        self._bytes_left -= num_bytes
        if not self.has_room:
            budget = self._capture.disk_budget_mb
            message = f"no more tensors are saved: disk_budget_mb={budget:g} is used up. Statistics go on"
            self._recorder.warn("budget", message)
        return self.has_room

    def save_waiting(self) -> None:
        """Write the tensors that were taken before the rank, and so their folder, was known."""
        while self._waiting:
            self._write(*self._waiting.pop())

    def _write(self, record: int, array: NDArray[Any]) -> None:
        journal = self._recorder.journal
        assert journal.files is not None
        try:
            tensors.save(journal.files.tensor(record), array)
        except OSError as error:
            self._recorder.warn("tensors", f"some tensors could not be saved: {error}")
        else:
            journal.row("tensors", record=record, dtype=array.dtype.name, num_bytes=array.nbytes)

    def save_if_born(self, call: "Call", inputs: "list[Written]", outputs: "list[Written]") -> None:
        """Each place counts once, so that a routine infinity does not use up the count."""
        severity = _severity(outputs)
        key = (call.site.number, call.stack, call.phase, severity)
        if severity <= _severity(inputs) or key in self._births or self._last_birth_seq > call.seq:
            return
        self._births.add(key)
        self._last_birth_seq = call.seq
        for written in (*inputs, *outputs):
            layout, packed = written.reading
            # An input that the call has overwritten is not what its record describes.
            if not layout.unread and self._hash(self._recorder.read(written.tensor)[1]) == self._hash(packed):
                self.save(written.seq, written.tensor)
        if len(self._births) >= self._capture.max_overflows:
            self.wants_births = False
            self._recorder.warn("births", f"no more overflows are saved: max_overflows={len(self._births)} is reached")

    @staticmethod
    def _hash(packed: bytes) -> int:
        return Statistics.unpack(packed).hash

    def keep_batch(self, model: "Call", inputs: Found) -> None:
        """Hold copies of a model's inputs, and of the random state at its first call of the step."""
        if not self._keeps_batches:
            return
        recorder = self._recorder
        with self._lock:
            is_first = not self._batches or self._batches[-1][0] != recorder.clock.step
            if is_first:
                self._batches.append((recorder.clock.step, []))
            kept = self._batches[-1][1]
            site = recorder.site("batch", model.site.name, model.site.module)._replace(is_saved=False)
            states = _random_state() | recorder.reader.random_state() if is_first else {}
            for role, found in (("input", inputs), ("random_state", list(states.items()))):
                for slot, tensor in found:
                    written = recorder.record(model, role, slot, tensor, site=site)
                    if written.reading[0].unread:
                        continue
                    array = self.to_array(tensor)
                    if array.nbytes + sum(held.nbytes for _, held in kept) <= MAX_BATCH_BYTES_PER_STEP:
                        kept.append((written.seq, array))
                    else:
                        recorder.warn("batch", f"only {MAX_BATCH_BYTES_PER_STEP >> 20} MiB of a step's inputs are kept")

    def save_batches(self) -> None:
        """At the first error, or the first sign of one on this rank."""
        with self._lock:
            for _, kept in self._batches:
                while kept:
                    self.save(*kept.pop())
            self._keeps_batches = False


def _severity(written: "list[Written]") -> int:
    """0 if all is finite, 1 with an infinity, 2 with a NaN."""
    bad = [Statistics.unpack(each.reading[1]) for each in written if not is_finite(each.reading[1])]
    return max((2 if statistics.num_nan else 1 for statistics in bad), default=0)


def _random_state() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state(legacy=False)
    states = {"python": np.array(random.getstate()[1], np.uint32)}
    if numpy_state["bit_generator"] == "MT19937":
        states["numpy"] = np.append(numpy_state["state"]["key"], numpy_state["state"]["pos"]).astype(np.uint32)
    return states
