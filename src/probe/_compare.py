"""A comparison of two runs, as users hold it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from probe import _pages, _run
from probe.analysis.finding import Finding, has_error
from probe.comparison import runs
from probe.report import export, text
from probe.report.progress import reading
from probe.storage.reader.stored_run import StoredRun
from probe.utils.errors import OptionError
from probe.utils.ranges import Ranges
from probe.worker_hooks.config_files import read_mapping

RunOrPath = _run.Run | str | os.PathLike[str]


class Comparison:
    """`probe.compare` makes one."""

    def __init__(self, compared: runs.Compared, run: StoredRun, reference: StoredRun) -> None:
        self._compared, self._run, self._reference = compared, run, reference
        #: Errors first, and the first cause at index 0.
        self.findings: list[Finding] = compared.findings
        #: One row per matched tensor.
        self.table: pa.Table = compared.table
        #: One row per tensor that has no partner, with the reason.
        self.unmatched: pa.Table = compared.unmatched
        self._report_path: Any = None

    @property
    def ok(self) -> bool:
        """Enough was compared, and it differs by no more than rounding."""
        return not has_error(self.findings)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write `table` to a .parquet, .csv, .json or .xlsx file."""
        return export.export(self.table, path)

    def report(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Write the page, and return its path. By default it is `comparison.html` in the run."""
        from probe.report.page import pages

        parts = (self._compared, self._run, self._reference)
        self._report_path = _pages.write(lambda: pages.of_comparison(*parts), path, self._run, "comparison")
        return self._report_path

    def _repr_html_(self) -> str:
        from probe.report.page import pages

        return pages.comparison_in_notebook(self._compared, self._run, self._reference)

    def __repr__(self) -> str:
        return text.comparison(self._compared, self._run, self._reference, self._report_path)


def compare(
    run: RunOrPath,
    reference: RunOrPath,
    *,
    names: Mapping[str, str] | str | os.PathLike[str] | None = None,
    steps: Any = None,
    noise: RunOrPath | None = None,
) -> Comparison:
    """Find the first place where `run` differs from `reference` by more than rounding explains.

    `names` maps parts of the run's names to the reference's, or is a file that does. `steps` selects steps as the
    capture option does. `noise` is a second healthy run: what it differs by from the reference is allowed.
    """
    if names is not None and not isinstance(names, Mapping):
        names = read_mapping(names, "names", 'names in the run to those in the reference, as in: "ffn" = "mlp"')
    try:
        selected = Ranges.parse(steps)
    except ValueError as error:
        raise OptionError(f"steps can't be {steps!r:.80}: {error}.") from None
    own, other = _stored(run), _stored(reference)
    healthy = None if noise is None else _stored(noise)
    with reading("comparing the runs", own.ranks):
        return Comparison(runs.compare(own, other, healthy, dict(_flat(names or {})), selected), own, other)


def _stored(run: RunOrPath) -> StoredRun:
    return (run if isinstance(run, _run.Run) else _run.open(run))._stored


def _flat(names: Mapping[Any, Any], prefix: str = "") -> list[tuple[Any, Any]]:
    """TOML reads a dotted key without quotes as nested tables."""
    nested = {old: new for old, new in names.items() if isinstance(new, Mapping) and prefix.count(".") < 32}
    found = [(f"{prefix}{old}" if prefix else old, new) for old, new in names.items() if old not in nested]
    return found + [rule for old, new in nested.items() for rule in _flat(new, f"{prefix}{old}.")]
