"""`probe export`: a run in another tool's format."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from probe._run import Run
from probe.interop.msprobe import exporter
from probe.report import perfetto, tensorboard
from probe.report.progress import reading
from probe.storage import layout
from probe.storage.reader.stored_run import StoredRank
from probe.utils import paths
from probe.utils.errors import OptionError, ProbeError
from probe.utils.ranges import Ranges

# TensorBoard draws a line for each, so by default it gets the first few and those that findings single out.
MAX_DEFAULT_RANKS = 8
MAX_CULPRITS_PER_FINDING = 2
_ALL = Ranges.parse(None)


def to_perfetto(run: Run, path: Path, ranks: Ranges | None = None, steps: Ranges = _ALL) -> None:
    """Write the timeline of steps and collectives as one JSON file."""
    if path.suffix.lower() != ".json":
        raise OptionError(f"a trace can't be {path}. Give a file's name that ends in .json.")
    path = paths.file_to_write(path)

    def select(query: str) -> pa.Table:
        of_ranks = _filter(run.sql(query), "rank", ranks or _ALL)
        return _filter(of_ranks, "step", steps)

    calls = select(perfetto.CALLS)
    step_times = select(perfetto.STEPS)
    if not calls.num_rows and not step_times.num_rows:
        raise ProbeError(f"{run.path} has no times of those ranks and steps. A dump has none at all.")
    hosts = {(rank.keys.world, rank.keys.rank): rank.manifest.host for rank in _stored_ranks(run, ranks)}
    perfetto.write(calls, step_times, hosts, path)


def to_tensorboard(run: Run, folder: Path, ranks: Ranges | None = None, steps: Ranges = _ALL) -> list[Path]:
    """Write the monitors' series and the logged scalars, and return the paths of the event files."""
    numbers = sorted({rank.keys.rank for rank in _stored_ranks(run, ranks)})
    if ranks is None:
        numbers = numbers[:MAX_DEFAULT_RANKS] + _culprits(run)[:MAX_DEFAULT_RANKS]
    series = _filter(run.sql(tensorboard.query(numbers)), "step", steps)
    if not series.num_rows:
        raise ProbeError(
            f"{run.path} has no series of those ranks and steps. Record with monitors=True, or --monitors 10."
        )
    return tensorboard.write(series, folder)


def to_msprobe(run: Run, folder: Path, ranks: Ranges | None = None, steps: Ranges = _ALL) -> None:
    """Write a dump in msprobe's layout. Each of several worlds gets a folder of its own."""
    if folder.is_dir() and any(folder.iterdir()):
        raise ProbeError(f"{folder} is not empty, and two dumps must not mix. Choose a new folder.")
    chosen = _stored_ranks(run, ranks)
    has_several_worlds = len(run._stored.worlds) > 1
    num_written = 0
    with reading("writing the dump", chosen):
        for rank in chosen:
            target = folder / rank.keys.world if has_several_worlds else folder
            num_written += exporter.export(rank, steps, target)
    if not num_written:
        raise ProbeError(
            f'{run.path} has no module or operator of those ranks and steps. Record at level "module" or "op".'
        )


def store_tensorboard(run: Run) -> None:
    """Put the event files into the run itself, which may be in a remote store."""
    with tempfile.TemporaryDirectory() as folder:
        for path in to_tensorboard(run, Path(folder)):
            run._stored.store.upload(layout.TENSORBOARD / path.relative_to(folder), path)


def _stored_ranks(run: Run, ranks: Ranges | None) -> list[StoredRank]:
    return [rank for rank in run._stored.ranks if rank.keys.rank in (ranks or _ALL)]


def _culprits(run: Run) -> list[int]:
    ranks = []
    for finding in run.findings:
        if finding.severity != "info":
            ranks += finding.ranks[:MAX_CULPRITS_PER_FINDING]
    return ranks


def _filter(table: pa.Table, column: str, numbers: Ranges) -> pa.Table:
    chosen = [number for number in table[column].unique().to_pylist() if number in numbers]
    return table.filter(pc.is_in(table[column], pa.array(chosen, table[column].type)))
