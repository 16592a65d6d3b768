"""Reads one world's ranks, one after the other, into an overview."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.finding import Finding
from probe.report.overview import metrics
from probe.report.overview.axes import Axis
from probe.report.overview.curves import Curves, Drawn
from probe.report.overview.grid import Grid, Layer, Worst
from probe.report.overview.topology import Topology
from probe.storage.reader.stored_run import StoredRank
from probe.storage.schema import Batch

NUM_ROWS, NUM_COLUMNS, NUM_POINTS, NUM_LINES = 64, 250, 100, 8
# Of the first findings, this many ranks each have a row to themselves, and the steps around them a column.
NUM_FINDINGS, NUM_CULPRITS, STEPS_AROUND = 3, 8, range(-1, 3)
_LAYERS: dict[str, Worst] = {
    "non_finite": "largest",
    "replicas": "largest",
    "loss": "difference",
    **dict.fromkeys(("gradient", "activation", "duration", "communication"), "ratio"),
}


class Overview(NamedTuple):
    rows: Axis
    layers: dict[str, Layer]
    modules: Drawn
    monitors: Drawn
    topology: Topology


def of_stored(ranks: list[StoredRank], findings: list[Finding], max_values: int) -> Overview:
    first = min(rank.manifest.config.get("first_step", 0) for rank in ranks)
    builder = Builder([rank.keys.rank for rank in ranks], first, max(first, *map(_last_step, ranks)), findings)
    for rank in ranks:
        segments = rank.segments.select(metrics.WANTED)
        builder.add_rank(rank.keys.rank, (segment.batch for segment in segments))
    return builder.overview(max_values)


def _last_step(rank: StoredRank) -> int:
    count, wanted = rank.segments.count(), dict.fromkeys(("steps", "records", "collectives"), ("step",))
    batches = [rank.segments.read(number, wanted).batch for number in range(max(0, count - 2), count)]
    return max((pc.max(rows["step"]).as_py() or 0 for batch in batches for rows in batch.values()), default=0)


class Builder:
    def __init__(self, ranks: list[int], first_step: int, last_step: int, findings: list[Finding]) -> None:
        ranks, found = sorted(ranks), [each for each in findings if each.severity != "info"][:NUM_FINDINGS]
        culprits = [number for each in found for number in each.ranks[:NUM_CULPRITS]]
        steps = [each.step + offset for each in found if each.step is not None for offset in STEPS_AROUND]
        self._rows = Axis.over(ranks[0], ranks[-1], NUM_ROWS, culprits)
        self._columns = Axis.over(first_step, last_step, NUM_COLUMNS, steps)
        self._grids = {name: Grid(ranks, self._columns, worst) for name, worst in _LAYERS.items()}
        leading = [number for each in found for number in each.ranks[:2] if number in ranks]
        shown, places = list(dict.fromkeys([*leading, *ranks]))[:NUM_LINES], " ".join(each.where for each in found)
        points = Axis.over(first_step, last_step, NUM_POINTS, steps)
        self._modules, self._monitors = Curves(shown, points, places), Curves(shown, points, places)
        self._topology = Topology()
        # The first replicas to part, and by rank a digest of their hashes in each column.
        self._parted = next((each.evidence["replicas"][0] for each in findings if each.kind == "divergence"), None)
        self._digests: dict[int, NDArray[np.uint64]] = {}

    def add_rank(self, rank: int, batches: Iterable[Batch]) -> None:
        totals = metrics.Totals()
        self._topology.next_rank()
        for batch in batches:
            records = metrics.Records(batch["records"]) if "records" in batch else None
            records = records if records and len(records.steps) else None
            totals.add_times(batch)
            for terms in records.of_steps() if records else ():
                totals.add(*terms)
            for points in records.points() if records else ():
                self._modules.add(rank, *points)
            if "monitors" in batch and batch["monitors"].num_rows:
                self._monitors.add(rank, *metrics.monitored(batch["monitors"]))
            if records and self._parted and any(rank in camp for camp in self._parted["versions"]):
                steps, hashes = records.versions(tuple(self._parted["parameters"]))
                digests = self._digests.setdefault(rank, np.zeros(self._columns.num_cells, np.uint64))
                np.add.at(digests, self._columns.cells(steps), hashes | np.uint64(1))
            self._topology.add(batch, records)
        for name, steps, values in totals.figures():
            self._grids[name].add(rank, steps, values)

    def overview(self, max_values: int) -> Overview:
        self._number_versions()
        layers = {name: layer for name, grid in self._grids.items() if (layer := grid.layer(self._rows))}
        monitors = self._monitors.drawn(max_values // 2)
        modules = self._modules.drawn(max_values - min(monitors.values.size, max_values // 2))
        return Overview(self._rows, layers, modules, monitors, self._topology)

    def _number_versions(self) -> None:
        """The commonest is 0."""
        if not self._digests:
            return
        digests = np.stack(list(self._digests.values()))
        versions = np.full(digests.shape, np.nan)
        for column, of_ranks in enumerate(digests.T):
            _, firsts, version_of, counts = np.unique(of_ranks[of_ranks > 0], True, True, True)
            versions[of_ranks > 0, column] = np.lexsort((firsts, -counts)).argsort()[version_of]
        for rank, values in zip(self._digests, versions, strict=True):
            self._grids["replicas"].add(rank, self._columns.edges[:-1], values)
