"""Overflows that leave every value finite: the device clamped them, and raised its flag before the next record."""

from collections.abc import Hashable

import numpy as np

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.state.rank_step import Step
from probe.analysis.state.records import Record
from probe.checks.nonfinite.explanation import FLOAT16_MAX


class Saturations:
    def __init__(self) -> None:
        self._masks: set[Hashable] = set()
        self._has_history = False

    def first(self, steps: Round) -> list[Record]:
        """One record for each rank that was first. Peers saturate later, when they add up what it sends."""
        found = [each for step in steps.values() if step.saturations and (each := self._first_of(step))]
        self._has_history |= any(step.has_records for step in steps.values())
        lead = min(found, key=lambda each: each[0], default=(0, None))[1]
        return [record for _, record in found if lead and _place(record) == _place(lead)]

    def _first_of(self, step: Step) -> tuple[int, Record] | None:
        seqs = step.records["seq"].to_numpy()
        for index in np.searchsorted(seqs, sorted(step.saturations)).tolist():
            for record in step.having("seq", *seqs[index : index + 1]):
                # Adding a mask of the lowest float16 overflows in every step, and means to.
                if not self._has_history and record.min == -FLOAT16_MAX and record.max < FLOAT16_MAX:
                    self._masks.add(_place(record))
                if _place(record) not in self._masks:
                    return index, record
        return None


def _place(record: Record) -> Hashable:
    return record.name, record.module, record.role, record.slot
