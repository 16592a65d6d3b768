"""What one rank's optimizers have trained so far, so that a later start can be told to go on from one of them."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from probe.analysis.ingest.parameter_hashes import UPDATED
from probe.analysis.state.rank_step import RankStep
from probe.storage.events import OptimizerStart

NUM_FIRST_BATCHES = 3


@dataclass(eq=False)
class Training:
    """The updates of one optimizer, from one start to the next."""

    start: OptimizerStart
    # None for the attempt that is being judged.
    attempt: int | None = None
    # After each update: its step, and the hash of the start's parameter.
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    # Of the first steps, the hash of the first batch.
    first_batches: list[int] = field(default_factory=list)
    # The very first has come again, as it does in each epoch of a loader that does not shuffle.
    has_repeated_batches: bool = False


class Origin(NamedTuple):
    """The update whose weights a start goes on from."""

    training: Training
    step: int
    num_updates: int


class Trainings:
    """Each takes 16 bytes an update."""

    def __init__(self) -> None:
        self.all: list[Training] = []
        # By the name of their parameter.
        self._running: dict[str, Training] = {}

    def begin(self, start: OptimizerStart) -> Training:
        training = self._running[start.parameter] = Training(start)
        self.all.append(training)
        return training

    def add(self, step: RankStep) -> None:
        names, hashes, seqs = step.summary.parameters
        for name, training in self._running.items():
            row = names.index(name) if name in names else None
            if row is None or seqs[row, UPDATED] < 0:
                continue
            training.steps.append(step.number)
            training.hashes.append(int(hashes[row, UPDATED]))
            batches = [call.inputs for call in step.summary.passes.batches if call.inputs]
            training.has_repeated_batches |= bool(training.first_batches) and training.first_batches[0] in batches
            if batches and len(training.first_batches) < NUM_FIRST_BATCHES:
                training.first_batches.append(batches[0])


def origin_of(start: OptimizerStart, trainings: list[Training]) -> Origin | None:
    """The latest update that has left the weight as this start finds it."""
    for training in reversed(trainings):
        if start.hash == training.start.hash:
            continue
        found = np.flatnonzero(np.array(training.hashes, np.uint64) == np.uint64(start.hash))
        if len(found):
            return Origin(training, training.steps[found[-1]], int(found[-1]) + 1)
    return None
