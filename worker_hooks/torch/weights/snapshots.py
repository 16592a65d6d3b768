"""Reads all of a model's weights at one moment, and logs entries in order as the devices deliver their values."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from probe.storage.weights import entries
from probe.storage.weights.entries import Entry
from probe.storage.weights.writer import WeightLog
from probe.worker_hooks.kernels.statistics import Statistics, StatsFuture, is_finite
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.device import device_reader
from probe.worker_hooks.torch.device.device_reader import DeviceReader
from probe.worker_hooks.torch.device.host_copies import to_host
from probe.worker_hooks.torch.reader import TorchReader, local_part
from probe.worker_hooks.torch.weights import fingerprint
from probe.worker_hooks.torch.weights.pieces import Piece

# The host can't time a device's work. This is a twentieth of what an H100's memory delivers in bfloat16.
DEVICE_ELEMENTS_PER_S = 5e10
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Description(NamedTuple):
    """An `entries.Tensor`, which takes longer to make and to compare."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    numel: int
    shard: str
    has_positions: bool
    is_trainable: bool


class HostCopy:
    """A small tensor on its way to the host."""

    def __init__(self, tensor: torch.Tensor, devices: DeviceReader) -> None:
        self._devices = devices
        self._device = tensor.device
        self._event = None
        if tensor.device.type in device_reader.STREAMED:
            self.tensor = to_host(tensor)
            self._event = device_reader.enqueued_so_far(tensor.device)
        else:
            self.tensor = tensor.cpu()

    @property
    def has_arrived(self) -> bool:
        return self._event is None or self._devices.query(self._device, self._event.query)


class Snapshot:
    """A tensor that is quantised, freed or otherwise unreadable is described with no elements."""

    def __init__(self, pieces: Sequence[Piece], reader: TorchReader) -> None:
        self.descriptions: list[Description] = []
        self.device_s = 0.0
        self._statistics: list[bytes] = []
        self._fingerprints = [0] * len(pieces)
        self._copies: list[tuple[Sequence[int], HostCopy]] = []
        on_devices: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
        with reader.devices.sharing_launches():
            numels = [self._read(piece, reader) for piece in pieces]
        with compat.unobserved():
            for index, (piece, numel) in enumerate(zip(pieces, numels, strict=True)):
                local = local_part(piece.tensor)
                if numel and local.is_cpu and reader.reads_cpu_in_place:
                    self._fingerprints[index] = fingerprint.on_host(local)
                elif numel:
                    with reader.devices.preserving_overflow_flag(local.device):
                        on_devices[local.device][index] = fingerprint.with_operators(local)
                    self.device_s += numel / DEVICE_ELEMENTS_PER_S
            for by_index in on_devices.values():
                self._copies.append((list(by_index), HostCopy(torch.stack(list(by_index.values())), reader.devices)))
        reader.devices.request()

    @property
    def has_arrived(self) -> bool:
        futures = (packed for packed in self._statistics if isinstance(packed, StatsFuture))
        return all(copy.has_arrived for _, copy in self._copies) and all(future.result for future in futures)

    def values(self) -> bytes:
        """Once they have arrived."""
        for indices, copy in self._copies:
            for index, value in zip(indices, copy.tensor.tolist(), strict=True):
                self._fingerprints[index] = value % (1 << 64)
        rows = []
        for own_fingerprint, packed in zip(self._fingerprints, self._statistics, strict=True):
            if isinstance(packed, StatsFuture):
                packed = packed.result or packed
            statistics = Statistics.unpack(packed)
            norm = 0.0 if math.isnan(statistics.norm) else statistics.norm
            sketch = [sum(statistics.sketch[part :: entries.SKETCH_SIZE]) for part in range(entries.SKETCH_SIZE)]
            rows.append((own_fingerprint, statistics.hash, norm if is_finite(packed) else math.nan, sketch))
        with np.errstate(all="ignore"):
            return np.array(rows, entries.VALUES).tobytes()

    def _read(self, piece: Piece, reader: TorchReader) -> int:
        """Returns the number of elements that were read."""
        if piece.split is None:
            meta, packed = reader.read(piece.tensor)
        else:
            meta, packed = reader.read_piece(piece.tensor, piece.split)
        local = local_part(piece.tensor)
        is_read = not meta.unread and local.dtype in _FLOATS and reader.is_plain(local)
        numel = local.numel() if is_read else 0
        has_positions = piece.has_positions and (meta.placement is None or meta.global_positions)
        self._statistics.append(packed)
        self.descriptions.append(
            Description(piece.name, meta.dtype, piece.shape, numel, piece.shard, has_positions, piece.is_trainable)
        )
        return numel


def layout_entry(model: str, descriptions: Iterable[Description], time_ns: int) -> entries.Layout:
    tensors = tuple(entries.Tensor(**own._asdict()) for own in descriptions)
    return entries.Layout(time_ns=time_ns, model=model, tensors=tensors)


class Outbox:
    """Entries wait here for their values. Until `release`, they wait for good, so that an ordinary job has no log."""

    MAX_WAITING = 256

    def __init__(self, log: WeightLog, describe_holder: Callable[[], entries.Holder]) -> None:
        self.is_released = False
        self._log = log
        self._describe_holder = describe_holder
        self._holder: entries.Holder | None = None
        self._waiting: deque[tuple[Any, Callable[[], Iterable[Entry]]]] = deque()
        self._held: list[Entry] = []
        self._lock = threading.Lock()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def has_room(self) -> bool:
        return len(self._waiting) + len(self._held) < self.MAX_WAITING

    def put(self, awaited: Snapshot | HostCopy | None, make: Callable[[], Iterable[Entry]]) -> None:
        """`make` is called once `awaited` has arrived, perhaps on another thread."""
        self._waiting.append((awaited, make))
        self.poll()

    def release(self) -> None:
        self.is_released = True

    def poll(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            while self._waiting and (self._waiting[0][0] is None or self._waiting[0][0].has_arrived):
                _, make = self._waiting.popleft()
                with compat.unobserved():
                    self._held += make()
            if self.is_released and self._held:
                self._write()
        finally:
            self._lock.release()

    def _write(self) -> None:
        holder = self._describe_holder()
        if holder is not self._holder:
            self._holder = holder
            self._log.add(holder)
        held, self._held = self._held, []
        for entry in held:
            self._log.add(entry)
