"""Reads what the attempts before a restart have trained."""

import contextlib
from collections.abc import Iterator

from probe.analysis import offline
from probe.analysis.check import Check
from probe.analysis.diagnosis import Diagnosis
from probe.analysis.state.global_step import GlobalStep
from probe.checks.silent.trainings import Training, Trainings
from probe.storage.events import OptimizerStart
from probe.storage.reader.stored_run import StoredRun
from probe.utils.errors import ProbeError

# A job may fail a few times before it writes its next checkpoint.
MAX_ATTEMPTS = 4


def trainings(run: StoredRun, world: str, rank: int) -> Iterator[list[Training]]:
    """For each attempt, the latest first. Each is read only when it is asked for, and only on this rank."""
    for attempt in [number for number in reversed(run.attempts) if number < run.attempt][:MAX_ATTEMPTS]:
        collector = _Collector()
        with contextlib.suppress(ProbeError):
            ranks = StoredRun(run.store, attempt).worlds.get(world, [])
            offline.judge([stored for stored in ranks if stored.keys.rank == rank], Diagnosis([collector]))
        for training in collector.trainings.all:
            training.attempt = attempt
        yield collector.trainings.all


class _Collector(Check):
    def __init__(self) -> None:
        self.trainings = Trainings()

    def update(self, step: GlobalStep) -> None:
        for own in step.by_rank.values():
            for start in own.events_of(OptimizerStart):
                self.trainings.begin(start)
            self.trainings.add(own)
