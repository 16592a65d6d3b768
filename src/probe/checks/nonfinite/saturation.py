"""Overflows that leave every value finite: the device clamped them, and raised its flag before the next record."""

from collections.abc import Collection, Hashable, Iterator

import numpy as np

from probe.analysis.ingest.step_summary import FLOAT16_MAX
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record
from probe.storage.events import Saturated


class Saturations:
    """Finds the record at which the flag was raised, and remembers the masks that raise it in every step."""

    def __init__(self) -> None:
        self._masks: set[Hashable] = set()
        self._has_history = False

    def first(self, steps: Collection[RankStep]) -> list[Record]:
        """One record for each rank that was first. Peers saturate later, when they add up what it sends."""
        found = list(filter(None, map(self._first_of, steps)))
        self._has_history = self._has_history or any(step.has_records for step in steps)
        if not found:
            return []
        _, earliest = min(found, key=lambda entry: entry[0])
        return [record for _, record in found if _place(record) == _place(earliest)]

    def _first_of(self, step: RankStep) -> tuple[int, Record] | None:
        """With its index among the step's records."""
        for index, record in _flagged_records(step):
            # Adding a mask of the lowest float16 overflows in every step, and means to.
            if not self._has_history and record.min == -FLOAT16_MAX and record.max < FLOAT16_MAX:
                self._masks.add(_place(record))
            if _place(record) not in self._masks:
                return index, record
        return None


def _flagged_records(step: RankStep) -> Iterator[tuple[int, Record]]:
    """The record after each flag, with its index among the step's records."""
    flag_seqs = (seq for seq, event in step.events if isinstance(event, Saturated))
    flag_seq = next(flag_seqs, None)
    num_before = 0
    for chunk in step.chunks:
        if flag_seq is None:
            return
        seqs = chunk.records["seq"].to_numpy()
        is_flagged = np.zeros(len(seqs), bool)
        while flag_seq is not None and len(seqs) and flag_seq <= seqs[-1]:
            is_flagged[np.searchsorted(seqs, flag_seq)] = True
            flag_seq = next(flag_seqs, None)
        indices = num_before + np.flatnonzero(is_flagged)
        yield from zip(indices.tolist(), step.where(chunk, is_flagged), strict=True)
        num_before += len(seqs)


def _place(record: Record) -> Hashable:
    return record.name, record.module, record.role, record.slot
