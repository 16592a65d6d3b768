"""Reads one world's ranks into an overview."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.finding import Finding
from probe.report import evidence
from probe.report.overview import metrics, sources
from probe.report.overview.axes import Axis, Integers
from probe.report.overview.curves import Curves, CurveSet, Key, Points
from probe.report.overview.grid import Grid, Layer
from probe.report.overview.records import Records, Series, monitor_points, scalar_points
from probe.report.overview.topology import Topology
from probe.storage.reader.stored_run import StoredRank
from probe.storage.schema import Batch
from probe.utils import workers
from probe.utils.workers import Pool, ThisProcess

# Of the heat map.
NUM_ROWS = 64
NUM_COLUMNS = 250
# Of a curve: its points, and the ranks that get a line of their own.
NUM_POINTS = 100
NUM_LINES = 8
# Of the first findings, this many ranks each have a row to themselves, and the steps around them a column.
NUM_FINDINGS = 3
NUM_CULPRITS = 8
STEPS_AROUND = range(-1, 3)
_CURVE_SETS = ("modules", "monitors", "scalars", "costs")


class Overview(NamedTuple):
    """All that the page draws of one world."""

    # The heat map: its rows of ranks, the first and last step of each column, and its layers by metric.
    rows: Axis
    steps: Integers
    layers: dict[str, Layer]
    modules: CurveSet
    monitors: CurveSet
    scalars: CurveSet
    # Time and memory.
    costs: CurveSet
    topology: Topology


def of_stored(ranks: list[StoredRank], findings: list[Finding], max_values: int, pool: Pool | None = None) -> Overview:
    """The overview of one world's stored ranks, with about `max_values` on its curves."""
    pool = pool or ThisProcess()
    ranks = sorted(ranks, key=lambda rank: rank.keys.rank)
    shares = workers.shares(ranks, pool)
    first_step = min(rank.manifest.config.get("first_step", 0) for rank in ranks)
    with workers.holding([_Share(share) for share in shares], pool) as started:
        final_step = max(first_step, *workers.call_all(started, "last_step"))
        workers.call_all(started, "begin", [rank.keys.rank for rank in ranks], first_step, final_step, findings)
        for _ in shares[0]:
            for _ in range(sum(workers.call_all(started, "add_next_rank"))):
                ranks[0].segments.note_progress()
        builder, *others = workers.call_all(started, "builder")
    for other in others:
        builder.merge(other)
    overview: Overview = builder.overview(max_values)
    return overview


class _Share:
    """Some of a world's ranks, in a worker."""

    def __init__(self, ranks: Sequence[StoredRank]) -> None:
        # A copy has no listing and no progress bar.
        self._ranks = deque(map(dataclasses.replace, ranks))

    def last_step(self) -> int:
        return max(map(last_step, self._ranks))

    def begin(self, all_ranks: list[int], first_step: int, last_step: int, findings: list[Finding]) -> None:
        own = [rank.keys.rank for rank in self._ranks]
        self._builder = Builder(all_ranks, first_step, last_step, findings, own)

    def add_next_rank(self) -> int:
        """Returns how many segments it has."""
        if not self._ranks:
            return 0
        rank = self._ranks.popleft()
        self._builder.add_rank(rank.keys.rank, (segment.batch for segment in rank.segments.select(metrics.WANTED)))
        return rank.segments.count()

    def builder(self) -> "Builder":
        return self._builder


def last_step(rank: StoredRank) -> int:
    """Going by its last two segments."""
    num_segments = rank.segments.count()
    wanted = dict.fromkeys(("steps", "records", "collectives"), ("step",))
    steps = []
    for number in range(max(0, num_segments - 2), num_segments):
        for table in rank.segments.read(number, wanted).batch.values():
            steps.append(pc.max(table["step"]).as_py() or 0)
    return max(steps, default=0)


class Builder:
    """Builds an `Overview` one rank at a time. The ranks and steps of the first findings keep their full detail."""

    def __init__(
        self, ranks: list[int], first_step: int, last_step: int, findings: list[Finding], own: list[int] | None = None
    ) -> None:
        """With `own`, it gets only those of the ranks, and is merged with the builders of the others."""
        ranks = sorted(ranks)
        leading = [finding for finding in findings if finding.severity != "info"][:NUM_FINDINGS]
        steps = _steps_around(leading)

        self._rows = Axis.over(ranks[0], ranks[-1], NUM_ROWS, _culprits(leading, NUM_CULPRITS))
        self._columns = Axis.over(first_step, last_step, NUM_COLUMNS, steps)
        self._grids = {name: Grid(own or ranks, self._columns, layer.worst) for name, layer in sources.LAYERS.items()}

        main_culprits = [rank for rank in _culprits(leading, 2) if rank in ranks]
        shown_ranks = list(dict.fromkeys([*main_culprits, *ranks]))[:NUM_LINES]
        places = " ".join(finding.where for finding in leading)
        points = Axis.over(first_step, last_step, NUM_POINTS, steps)
        self._curves = {name: Curves(shown_ranks, points, places) for name in _CURVE_SETS}

        self._topology = Topology()
        self._diverged = _first_to_diverge(findings)
        # By rank, the sum of those replicas' hashes in each column. 0 stands for no record.
        self._hash_sums: dict[int, NDArray[np.uint64]] = {}

    def add_rank(self, rank: int, batches: Iterable[Batch]) -> None:
        step_metrics = metrics.StepMetrics()
        self._topology.next_rank()
        for batch in batches:
            step_metrics.add_small_tables(batch)
            records = _records_of(batch)
            if records is not None:
                self._add_records(rank, records, step_metrics)
            for table, points_of in (("monitors", monitor_points), ("scalars", scalar_points)):
                if table in batch and batch[table].num_rows:
                    self._curves[table].add(rank, points_of(batch[table]))
            self._topology.add(batch, records)
            self._add_to_grids(rank, step_metrics.take_old())
        self._add_to_grids(rank, step_metrics.finish())

    def merge(self, other: "Builder") -> None:
        """Of higher ranks."""
        for name, grid in self._grids.items():
            grid.merge(other._grids[name])
        for name, curves in self._curves.items():
            curves.merge(other._curves[name])
        self._topology.merge(other._topology)
        self._hash_sums |= other._hash_sums

    def overview(self, max_values: int) -> Overview:
        """The monitors get at most half of `max_values`, the scalars an eighth, and the modules the rest."""
        self._add_replica_versions()
        is_shown = np.any([grid.is_recorded for grid in self._grids.values()], axis=0)
        layers = {}
        for name, grid in self._grids.items():
            if grid.is_recorded.any():
                layers[name] = grid.layer(self._rows, is_shown)
        monitors = self._curves["monitors"].build(max_values // 2)
        scalars = self._curves["scalars"].build(max_values // 8)
        num_used = min(monitors.values.size, max_values // 2) + min(scalars.values.size, max_values // 8)
        modules = self._curves["modules"].build(max_values - num_used)
        costs = self._curves["costs"].build(max_values)
        steps = self._columns.spans[is_shown]
        return Overview(self._rows, steps, layers, modules, monitors, scalars, costs, self._topology)

    def _add_to_grids(self, rank: int, by_layer: dict[str, Series]) -> None:
        for name, (steps, values) in by_layer.items():
            self._grids[name].add(rank, steps, values)
            if name in sources.COSTS and len(steps):
                keys = [Key(name, sources.LAYERS[name].title)]
                self._curves["costs"].add(rank, Points(keys, np.zeros_like(steps), steps, values))

    def _add_records(self, rank: int, records: Records, step_metrics: metrics.StepMetrics) -> None:
        step_metrics.add_records(records)
        for points in records.points():
            self._curves["modules"].add(rank, points)
        if self._diverged is not None and any(rank in ranks for ranks in self._diverged.versions):
            steps, hashes = records.parameter_hashes(tuple(self._diverged.parameters))
            sums = self._hash_sums.setdefault(rank, np.zeros(self._columns.num_cells, np.uint64))
            np.add.at(sums, self._columns.cells(steps), hashes | np.uint64(1))

    def _add_replica_versions(self) -> None:
        """Ranks with equal bits get the same number. The commonest version is 0."""
        if not self._hash_sums:
            return
        hash_sums = np.stack(list(self._hash_sums.values()))
        versions = np.full(hash_sums.shape, np.nan)
        for column, sums in enumerate(hash_sums.T):
            is_recorded = sums > 0
            _, first_holders, distinct_index, counts = np.unique(
                sums[is_recorded], return_index=True, return_inverse=True, return_counts=True
            )
            commonest_first = np.lexsort((first_holders, -counts))
            versions[is_recorded, column] = commonest_first.argsort()[distinct_index]
        for rank, values in zip(self._hash_sums, versions, strict=True):
            self._grids["replicas"].add(rank, self._columns.edges[:-1], values)


def _culprits(findings: list[Finding], limit_per_finding: int) -> list[int]:
    ranks = []
    for finding in findings:
        ranks += finding.ranks[:limit_per_finding]
    return ranks


def _steps_around(findings: list[Finding]) -> list[int]:
    steps = []
    for finding in findings:
        if finding.step is not None:
            steps += [finding.step + offset for offset in STEPS_AROUND]
    return steps


def _first_to_diverge(findings: list[Finding]) -> evidence.ReplicaSet | None:
    for finding in findings:
        if finding.kind == "divergence" and (replicas := evidence.parse(finding.evidence).known.replicas):
            return replicas[0]
    return None


def _records_of(batch: Batch) -> Records | None:
    if "records" not in batch:
        return None
    records = Records(batch["records"])
    return records if len(records.steps) else None
