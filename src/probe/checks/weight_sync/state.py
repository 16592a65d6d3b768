"""Reads a run's weight logs, and hands each entry to the model that it is about."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from probe.checks.weight_sync.copies import Copy, CopyGroup, RankUse
from probe.checks.weight_sync.log_probs import LogProbHistory
from probe.checks.weight_sync.versions import TrainedModel
from probe.storage import attempts
from probe.storage.reader.stored_run import StoredRun
from probe.storage.weights import entries
from probe.storage.weights.reader import WeightLogs

# Of each process, the first ones and the last ones.
NUM_NANS_KEPT = 256


class WeightState:
    """Of one attempt. A worker belongs to none, so its entries count if they are of that attempt's time."""

    def __init__(self) -> None:
        self.holders: dict[str, entries.Holder] = {}
        self.trained: list[TrainedModel] = []
        self.log_probs = LogProbHistory()
        self._logs = WeightLogs()
        self._span_ns: tuple[float, float] | None = None
        self._trained: dict[tuple[str, str], TrainedModel] = {}
        self._groups: dict[tuple[str, str], CopyGroup] = {}
        # These two are by log and model.
        self._layouts: dict[tuple[str, str], tuple[entries.Tensor, ...]] = {}
        self._values: dict[tuple[str, str], NDArray[np.void]] = {}
        self._first_nans: dict[str, list[entries.NonFinite]] = defaultdict(list)
        self._last_nans: dict[str, deque[entries.NonFinite]] = defaultdict(lambda: deque(maxlen=NUM_NANS_KEPT))

    @property
    def damage(self) -> list[str]:
        return list(self._logs.damage.values())

    @property
    def copies(self) -> Iterator[Copy]:
        for group in self._groups.values():
            yield from group.copies

    @property
    def nans(self) -> list[tuple[str, entries.NonFinite]]:
        """Each with its log, by time."""
        found = [(log, nan) for kept in (self._first_nans, self._last_nans) for log in kept for nan in kept[log]]
        return sorted(found, key=lambda item: item[1].time_ns)

    def look(self, run: StoredRun, *, is_final: bool) -> None:
        """With `is_final`, no look may follow."""
        with np.errstate(all="ignore"):
            for log, entry in self._logs.new_entries(run.store, is_final=is_final):
                self._span_ns = self._span_ns or _span_of(run)
                if isinstance(entry, entries.Holder):
                    self.holders[log] = entry
                elif log in self.holders and self.holders[log].attempt in (None, run.attempt):
                    self._add(log, entry)
            self._advance(is_final=is_final)

    def _add(self, log: str, entry: entries.Entry) -> None:
        if isinstance(entry, entries.Layout):
            self._layouts[log, entry.model] = entry.tensors
            self._values.pop((log, entry.model), None)
        elif isinstance(entry, entries.Version | entries.Use):
            self._add_weights(log, entry)
        elif not self._is_of_attempt(log, entry.time_ns):
            return
        elif isinstance(entry, entries.LogProbs):
            self.log_probs.add(log, entry)
        elif isinstance(entry, entries.NonFinite):
            has_room = len(self._first_nans[log]) < NUM_NANS_KEPT
            (self._first_nans if has_room else self._last_nans)[log].append(entry)

    def _add_weights(self, log: str, entry: entries.Version | entries.Use) -> None:
        key = (log, entry.model)
        tensors = self._layouts.get(key, ())
        if entry.values is not None:
            self._values.pop(key, None)
            if tensors and len(entry.values) == len(tensors) * entries.VALUES.itemsize:
                self._values[key] = np.frombuffer(entry.values, entries.VALUES)
        if key not in self._values:
            self._logs.damage.setdefault(log, f"a weight log has values of {entry.model[:200]} that fit no layout")
            return
        holder = self.holders[log]
        model_key = (holder.group or log, entry.model)
        if isinstance(entry, entries.Version):
            self._add_version(model_key, log, entry, tensors)
        elif self._is_of_attempt(log, entry.time_ns):
            if model_key not in self._groups:
                self._groups[model_key] = CopyGroup(entry.model, holder.world_size if holder.group else 1)
            self._groups[model_key].add(holder.rank, RankUse(log, entry, tensors, self._values[key]))

    def _add_version(
        self, model_key: tuple[str, str], log: str, entry: entries.Version, tensors: tuple[entries.Tensor, ...]
    ) -> None:
        # A first version has the time of its process's start, which may lie before the last attempt's end.
        if model_key not in self._trained and not self._is_of_attempt(log, entry.time_ns) and entry.number:
            return
        if model_key not in self._trained:
            self._trained[model_key] = TrainedModel(entry.model, log)
            self.trained.append(self._trained[model_key])
        trained = self._trained[model_key]
        num_moments = len(trained.moments)
        trained.set_layout(log, tensors)
        trained.add(log, entry, self._values[log, entry.model])
        if len(trained.moments) > num_moments:
            self._advance(is_final=False)

    def _advance(self, *, is_final: bool) -> None:
        for group in self._groups.values():
            group.advance(self.trained, is_final=is_final)

    def _is_of_attempt(self, log: str, time_ns: int) -> bool:
        assert self._span_ns is not None
        start_ns, end_ns = self._span_ns
        return self.holders[log].attempt is not None or start_ns < time_ns <= end_ns


def _span_of(run: StoredRun) -> tuple[float, float]:
    """From the end of the attempt before."""
    earlier = [number for number in run.attempts if number < run.attempt]
    start_ns = attempts.last_sign_ns(run.store, earlier[-1]) if earlier else -1
    is_latest = run.attempt == max(run.attempts, default=0)
    return start_ns, math.inf if is_latest else attempts.last_sign_ns(run.store, run.attempt)
