"""The check for frozen parameters that their optimizer still moves."""

from collections.abc import Iterator, Mapping
from typing import TypedDict

import numpy as np

from probe.analysis.cohort_check import CohortCheck
from probe.analysis.finding import Finding
from probe.analysis.ingest.parameter_hashes import GRAD, PARAMETER, UPDATED
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.rank_step import RankStep
from probe.checks.silent.parameter_table import ParameterTable
from probe.checks.silent.warning import warning
from probe.storage.events import Trainable
from probe.utils import formatting

MIN_STEPS = 3
MAX_PARAMETERS_LISTED = 200
_COLUMNS = [
    ("hash", np.uint64),
    ("gradient", np.uint64),
    ("has_hash", bool),
    ("num_moves", np.int64),
    ("first_step", np.int64),
]


class FrozenEvidence(TypedDict):
    """Of the kind `frozen_weight_moves`."""

    parameters: list[str]


class FrozenWeights(CohortCheck):
    """A frozen parameter that is given new gradients by hand, or that moves outside the optimizer, is meant to move."""

    signals = ("weights", "gradients")

    def __init__(self) -> None:
        self._table = ParameterTable(_COLUMNS)

    def copy_ranks(self, sources: Mapping[int, int]) -> None:
        self._table.copy_ranks(sources)

    def update(self, step: GlobalStep) -> None:
        for own in self.world.cohorts.representatives(step.by_rank).values():
            trainable = own.rank.latest(Trainable)
            if trainable and trainable.frozen and own.ended_by == "update":
                self._follow(own, trainable)

    def provisional(self) -> Iterator[Finding]:
        first_steps: dict[int, int] = {}
        rows: set[int] = set()
        for number, table in self._table.by_rank.items():
            moving = np.flatnonzero(table["num_moves"] >= MIN_STEPS)
            if len(moving):
                first_steps[number] = int(table["first_step"][moving].min())
                rows.update(moving.tolist())
        if not rows:
            return
        names = [self._table.names[row] for row in sorted(rows)]
        where = formatting.some(names)
        yield warning(
            "frozen_weight_moves",
            f"{where} {'is' if len(names) == 1 else 'are'} frozen, and still moved by the optimizer",
            seen=f"{names[0]} has requires_grad=False and gets no new gradient, and each update changes it",
            why="an optimizer applies momentum and weight decay to every parameter whose .grad is not None",
            fix="set its .grad to None when you freeze it, or take it out of the optimizer",
            step=min(first_steps.values()),
            ranks=self.world.cohorts.all_members(first_steps),
            where=where,
            evidence=FrozenEvidence(parameters=names[:MAX_PARAMETERS_LISTED]),
        )

    def _follow(self, step: RankStep, trainable: Trainable) -> None:
        names, hashes, seqs = step.summary.parameters
        layout = self._table.layout(names, trainable)
        table = self._table.of_rank(step.rank.number)
        own = table[layout.rows]
        is_updated = seqs[:, UPDATED] >= 0
        has_before = seqs[:, PARAMETER] >= 0
        has_gradient = seqs[:, GRAD] >= 0
        before = np.where(has_before, hashes[:, PARAMETER], own["hash"])
        has_moved = is_updated & (has_before | own["has_hash"]) & (before != hashes[:, UPDATED])
        is_stale = has_gradient & ((hashes[:, GRAD] == 0) | (hashes[:, GRAD] == own["gradient"]))
        # Without a gradient, only a record from just before the update shows that the optimizer has moved it.
        is_wrong = layout.is_frozen & has_moved & (is_stale | (has_before & ~has_gradient))
        own["first_step"][is_wrong & (own["num_moves"] == 0)] = step.number
        own["num_moves"] += is_wrong
        own["hash"][is_updated] = hashes[is_updated, UPDATED]
        own["gradient"][is_updated] = hashes[is_updated, GRAD]
        own["has_hash"] = np.where(is_updated, layout.is_frozen, own["has_hash"])
        table[layout.rows] = own
