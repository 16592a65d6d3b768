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
from probe.utils.errors import OptionError, ProbeError
from probe.utils.ranges import Ranges

# TensorBoard draws a line for each, so by default it gets the first few and those that findings single out.
MAX_DEFAULT_RANKS = 8
_ALL = Ranges.parse(None)


def to_perfetto(run: Run, path: Path, ranks: Ranges | None = None, steps: Ranges = _ALL) -> None:
    if path.suffix.lower() != ".json":
        raise OptionError(f"a trace can't be {path}. Give a file's name that ends in .json.")
    calls, ends = (
        _having(_having(run.sql(query), "rank", ranks or _ALL), "step", steps)
        for query in (perfetto.CALLS, perfetto.STEPS)
    )
    if not calls.num_rows + ends.num_rows:
        raise ProbeError(f"{run.path} has no times of those ranks and steps. A dump has none at all.")
    chosen = (rank for rank in run._stored.ranks if rank.keys.rank in (ranks or _ALL))
    perfetto.write(calls, ends, {(rank.keys.world, rank.keys.rank): rank.manifest.host for rank in chosen}, path)


def to_tensorboard(run: Run, folder: Path, ranks: Ranges | None = None, steps: Ranges = _ALL) -> list[Path]:
    numbers = sorted({rank.keys.rank for rank in run._stored.ranks})
    if ranks is None:
        culprits = [number for each in run.findings if each.severity != "info" for number in each.ranks[:2]]
        numbers = [*numbers[:MAX_DEFAULT_RANKS], *culprits[:MAX_DEFAULT_RANKS]]
    series = _having(run.sql(tensorboard.query(each for each in numbers if each in (ranks or _ALL))), "step", steps)
    if not series.num_rows:
        raise ProbeError(
            f"{run.path} has no series of those ranks and steps. Record with monitors=True, or --monitors 10."
        )
    return tensorboard.write(series, folder)


def to_msprobe(run: Run, folder: Path, ranks: Ranges | None = None, steps: Ranges = _ALL) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        raise ProbeError(f"{folder} is not empty, and two dumps must not mix. Choose a new folder.")
    chosen, has_worlds = (
        [rank for rank in run._stored.ranks if rank.keys.rank in (ranks or _ALL)],
        len(run._stored.worlds) > 1,
    )
    with reading("writing the dump", chosen):
        count = sum(exporter.export(rank, steps, folder / rank.keys.world if has_worlds else folder) for rank in chosen)
    if not count:
        raise ProbeError(
            f'{run.path} has no module or operator of those ranks and steps. Record at level "module" or "op".'
        )


def store_tensorboard(run: Run) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in to_tensorboard(run, Path(folder)):
            run._stored.store.upload(layout.TENSORBOARD / path.relative_to(folder), path)


def _having(table: pa.Table, column: str, numbers: Ranges) -> pa.Table:
    chosen = [each for each in table[column].unique().to_pylist() if each in numbers]
    return table.filter(pc.is_in(table[column], pa.array(chosen, table[column].type)))
