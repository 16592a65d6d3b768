"""`probe export`: a run in another tool's format."""

import tempfile
from pathlib import Path

from ._run import Run
from .report import tensorboard
from .report.progress import progress
from .storage import layout
from .storage.errors import ProbeError
from .storage.msprobe import exporter
from .storage.numbers import Numbers

# TensorBoard draws a line for each, so by default it gets the first few and those that findings single out.
MAX_DEFAULT_RANKS = 8


def to_tensorboard(run: Run, folder: Path, ranks: Numbers | None = None) -> list[Path]:
    numbers = sorted({rank.keys.rank for rank in run._stored.ranks})
    if ranks is None:
        culprits = [number for each in run.findings if each.severity != "info" for number in each.ranks[:2]]
        numbers = [*numbers[:MAX_DEFAULT_RANKS], *culprits[:MAX_DEFAULT_RANKS]]
    series = run.sql(tensorboard.query(number for number in numbers if ranks is None or number in ranks))
    if not series.num_rows:
        raise ProbeError(f"{run.path} has no series of those ranks. Record with monitors=True, or --monitors 10.")
    return tensorboard.write(series, folder)


def to_msprobe(run: Run, folder: Path, ranks: Numbers | None = None) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        raise ProbeError(f"{folder} is not empty, and two dumps must not mix. Choose a new folder.")
    chosen = [rank for rank in run._stored.ranks if ranks is None or rank.keys.rank in ranks]
    count = 0
    with progress("writing the dump", len(chosen)) as advance:
        for rank in chosen:
            count += exporter.export(rank, folder / rank.keys.world if len(run._stored.worlds) > 1 else folder)
            advance(1)
    if not count:
        raise ProbeError(f'{run.path} has no module or operator of those ranks. Record at level "module" or "op".')


def store_tensorboard(run: Run) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in to_tensorboard(run, Path(folder)):
            run._stored.store.upload(layout.TENSORBOARD / path.relative_to(folder), path)
