"""The versions of one trained model, with the shards of all its ranks added up."""

import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probe.storage.weights import entries

# Of all kept versions together. The first few stay, since a restore often goes back to those.
MAX_CELLS = 400_000
MIN_VERSIONS = 64
MAX_VERSIONS = 4096
NUM_FIRST_VERSIONS = 2


@dataclass(eq=False)
class Version:
    """By column: the sum of the shards that have come, and how many elements those have."""

    number: int
    step: int
    values: NDArray[np.void]
    numels: NDArray[np.int64]


@dataclass(frozen=True)
class Moment:
    """From this time on, the model had had so many updates."""

    time_ns: int
    number: int
    step: int


class TrainedModel:
    """A column is a whole parameter. Each of its shards is taken from the first log that has it."""

    def __init__(self, name: str, log: str) -> None:
        self.name = name
        self.first_log = log
        self.tensors: list[entries.Tensor] = []
        self.whole_numels = np.zeros(0, np.int64)
        # Both in order.
        self.versions: list[Version] = []
        self.moments: list[Moment] = []
        self._columns: dict[str, int] = {}
        self._owners: dict[tuple[str, str], str] = {}
        self._layouts: dict[str, tuple[entries.Tensor, ...]] = {}
        # By log: which of its tensors count, their columns, and their numbers of elements.
        self._shares: dict[str, tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]] = {}

    @property
    def logs(self) -> list[str]:
        return list(self._layouts)

    def set_layout(self, log: str, tensors: tuple[entries.Tensor, ...]) -> None:
        if self._layouts.get(log) is tensors:
            return
        for former in self._layouts.get(log, ()):
            if self._owners.get((former.name, former.shard)) == log:
                del self._owners[former.name, former.shard]
        self._layouts[log] = tensors
        shares = {}
        for index, tensor in enumerate(tensors):
            if not tensor.numel or self._owners.setdefault((tensor.name, tensor.shard), log) != log:
                continue
            column = self._columns.setdefault(tensor.name, len(self.tensors))
            if column == len(self.tensors):
                self.tensors.append(tensor)
            shares[column] = (index, column, tensor.numel)
        indices, columns, numels = np.array(list(shares.values()), np.int64).reshape(-1, 3).T
        self._shares[log] = (indices, columns, numels)
        self._widen()

    def add(self, log: str, entry: entries.Version, values: NDArray[np.void]) -> None:
        version = self._version(entry)
        if version is None:
            return
        indices, columns, numels = self._shares[log]
        total = version.values[columns]
        for name in ("fingerprint", "hash", "sketch"):
            total[name] += values[name][indices]
        total["norm"] = np.hypot(total["norm"], values["norm"][indices])
        version.values[columns] = total
        version.numels[columns] += numels

    def moment_at(self, time_ns: int) -> Moment:
        """Of those that were logged. Before the first one, that one."""
        index = bisect.bisect_right(self.moments, time_ns, key=lambda moment: moment.time_ns)
        return self.moments[max(0, index - 1)]

    def is_finite_at(self, number: int) -> bool:
        index = bisect.bisect_left(self.versions, number, key=lambda version: version.number)
        return not np.isnan(self.versions[min(index, len(self.versions) - 1)].values["norm"]).any()

    def has_passed(self, time_ns: int) -> bool:
        """Whether all that the model has held by this time has come. Its next version has, since clocks differ."""
        if self.moments[-1].time_ns <= time_ns:
            return False
        if len(self.moments) > 1 and self.moments[-2].time_ns > time_ns:
            return True
        return bool((self.versions[-1].numels == self.whole_numels).all())

    def _version(self, entry: entries.Version) -> Version | None:
        """None if it is too old to be kept."""
        index = bisect.bisect_left(self.versions, entry.number, key=lambda version: version.number)
        if index < len(self.versions) and self.versions[index].number == entry.number:
            return self.versions[index]
        limit = max(MIN_VERSIONS, min(MAX_VERSIONS, MAX_CELLS // max(1, len(self.tensors))))
        if len(self.versions) >= limit and index <= NUM_FIRST_VERSIONS:
            return None
        width = len(self.tensors)
        version = Version(entry.number, entry.step, np.zeros(width, entries.VALUES), np.zeros(width, np.int64))
        self.versions.insert(index, version)
        del self.versions[NUM_FIRST_VERSIONS : NUM_FIRST_VERSIONS + max(0, len(self.versions) - limit)]
        bisect.insort(self.moments, Moment(entry.time_ns, entry.number, entry.step), key=lambda moment: moment.number)
        return version

    def _widen(self) -> None:
        num_new = len(self.tensors) - len(self.whole_numels)
        if not num_new:
            return
        self.whole_numels = np.array([min(tensor.whole_numel, 1 << 62) for tensor in self.tensors], np.int64)
        for version in self.versions:
            version.values = np.concatenate([version.values, np.zeros(num_new, entries.VALUES)])
            version.numels = np.concatenate([version.numels, np.zeros(num_new, np.int64)])
